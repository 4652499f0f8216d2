#include "cuda/launch/plans.hpp"

#include <fmt/format.h>

#include "cuda/launch/launchers.hpp"

namespace moeblas::impl::cuda {
namespace {

// `Derived::carve(arena, tokens)` both states the workspace and lays it out.
template <class Derived, class Call, class Problem>
class DevicePlan : public Plan<Call> {
public:
    DevicePlan(const DeviceContext& device, const Problem& problem) : device_(device), problem_(problem) {}

    int64_t workspace_bytes(int64_t tokens) const final {
        Arena arena;
        derived().carve(arena, tokens);
        return arena.used();
    }

    void run(const Call& call, Address workspace, Stream stream) const final {
        Arena arena(workspace.pointer());
        derived().launch(Queue(device_, stream), call, derived().carve(arena, call.tokens));
    }

    // For plans that need no workspace.
    struct Nothing {};
    static Nothing carve(Arena& /*arena*/, int64_t /*tokens*/) { return {}; }

protected:
    const DeviceContext& device_;
    Problem problem_;

private:
    const Derived& derived() const { return static_cast<const Derived&>(*this); }
};

Work make_work(Work::Source source, const MoeShape& shape, TileList list, int rows) {
    list.block_m = rows;
    return {.source = source,
            .settled = source == Work::kDense,
            .pairs = static_cast<int32_t>(shape.pairs()),
            .experts = shape.experts,
            .top_k = shape.top_k,
            .list = list};
}

class GemmPlan final : public DevicePlan<GemmPlan, GemmCall, GemmProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return launcher_.kernels(); }

    Input carve(Arena& arena, int64_t tokens) const { return launcher_.take_input(arena, tokens); }

    void launch(const Queue& queue, const GemmCall& call, const Input& spare) const {
        const MoeShape shape{call.tokens, 1, 1};
        const Input in = call.alpha == 0 ? spare : launcher_.prepare_input(queue, call.x, spare, call.tokens);
        const Work work = make_work(Work::kDense, shape, {}, block_m(device_, problem_.precision, shape));
        const EpilogueParams epilogue{.out = call.y, .alpha = call.alpha, .beta = call.beta};
        queue.launch(launcher_.start(queue, shape, work, {call.projection, {}, in, true, epilogue}));
    }

private:
    GemmLauncher launcher_{device_, problem_.precision, problem_.layout, {}, problem_.rows, problem_.columns};
};

class RoutePlan final : public DevicePlan<RoutePlan, RouteCall, Router> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return "a warp a token"; }

    void launch(const Queue& queue, const RouteCall& call, Nothing /*workspace*/) const {
        queue.launch(route_kernel(),
                     {dim3(static_cast<unsigned>(call.tokens)), 32, 4 * (problem_.experts + problem_.groups)},
                     Route{problem_, call.logits, call.selection_bias, call.expert_scale, call.ids, call.weights});
    }
};

class SortPlan final : public DevicePlan<SortPlan, SortCall, SortProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return "counting sort"; }

    void launch(const Queue& queue, const SortCall& call, Nothing /*workspace*/) const {
        launch_sort(queue, {.ids = call.ids,
                            .pairs = static_cast<int32_t>(call.tokens * problem_.top_k),
                            .experts = problem_.experts,
                            .top_k = problem_.top_k,
                            .positions = call.positions.row<int32_t>(0),
                            .offsets = call.offsets.row<int32_t>(0)});
    }
};

class MoeGemmPlan final : public DevicePlan<MoeGemmPlan, MoeGemmCall, MoeGemmProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return launcher_.kernels(); }

    struct Parts {
        TileList list;
        Input spare;
        View gate_values, products;
        int32_t* presence;
    };
    Parts carve(Arena& arena, int64_t tokens) const {
        const MoeShape shape{tokens, problem_.top_k, problem_.experts};
        const int64_t combined = problem_.combine ? shape.pairs() : 0;
        return {take_tiles(arena, shape), launcher_.take_input(arena, input_rows(shape)),
                launcher_.take_gate_values(arena, shape.pairs()),
                take_rows(arena, combined, problem_.rows, Element::kF32),
                problem_.combine ? arena.take<int32_t>(combined) : nullptr};
    }

    void launch(const Queue& queue, const MoeGemmCall& call, const Parts& parts) const {
        const MoeShape shape{call.tokens, problem_.top_k, problem_.experts};
        const Input in = launcher_.prepare_input(queue, call.x, parts.spare, input_rows(shape));
        Work work = make_work(Work::kListed, shape, parts.list, block_m(device_, problem_.precision, shape));
        work.positions = call.positions.row<const int32_t>(0);
        queue.launch(list_tiles_kernel(), {dim3(1), kSortThreads},
                     ListTiles{call.offsets.row<const int32_t>(0), work.positions, work.pairs, work.experts, work.list,
                               parts.presence});
        const EpilogueParams epilogue{.out = problem_.combine ? parts.products : call.y,
                                      .gate_values = parts.gate_values,
                                      .activation = problem_.activation,
                                      .alpha = 1};
        queue.launch(
            launcher_.start(queue, shape, work, {call.projection, call.gate, in, problem_.input_per_pair, epilogue}));
        if (!problem_.combine) return;
        const ExpertIds presence{.ids = {{parts.presence}, shape.top_k, Element::kI32}};
        launch_combine(queue, call.tokens,
                       {parts.products, presence, call.routing_weights, call.addend, call.y,
                        static_cast<int32_t>(problem_.rows), shape.top_k, 1});
    }

private:
    int64_t input_rows(const MoeShape& shape) const { return problem_.input_per_pair ? shape.pairs() : shape.tokens; }

    GemmLauncher launcher_{device_,       problem_.precision, problem_.layout,
                           problem_.gate, problem_.rows,      problem_.columns};
};

class MoePlan final : public DevicePlan<MoePlan, MoeCall, MoeProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return fmt::format("up: {}; down: {}", up_.kernels(), down_.kernels()); }

    // What gate or up reads.
    struct Source {
        View reordered;
        Input spare;
    };
    struct Parts {
        TileList list;
        int32_t* positions;
        Source up, gate;
        View gate_values, activated;
        Input spare;
        View products;
    };
    Parts carve(Arena& arena, int64_t tokens) const {
        const MoeShape shape{tokens, problem_.top_k, problem_.experts};
        const Element operand = operand_element(problem_.precision);
        const auto take_source = [&] {
            if (!problem_.reordered) return Source{{}, up_.take_input(arena, tokens)};
            return Source{take_rows(arena, shape.pairs(), problem_.hidden, operand),
                          up_.take_input(arena, shape.pairs(), true)};
        };
        return {take_tiles(arena, shape),
                arena.take<int32_t>(shape.pairs()),
                take_source(),
                problem_.reordered && problem_.gate ? take_source() : Source{},
                up_.take_gate_values(arena, shape.pairs()),
                take_rows(arena, shape.pairs(), problem_.width, operand),
                down_.take_input(arena, shape.pairs(), true),
                take_rows(arena, shape.pairs(), problem_.hidden, operand)};
    }

    void launch(const Queue& queue, const MoeCall& call, const Parts& parts) const {
        const MoeShape shape{call.tokens, problem_.top_k, problem_.experts};
        const auto read = [&](const View& order, const Source& source) {
            if (!problem_.reordered) return up_.prepare_input(queue, call.x, source.spare, call.tokens);
            launch_reorder(queue, shape.pairs(),
                           {call.x, source.reordered, order, call.ids, static_cast<int32_t>(problem_.hidden),
                            shape.experts, shape.top_k});
            return up_.prepare_input(queue, source.reordered, source.spare, shape.pairs());
        };
        const Input in = read(call.up.order, parts.up);
        const bool own_order = call.gate.order && !call.gate.shares_order(call.up);
        const Input gate_in = own_order ? read(call.gate.order, parts.gate) : Input{};
        Work work = list_work(queue, shape, call.ids, parts);
        const EpilogueParams activate{.out = parts.activated,
                                      .input_weights = problem_.weight_on_input ? call.routing_weights : View{},
                                      .gate_values = parts.gate_values,
                                      .activation = problem_.activation,
                                      .alpha = 1};
        Launch up = up_.start(queue, shape, work, {call.up, call.gate, in, problem_.reordered, activate, gate_in});
        work.settled = true;
        const Input activated = down_.input_for(parts.activated, parts.spare);
        const Launch down =
            down_.start(queue, shape, work, {call.down, {}, activated, true, {.out = parts.products, .alpha = 1}});
        up.params.next = look_ahead_to(down.params);
        queue.launch(up);
        down_.prepare_input(queue, parts.activated, parts.spare, shape.pairs());
        queue.launch(down);
        launch_combine(queue, call.tokens,
                       {parts.products, call.ids, problem_.weight_on_input ? View{} : call.routing_weights, call.addend,
                        call.y, static_cast<int32_t>(problem_.hidden), shape.top_k, shape.experts});
    }

private:
    Work list_work(const Queue& queue, const MoeShape& shape, const ExpertIds& ids, const Parts& parts) const {
        const Work::Source source = !ids.ids && !ids.map         ? Work::kDense
                                    : shape.pairs() <= kFewPairs ? Work::kFew
                                                                 : Work::kListed;
        Work work = make_work(source, shape, parts.list, block_m(device_, problem_.precision, shape));
        work.ids = ids;
        if (source != Work::kListed) return work;
        work.positions = parts.positions;
        launch_sort(queue, {.ids = ids,
                            .pairs = work.pairs,
                            .experts = work.experts,
                            .top_k = work.top_k,
                            .positions = parts.positions,
                            .list = work.list});
        return work;
    }

    GemmLauncher up_{device_,        problem_.precision, problem_.up,       problem_.gate,
                     problem_.width, problem_.hidden,    problem_.reordered};
    GemmLauncher down_{device_, problem_.precision, problem_.down, {}, problem_.hidden, problem_.width};
};

}  // namespace

std::unique_ptr<Plan<GemmCall>> make_plan(const DeviceContext& device, const GemmProblem& problem) {
    return std::make_unique<GemmPlan>(device, problem);
}

std::unique_ptr<Plan<RouteCall>> make_plan(const DeviceContext& device, const Router& router) {
    return std::make_unique<RoutePlan>(device, router);
}

std::unique_ptr<Plan<SortCall>> make_plan(const DeviceContext& device, const SortProblem& problem) {
    return std::make_unique<SortPlan>(device, problem);
}

std::unique_ptr<Plan<MoeGemmCall>> make_plan(const DeviceContext& device, const MoeGemmProblem& problem) {
    return std::make_unique<MoeGemmPlan>(device, problem);
}

std::unique_ptr<Plan<MoeCall>> make_plan(const DeviceContext& device, const MoeProblem& problem) {
    return std::make_unique<MoePlan>(device, problem);
}

}  // namespace moeblas::impl::cuda
