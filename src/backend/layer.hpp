// A whole MoE block as a back end sees it, for one that fuses its steps. The weights outlive the plan.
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
};

// y = addend + the shared gate's weight * the shared expert + the routed experts, in f32 and rounded once.
struct LayerProblem {
    ExpertsStage routed;
    std::optional<RouterStage> router;
    std::optional<ExpertsStage> shared;
    std::optional<RouterStage> shared_gate;  // a sigmoid router with one expert
};

struct LayerCall {
    int64_t tokens;
    ExpertIds ids;  // without its `ids`, the router chooses
    View x, routing_weights, addend, y;
    View chosen_ids, chosen_weights;  // optional: where the router's choice goes
};

}  // namespace moeblas::impl
