// The router is a gemm and a route. The shared expert is a moe with one expert, whose f32 result enters the routed
// experts' combine as its addend, so the output is rounded once. Around latent experts there are two more products, and
// the second of them takes that addend.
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
        return {allocator.take_rows(tokens, stage_.gemm.n, Element::kF32),
                allocator.take_rows(tokens, stage_.router.top_k, Element::kI32),
                allocator.take_rows(tokens, stage_.router.top_k, Element::kF32)};
    }
    int64_t workspace_bytes(int64_t tokens) const {
        return std::max(gemm_->workspace_bytes(tokens), route_->workspace_bytes(tokens));
    }
    std::string kernels() const { return gemm_->kernels() + ", " + route_->kernels(); }

    void run(const LayerCall& call, const Tables& to, const Address& scratch, Stream stream) const {
        TokenExperts lookup = stage_.lookup;
        if (lookup.table) lookup.token_ids = call.token_ids;
        gemm_->run({call.tokens, stage_.projection, call.x, to.logits, 1, 0}, scratch, stream);
        route_->run({call.tokens, to.logits, stage_.selection_bias, stage_.expert_scale, to.ids, to.weights, lookup},
                    scratch, stream);
    }

private:
    RouterStage stage_;
    std::unique_ptr<Plan<GemmCall>> gemm_;
    std::unique_ptr<Plan<RouteCall>> route_;
};

class LatentPlans {
public:
    struct Tables {
        View latent;  // the experts' input, and then their sum
        View offsets, positions;
    };

    LatentPlans(Device& device, const LatentStage& stage)
        : stage_(stage),
          down_(device.plan(stage.down_gemm)),
          sort_(device.plan(SortProblem{1, 1})),
          up_(device.plan(stage.up_gemm)) {}

    Tables tables(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {allocator.take_rows(tokens, stage_.down_gemm.n, Element::kF32),
                allocator.take_rows(1, 2, Element::kI32), allocator.take_rows(1, tokens, Element::kI32)};
    }
    int64_t workspace_bytes(int64_t tokens) const {
        return std::max({down_->workspace_bytes(tokens), sort_->workspace_bytes(tokens), up_->workspace_bytes(tokens)});
    }
    std::string kernels() const { return down_->kernels() + ", " + up_->kernels(); }

    void run(const Plan<MoeCall>& experts, MoeCall call, const Tables& at, const Address& scratch,
             Stream stream) const {
        const MoeGemmCall up{call.tokens, stage_.up, {}, at.offsets, at.positions, at.latent, {}, call.addend, call.y};
        down_->run({call.tokens, stage_.down, call.x, at.latent, 1, 0}, scratch, stream);
        call.x = call.y = at.latent;
        call.addend = {};
        experts.run(call, scratch, stream);
        sort_->run({call.tokens, {}, at.offsets, at.positions}, scratch, stream);
        up_->run(up, scratch, stream);
    }

private:
    LatentStage stage_;
    std::unique_ptr<Plan<GemmCall>> down_;
    std::unique_ptr<Plan<SortCall>> sort_;
    std::unique_ptr<Plan<MoeGemmCall>> up_;
};

class ComposedLayer final : public WorkspacePlan<ComposedLayer, LayerCall> {
public:
    ComposedLayer(Device& device, const LayerProblem& problem, std::unique_ptr<Plan<MoeCall>> routed)
        : problem_(problem), routed_(std::move(routed)) {
        if (problem.router) router_.emplace(device, *problem.router);
        if (problem.shared) shared_ = device.plan(problem.shared->problem);
        if (problem.shared_gate) shared_gate_.emplace(device, *problem.shared_gate);
        if (problem.latent) latent_.emplace(device, *problem.latent);
    }

    std::string kernels() const override {
        return "experts: " + routed_->kernels() + (router_ ? "; router: " + router_->kernels() : "") +
               (shared_ ? "; shared expert: " + shared_->kernels() : "") +
               (latent_ ? "; latent: " + latent_->kernels() : "");
    }

    struct Workspace {
        RouterPlans::Tables routing, gating;
        LatentPlans::Tables latent;
        View shared;
        Address scratch;  // each stage's own, in turn
    };

    Workspace lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        const auto scratch = [&](const auto& stage) { return stage ? stage->workspace_bytes(tokens) : 0; };
        Workspace at;
        if (router_) at.routing = router_->tables(allocator, tokens);
        if (shared_gate_) at.gating = shared_gate_->tables(allocator, tokens);
        if (shared_) at.shared = allocator.take_rows(tokens, problem_.hidden(), Element::kF32);
        if (latent_) at.latent = latent_->tables(allocator, tokens);
        at.scratch = allocator.take(
            std::max({scratch(routed_), scratch(router_), scratch(shared_), scratch(shared_gate_), scratch(latent_)}));
        return at;
    }

    void launch(const LayerCall& call, Workspace at, Stream stream) const {
        MoeCall routed{call.tokens, {}, {}, {}, call.ids, call.x, call.routing_weights, call.addend, call.y};
        if (router_ && !call.ids.ids) {
            if (call.chosen_ids) at.routing.ids = call.chosen_ids;
            if (call.chosen_weights) at.routing.weights = call.chosen_weights;
            router_->run(call, at.routing, at.scratch, stream);
            routed.ids.ids = at.routing.ids;
            routed.routing_weights = at.routing.weights;
        }
        if (shared_gate_) shared_gate_->run(call, at.gating, at.scratch, stream);
        if (problem_.shared) {
            const MoeCall shared{call.tokens, {}, {}, {}, {}, call.x, at.gating.weights, call.addend, at.shared};
            shared_->run(problem_.shared->with_weights(shared), at.scratch, stream);
            routed.addend = at.shared;
        }
        routed = problem_.routed.with_weights(routed);
        if (latent_) {
            latent_->run(*routed_, routed, at.latent, at.scratch, stream);
        } else {
            routed_->run(routed, at.scratch, stream);
        }
    }

private:
    LayerProblem problem_;
    std::unique_ptr<Plan<MoeCall>> routed_, shared_;
    std::optional<RouterPlans> router_, shared_gate_;
    std::optional<LatentPlans> latent_;
};

}  // namespace

std::unique_ptr<Plan<LayerCall>> compose_layer(Device& device, const LayerProblem& problem,
                                               std::unique_ptr<Plan<MoeCall>> routed) {
    return std::make_unique<ComposedLayer>(device, problem, std::move(routed));
}

}  // namespace moeblas::impl
