#include "shader/launch/plans.hpp"

#include <algorithm>
#include <bit>

#include "shader/launch/steps.hpp"

namespace moeblas::impl::shader {
namespace {

// What a plan's `carve`, which lays out its workspace, takes in all.
template <class AnyPlan>
int64_t carved_bytes(const AnyPlan& plan, int64_t tokens) {
    Carver carver;
    plan.carve(carver, tokens);
    return carver.used();
}

class GemmPlan final : public Plan<GemmCall> {
public:
    GemmPlan(Context& context, const GemmProblem& problem)
        : projector_(context, {problem.precision, problem.layout, {}, problem.rows, problem.columns}) {}

    std::string kernels() const override { return projector_.kernels(); }
    int64_t workspace_bytes(int64_t tokens) const override { return carved_bytes(*this, tokens); }
    Projector::Scratch carve(Carver& carver, int64_t tokens) const {
        return projector_.take(carver, {tokens, 1, 1}, false);
    }

    void run(const GemmCall& call, Address workspace, Stream stream) const override {
        Carver carver(workspace);
        const Projector::Scratch scratch = carve(carver, call.tokens);
        const Load load{call.tokens, 1, 1};
        const Work work{load, projector_.tile_rows(load.wanted_rows())};
        const Output output{.y = call.y, .alpha_and_beta = std::pair(call.alpha, call.beta)};
        if (call.alpha == 0) return projector_.multiply(work, scratch.prepared, call.projection, output, true, stream);
        projector_.run(work, {call.x}, call.projection, {}, scratch, output, stream);
    }

private:
    Projector projector_;
};

class RoutePlan final : public Plan<RouteCall> {
public:
    RoutePlan(Context& context, const Router& router) : router_(router), kernel_(context.kernel(program(router))) {}

    std::string kernels() const override { return "a group a token"; }
    int64_t workspace_bytes(int64_t /*tokens*/) const override { return 0; }

    void run(const RouteCall& call, Address /*workspace*/, Stream stream) const override {
        launch(kernel_,
               RouteArguments{.logits = call.logits.address,
                              .selection_bias = call.selection_bias.address,
                              .expert_scale = call.expert_scale.address,
                              .ids = call.ids.address,
                              .weights = call.weights.address,
                              .tokens = static_cast<uint32_t>(call.tokens),
                              .logits_element = static_cast<uint32_t>(call.logits.element),
                              .logits_stride = stride_of(call.logits),
                              .ids_stride = stride_of(call.ids),
                              .weights_stride = stride_of(call.weights),
                              .experts = static_cast<uint32_t>(router_.experts),
                              .top_k = static_cast<uint32_t>(router_.top_k),
                              .scoring = router_.scoring,
                              .renormalize = router_.renormalize ? 1U : 0U,
                              .groups = static_cast<uint32_t>(router_.groups),
                              .groups_used = static_cast<uint32_t>(router_.groups_used),
                              .scale = router_.scale},
               call.tokens, stream);
    }

private:
    // Shared memory is as kernels/moe/route.inc lays it out, rounded up so that most routers share one kernel.
    static Program program(const Router& router) {
        constexpr uint32_t kRouteThreads = 128;
        const uint32_t words = round_up(kRouteThreads + 513 + router.experts + router.groups, 2560);
        return {"route", kPointersOf<RouteArguments>, Engine::kFloat, group_constants(kRouteThreads, 0, 0, words)};
    }

    Router router_;
    const Kernel& kernel_;
};

class SortPlan final : public Plan<SortCall> {
public:
    SortPlan(Context& context, const SortProblem& problem) : problem_(problem), sorter_(context) {}

    std::string kernels() const override { return "counting sort"; }
    int64_t workspace_bytes(int64_t /*tokens*/) const override { return 0; }

    void run(const SortCall& call, Address /*workspace*/, Stream stream) const override {
        sorter_.sort({call.tokens, problem_.top_k, problem_.experts}, call.ids, call.offsets.address,
                     call.positions.address, stream);
    }

private:
    SortProblem problem_;
    Sorter sorter_;
};

class MoeGemmPlan final : public Plan<MoeGemmCall> {
public:
    MoeGemmPlan(Context& context, const MoeGemmProblem& problem)
        : problem_(problem),
          projector_(context, {problem.precision, problem.layout, problem.gate, problem.rows, problem.columns}),
          sorter_(context),
          combiner_(context) {}

    std::string kernels() const override { return projector_.kernels(); }
    int64_t workspace_bytes(int64_t tokens) const override { return carved_bytes(*this, tokens); }

    struct Workspace {
        Address list;
        Projector::Scratch scratch;
        View products;
        Address presence;
    };
    Workspace carve(Carver& carver, int64_t tokens) const {
        const Load load{tokens, problem_.top_k, problem_.experts};
        const int64_t combined = problem_.combine ? load.pairs() : 0;
        return {take_list(carver, load), projector_.take(carver, load, problem_.input_per_pair),
                take_quads(carver, combined, problem_.rows), problem_.combine ? carver.take(4 * combined) : Address{}};
    }

    void run(const MoeGemmCall& call, Address workspace, Stream stream) const override {
        Carver carver(workspace);
        const Workspace at = carve(carver, call.tokens);
        const Load load{call.tokens, problem_.top_k, problem_.experts};
        const Work work{load, projector_.tile_rows(load.wanted_rows()), at.list};
        sorter_.list(work, call.offsets.address, call.positions.address, at.presence, stream);
        projector_.run(work, {call.x, problem_.input_per_pair}, call.projection, call.gate, at.scratch,
                       {problem_.combine ? at.products : call.y, problem_.activation}, stream);
        if (!problem_.combine) return;
        const ExpertIds presence{.ids = {at.presence, load.top_k, Element::kI32}};
        combiner_.run(load, at.products, problem_.rows, presence, call.routing_weights, call.addend, call.y, stream);
    }

private:
    MoeGemmProblem problem_;
    Projector projector_;
    Sorter sorter_;
    Combiner combiner_;
};

class MoePlan final : public Plan<MoeCall> {
public:
    MoePlan(Context& context, const MoeProblem& problem)
        : problem_(problem),
          up_(context, {problem.precision, problem.up, problem.gate, problem.width, problem.hidden, problem.reordered,
                        is_int8(context.capabilities(), problem)}),
          down_(context, {problem.precision, problem.down, {}, problem.hidden, problem.width}),
          sorter_(context),
          combiner_(context) {}

    std::string kernels() const override { return fmt::format("up: {}; down: {}", up_.kernels(), down_.kernels()); }
    int64_t workspace_bytes(int64_t tokens) const override { return carved_bytes(*this, tokens); }

    struct Workspace {
        Address list;
        Projector::Scratch up, down;
        View activated, products;  // in the same place: the first is prepared before the second is written
    };
    Workspace carve(Carver& carver, int64_t tokens) const {
        const Load load{tokens, problem_.top_k, problem_.experts};
        Workspace at{take_list(carver, load), up_.take(carver, load, problem_.weight_on_input),
                     down_.take(carver, load, true)};
        const Address rows = take_quads(carver, load.pairs(), std::max(problem_.hidden, problem_.width)).address;
        at.activated = {rows, round_up(problem_.width, 4)};
        at.products = {rows, round_up(problem_.hidden, 4)};
        return at;
    }

    void run(const MoeCall& call, Address workspace, Stream stream) const override {
        Carver carver(workspace);
        const Workspace at = carve(carver, call.tokens);
        const Load load{call.tokens, problem_.top_k, problem_.experts};
        const bool listed = call.ids.ids || call.ids.map;
        const int64_t wanted = load.wanted_rows();
        const Work work{load, std::min(up_.tile_rows(wanted), down_.tile_rows(wanted)), listed ? at.list : Address{}};
        const bool by_row = work.tile_rows == 1;
        if (listed && !by_row) sorter_.list(work, call.ids, stream);

        const Input input{.x = call.x,
                          .ids = call.ids,
                          .weights = problem_.weight_on_input ? call.routing_weights : View{},
                          .lists = listed && by_row};
        if (by_row && up_.prepares()) {
            up_.run(work, input, call.up, call.gate, at.up,
                    {.y = {at.down.prepared}, .activation = problem_.activation}, stream);
            down_.multiply(work, at.down.prepared, call.down, {at.products}, false, stream);
        } else {
            up_.run(work, input, call.up, call.gate, at.up, {at.activated, problem_.activation}, stream);
            down_.run(work, {at.activated, true}, call.down, {}, at.down, {at.products}, stream);
        }
        combiner_.run(load, at.products, problem_.hidden, call.ids,
                      problem_.weight_on_input ? View{} : call.routing_weights, call.addend, call.y, stream);
    }

private:
    static bool is_int8(const Capabilities& device, const MoeProblem& problem) {
        return choose_engine(device, problem.up, problem.precision) != Engine::kFloat &&
               choose_engine(device, problem.down, problem.precision) != Engine::kFloat;
    }

    MoeProblem problem_;
    Projector up_, down_;
    Sorter sorter_;
    Combiner combiner_;
};

}  // namespace

std::unique_ptr<Plan<GemmCall>> make_plan(Context& context, const GemmProblem& problem) {
    return std::make_unique<GemmPlan>(context, problem);
}

std::unique_ptr<Plan<RouteCall>> make_plan(Context& context, const Router& router) {
    return std::make_unique<RoutePlan>(context, router);
}

std::unique_ptr<Plan<SortCall>> make_plan(Context& context, const SortProblem& problem) {
    return std::make_unique<SortPlan>(context, problem);
}

std::unique_ptr<Plan<MoeGemmCall>> make_plan(Context& context, const MoeGemmProblem& problem) {
    return std::make_unique<MoeGemmPlan>(context, problem);
}

std::unique_ptr<Plan<MoeCall>> make_plan(Context& context, const MoeProblem& problem) {
    return std::make_unique<MoePlan>(context, problem);
}

}  // namespace moeblas::impl::shader
