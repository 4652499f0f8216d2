// A whole MoE block as a back end sees it, for one that fuses its steps. The weights outlive the plan. No back end is
// asked to fuse a block with latent experts or a hash router.
#pragma once

#include "backend/calls.hpp"

namespace moeblas::impl {

struct ExpertsStage {
    MoeProblem problem;
    Projection gate, up, down;

    MoeCall with_weights(MoeCall call) const {
        call.gate = gate;
        call.up = up;
        call.down = down;
        return call;
    }
};

// Logits in f32, then ids and weights.
struct RouterStage {
    Router router;
    GemmProblem gemm;
    Projection projection;
    View selection_bias, expert_scale;
    TokenExperts lookup{};  // of a hash router, but for the call's token ids
};

// The projections around latent experts.
struct LatentStage {
    GemmProblem down_gemm;
    MoeGemmProblem up_gemm;  // of one expert, since only that product takes an addend
    Projection down, up;
};

// y = addend + the shared gate's weight * the shared expert + the routed experts, in f32 and rounded once.
struct LayerProblem {
    ExpertsStage routed;
    std::optional<RouterStage> router;
    std::optional<ExpertsStage> shared;
    std::optional<RouterStage> shared_gate;  // a sigmoid router with one expert
    std::optional<LatentStage> latent;

    int64_t hidden() const { return latent ? latent->down_gemm.k : routed.problem.hidden; }
};

struct LayerCall {
    int64_t tokens;
    ExpertIds ids;  // without its `ids`, the router chooses
    View x, routing_weights, addend, y;
    View chosen_ids, chosen_weights;  // optional: where the router's choice goes
    View token_ids;
};

}  // namespace moeblas::impl
