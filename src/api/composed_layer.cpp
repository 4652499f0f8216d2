// The router is a gemm and a route. The shared expert is a moe with one expert, whose f32 result enters the routed
// experts' combine as its addend, so the output is rounded once.
#include "api/composed_layer.hpp"

#include <algorithm>

#include "backend/workspace.hpp"

namespace moeblas::impl {
namespace {

class RouterPlans {
public:
    struct Tables {
        View logits, ids, weights;
    };

    RouterPlans(Device& device, const RouterStage& stage)
        : stage_(stage), gemm_(device.plan(stage.gemm)), route_(device.plan(stage.router)) {}

    Tables tables(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {allocator.take_rows(tokens, stage_.router.experts, Element::kF32),
                allocator.take_rows(tokens, stage_.router.top_k, Element::kI32),
                allocator.take_rows(tokens, stage_.router.top_k, Element::kF32)};
    }
    int64_t workspace_bytes(int64_t tokens) const {
        return std::max(gemm_->workspace_bytes(tokens), route_->workspace_bytes(tokens));
    }
    std::string kernels() const { return gemm_->kernels() + ", " + route_->kernels(); }

    void run(int64_t tokens, const View& x, const Tables& to, const Address& scratch, Stream stream) const {
        gemm_->run({tokens, stage_.projection, x, to.logits, 1, 0}, scratch, stream);
        route_->run({tokens, to.logits, stage_.selection_bias, stage_.expert_scale, to.ids, to.weights}, scratch,
                    stream);
    }

private:
    RouterStage stage_;
    std::unique_ptr<Plan<GemmCall>> gemm_;
    std::unique_ptr<Plan<RouteCall>> route_;
};

class ComposedLayer final : public WorkspacePlan<ComposedLayer, LayerCall> {
public:
    ComposedLayer(Device& device, const LayerProblem& problem)
        : problem_(problem), routed_(device.plan(problem.routed.problem)) {
        if (problem.router) router_.emplace(device, *problem.router);
        if (problem.shared) shared_ = device.plan(problem.shared->problem);
        if (problem.shared_gate) shared_gate_.emplace(device, *problem.shared_gate);
    }

    std::string kernels() const override {
        return "experts: " + routed_->kernels() + (router_ ? "; router: " + router_->kernels() : "") +
               (shared_ ? "; shared expert: " + shared_->kernels() : "");
    }

    struct Workspace {
        RouterPlans::Tables routing, gating;
        View shared;
        Address scratch;  // each stage's own, in turn
    };

    Workspace lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const auto scratch = [&](const auto& stage) { return stage ? stage->workspace_bytes(tokens) : 0; };
        Workspace at;
        if (router_) at.routing = router_->tables(allocator, tokens);
        if (shared_gate_) at.gating = shared_gate_->tables(allocator, tokens);
        if (shared_) at.shared = allocator.take_rows(tokens, problem_.routed.problem.hidden, Element::kF32);
        at.scratch =
            allocator.take(std::max({scratch(routed_), scratch(router_), scratch(shared_), scratch(shared_gate_)}));
        return at;
    }

    void launch(const LayerCall& call, Workspace at, Stream stream) const {
        MoeCall routed{call.tokens, {}, {}, {}, call.ids, call.x, call.routing_weights, call.addend, call.y};
        if (router_ && !call.ids.ids) {
            if (call.chosen_ids) at.routing.ids = call.chosen_ids;
            if (call.chosen_weights) at.routing.weights = call.chosen_weights;
            router_->run(call.tokens, call.x, at.routing, at.scratch, stream);
            routed.ids.ids = at.routing.ids;
            routed.routing_weights = at.routing.weights;
        }
        if (shared_gate_) shared_gate_->run(call.tokens, call.x, at.gating, at.scratch, stream);
        if (problem_.shared) {
            const MoeCall shared{call.tokens, {}, {}, {}, {}, call.x, at.gating.weights, call.addend, at.shared};
            shared_->run(problem_.shared->with_weights(shared), at.scratch, stream);
            routed.addend = at.shared;
        }
        routed_->run(problem_.routed.with_weights(routed), at.scratch, stream);
    }

private:
    LayerProblem problem_;
    std::unique_ptr<Plan<MoeCall>> routed_, shared_;
    std::optional<RouterPlans> router_, shared_gate_;
};

}  // namespace

std::unique_ptr<Plan<LayerCall>> compose_layer(Device& device, const LayerProblem& problem) {
    return std::make_unique<ComposedLayer>(device, problem);
}

}  // namespace moeblas::impl
