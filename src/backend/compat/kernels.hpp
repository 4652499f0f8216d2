// What a back end implements for moeblas/compat.h: one product that reads its weights in place, and five small steps.
// The interface layer composes every call from these and from sort, gemm and moe_gemm, which serve packed weights.
#pragma once

#include <memory>

#include "backend/compat/operands.hpp"
#include "backend/device.hpp"

namespace moeblas::impl {

// The bytes of 32 elements.
constexpr int bytes_of_32(Encoding encoding) {
    return encoding == Encoding::kQ8Blocks ? kQ8BlockBytes : 4 * encoding_bits(encoding);
}

// As moe_gemm without its combine, or with `dense` as gemm:
// y[position] = activation(alpha * x * weights + bias) + beta * y[position]
struct StridedGemmProblem {
    int32_t experts, top_k;
    int64_t n, k;  // with a gate, that is the matrix's first n rows, and up the next
    Storage storage;
    bool dense = false;  // one expert and every token in order. Only then are alpha and beta other than 1 and 0
    bool gated = false;
    bool input_per_pair = false;
    // The input is Q8_1, with no bias, gate or activation, and the storage is kNibbleWords: the weights are the planes
    // of moeblas_q4_0_to_planes, or with `packed`, this device's Weights of kUint4Direct. y is f32.
    bool quantized_input = false;
    bool packed = false;
    Activation activation;
    Precision precision = Precision::kF32;
    RowCodec codec{};  // of Q8_0, with kQ8Blocks
};

struct StridedGemmCall {
    int64_t tokens;
    StridedMatrix weights;    // its storage is the problem's. At alpha = 0, it and x are left out
    View bias, gate_bias;     // f32 [E][rows], optional; they may have gaps
    View offsets, positions;  // as sort writes them; left out if dense
    View ids;                 // these two stand in their place, where the back end `takes_ids`
    RowTable table;
    View x, y;
    float alpha = 1, beta = 0;

    // With `quantized_input`. weights.address is the plane of codes, and weights.scales.address that of f16 scales.
    QuantizedRows quantized;
    View sorted_rows;  // as ReadTable writes them: each position's row of `quantized`
    const Weights* packed = nullptr;
};

// Steps are hot calls, in stream order with each other and with plans, and need no workspace.
class CompatKernels {
public:
    virtual ~CompatKernels() = default;
    virtual std::unique_ptr<Plan<StridedGemmCall>> plan(const StridedGemmProblem& problem) = 0;
    // Whether those plans find their tiles from the ids or the table, which saves a sort beforehand.
    virtual bool takes_ids() const { return false; }

    virtual void run(const WriteTable& step, Stream stream) const = 0;
    virtual void run(const ReadTable& step, Stream stream) const = 0;
    virtual void run(const QuantizeQ81& step, Stream stream) const = 0;
    virtual void run(const Widen& step, Stream stream) const = 0;
    virtual void run(const Scatter& step, Stream stream) const = 0;
};

}  // namespace moeblas::impl
