// The five operations as a back end sees them: a problem to plan, and a call to run. moeblas/ops.h defines their
// meaning. The interface layer has checked everything here: sizes are positive, T * R fits in an int32_t, weights are
// this device's and match the problem. A call has at least one token, except that sort also runs with none.
#pragma once

#include <cstdint>
#include <optional>

#include "backend/operands.hpp"
#include "layout/layout.hpp"

namespace moeblas::impl {

class Weights;

// A stack of matrices: z = scales[expert] * (x * weights) + bias. `weights` is null for a gate that the problem does
// not have.
struct Projection {
    const Weights* weights = nullptr;
    View bias;
    View scales;  // f32 [E], optional; never given to gemm
    // i32 [E][K]: column k of expert e multiplies x[order[e][k]]. Given for gate and up of a `reordered` MoeProblem,
    // and to nothing else. Where they share it, one gather serves both. An entry outside [0, K) reads 0.
    View order;

    bool shares_order(const Projection& other) const {
        return order.address.base == other.order.address.base && order.address.offset == other.order.address.offset &&
               order.stride == other.order.stride;
    }
};

struct GemmProblem {
    Layout layout;
    int64_t n, k;
    Precision precision;
};
struct GemmCall {
    int64_t tokens;
    Projection projection;
    View x, y;
    float alpha, beta;
};

struct RouteCall {
    int64_t tokens;
    View logits, selection_bias, expert_scale, ids, weights;
    TokenExperts lookup{};
};

struct SortProblem {
    int32_t experts, top_k;
};
struct SortCall {
    int64_t tokens;
    ExpertIds ids;
    View offsets, positions;
};

struct MoeGemmProblem {
    int32_t experts, top_k;
    int64_t n, k;
    Layout layout;
    std::optional<Layout> gate;
    Activation activation;
    bool input_per_pair, combine;
    Precision precision;
    bool bf16_rows = false;  // x is bf16 with rows aligned to 16 bytes, and pairs may be rounded to bf16 to be combined
};
struct MoeGemmCall {
    int64_t tokens;
    Projection projection, gate;
    View offsets, positions, x, routing_weights, addend, y;
};

struct MoeProblem {
    int32_t experts, top_k;
    int64_t hidden, width;
    std::optional<Layout> gate;
    Layout up, down;
    Activation activation;
    bool weight_on_input;
    Precision precision;
    bool reordered = false;  // see Projection::order
};
struct MoeCall {
    int64_t tokens;
    Projection gate, up, down;
    ExpertIds ids;
    View x, routing_weights, addend, y;
    // This call need not wait for the step in front. That one writes nothing that this uses, reads nothing that this
    // writes, and lets it start only once all earlier steps have ended.
    bool may_overlap = false;
};

}  // namespace moeblas::impl
