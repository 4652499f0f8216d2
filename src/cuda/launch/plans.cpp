#include "cuda/launch/plans.hpp"

#include "cuda/launch/experts.hpp"
#include "cuda/launch/router.hpp"

namespace moeblas::impl::cuda {
namespace {

// `Derived::carve(arena, tokens)` both states the workspace and lays it out.
template <class Derived, class Call, class Problem>
class DevicePlan : public Plan<Call> {
public:
    DevicePlan(const DeviceContext& device, const Problem& problem) : device_(device), problem_(problem) {}

    int64_t workspace_bytes(int64_t tokens) const final {
        WorkspaceAllocator allocator;
        derived().lay_out(allocator, tokens);
        return allocator.used();
    }

    void run(const Call& call, Address workspace, Stream stream) const final {
        WorkspaceAllocator allocator(workspace);
        derived().launch(Queue(device_, stream), call, derived().lay_out(allocator, call.tokens));
    }

    // For plans that need no workspace.
    struct Nothing {};
    static Nothing lay_out(WorkspaceAllocator& /*arena*/, int64_t /*tokens*/) { return {}; }

protected:
    const DeviceContext& device_;
    Problem problem_;

private:
    const Derived& derived() const { return static_cast<const Derived&>(*this); }
};

class GemmPlan final : public DevicePlan<GemmPlan, GemmCall, GemmProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return launcher_.kernels(); }

    Input lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return launcher_.take_input(allocator, tokens);
    }

    void launch(const Queue& queue, const GemmCall& call, const Input& spare) const {
        const MoeShape shape{call.tokens, 1, 1};
        const Input in = call.alpha == 0 ? spare : launcher_.prepare_input(queue, call.x, spare, call.tokens);
        const Work work = make_work(Work::kDense, shape, {}, block_m(device_, problem_.precision, shape));
        const EpilogueParams epilogue{.out = call.y, .alpha = call.alpha, .beta = call.beta};
        queue.launch(launcher_.start(queue, shape, work, {call.projection, {}, in, true, epilogue}));
    }

private:
    GemmLauncher launcher_{device_, problem_.precision, problem_.layout, {}, problem_.n, problem_.k};
};

class RoutePlan final : public DevicePlan<RoutePlan, RouteCall, Router> {
public:
    RoutePlan(const DeviceContext& device, const Router& router) : DevicePlan(device, router) {
        device.load(route_kernel(router.experts), 4 * route_shared_words(router));
    }
    std::string kernels() const override { return "a warp a token"; }

    void launch(const Queue& queue, const RouteCall& call, Nothing /*workspace*/) const {
        launch_route(queue, {problem_, static_cast<int32_t>(call.tokens), call.logits, call.selection_bias,
                             call.expert_scale, call.ids, call.weights});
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
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const MoeShape shape{tokens, problem_.top_k, problem_.experts};
        const int64_t combined = problem_.combine ? shape.pairs() : 0;
        return {take_tiles(allocator, shape), launcher_.take_input(allocator, input_rows(shape)),
                launcher_.take_gate_values(allocator, shape.pairs()),
                take_rows(allocator, combined, problem_.n, Element::kF32),
                problem_.combine ? allocator.take<int32_t>(combined) : nullptr};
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
                        static_cast<int32_t>(problem_.n), shape.top_k, 1});
    }

private:
    int64_t input_rows(const MoeShape& shape) const { return problem_.input_per_pair ? shape.pairs() : shape.tokens; }

    GemmLauncher launcher_{device_, problem_.precision, problem_.layout, problem_.gate, problem_.n, problem_.k};
};

class MoePlan final : public DevicePlan<MoePlan, MoeCall, MoeProblem> {
public:
    using DevicePlan::DevicePlan;
    std::string kernels() const override { return experts_.kernels(); }

    ExpertsLauncher::Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return experts_.lay_out(allocator, tokens, operand_element(problem_.precision));
    }

    void launch(const Queue& queue, const MoeCall& call, const ExpertsLauncher::Parts& parts) const {
        experts_.multiply(queue, call, experts_.list(queue, call, parts), parts);
        launch_combine(queue, call.tokens, experts_.combine(call, parts));
    }

private:
    ExpertsLauncher experts_{device_, problem_};
};

// logits, route, [sort], [shared gate and up, shared down], gate and up, down, combine
//
// The logits' kernel also converts x and computes the shared expert's gate, and one combine serves both kinds of
// expert. The shared expert runs in between so that the routed ones know their weights early, and stream them while
// they wait.
class LayerPlan final : public DevicePlan<LayerPlan, LayerCall, LayerProblem> {
public:
    LayerPlan(const DeviceContext& device, const LayerProblem& problem, const RouterStage& router)
        : DevicePlan(device, problem),
          routed_(device, problem.routed.problem),
          router_(device, router, problem.shared_gate) {
        if (problem.shared) shared_.emplace(device, problem.shared->problem);
    }

    std::string kernels() const override {
        return "experts: " + routed_.kernels() + "; router: " + router_.kernels() +
               (shared_ ? "; shared expert: " + shared_->kernels() : "");
    }

    struct Parts {
        RouterLauncher::Parts router;
        ExpertsLauncher::Parts routed, shared;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {router_.lay_out(allocator, tokens), routed_.lay_out(allocator, tokens, operand_element(precision())),
                shared_ ? shared_->lay_out(allocator, tokens, Element::kF32) : ExpertsLauncher::Parts{}};
    }

    void launch(const Queue& queue, const LayerCall& call, Parts parts) const {
        MoeCall routed = problem_.routed.with_weights(
            {call.tokens, {}, {}, {}, call.ids, call.x, call.routing_weights, call.addend, call.y});
        if (call.chosen_ids) parts.router.ids = call.chosen_ids;
        if (call.chosen_weights) parts.router.weights = call.chosen_weights;
        if (!call.ids.ids || problem_.shared_gate) {
            routed.x = router_.run(queue, call.tokens, call.x, precision() == Precision::kAuto, parts.router);
        }
        if (!call.ids.ids) {
            routed.ids.ids = parts.router.ids;
            routed.routing_weights = parts.router.weights;
        }
        Work work = routed_.list(queue, routed, parts.routed);
        Combine combine = routed_.combine(routed, parts.routed);
        if (shared_ && problem_.shared) {
            const MoeCall shared = problem_.shared->with_weights({.tokens = call.tokens, .x = routed.x});
            shared_->multiply(queue, shared, shared_->list(queue, shared, parts.shared), parts.shared);
            work.settled = true;
            combine.shared = parts.shared.products;
            combine.shared_weights = parts.router.gate_weights;
        }
        routed_.multiply(queue, routed, work, parts.routed);
        launch_combine(queue, call.tokens, combine);
    }

private:
    Precision precision() const { return problem_.routed.problem.precision; }

    ExpertsLauncher routed_;
    RouterLauncher router_;
    std::optional<ExpertsLauncher> shared_;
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

std::unique_ptr<Plan<LayerCall>> make_plan(const DeviceContext& device, const LayerProblem& problem) {
    if (!problem.router || !RouterLauncher::takes(*problem.router)) return nullptr;
    return std::make_unique<LayerPlan>(device, problem, *problem.router);
}

}  // namespace moeblas::impl::cuda
