// The activation function as a step of its own, and its gradient: for training, which keeps gate's and up's products.
//
// Tile: a block takes a pair, and a thread 8 of its columns at a time, as 16-byte accesses where the row allows.
// Bound: by memory.
#include "cuda/kernels/backward/params.hpp"
#include "cuda/kernels/mainloop/epilogue.cuh"
#include "cuda/kernels/ptx/vec8.cuh"

namespace moeblas::impl::cuda {
namespace {

MOEBLAS_DEVICE float sigmoid(float z) { return times_sigmoid(1, z * kMinusLog2e); }

MOEBLAS_DEVICE float soft_cap_slope(float value, float limit) {
    const float tangent = tanhf(__fdividef(value, limit));
    return 1 - tangent * tangent;
}

// Of `activate`.
MOEBLAS_DEVICE float gate_slope(const Activation& activation, float g) {
    switch (activation.function) {
        case Activation::kIdentity:
            return 1;
        case Activation::kGelu:
            return 0.5F * (1 + erff(g * 0.70710678F)) + g * expf(-0.5F * g * g) * 0.39894228F;
        case Activation::kGeluTanh: {
            const float share = sigmoid(g * fmaf(0.071354816F * g, g, 1.5957691F));
            return share + g * share * (1 - share) * fmaf(0.21406445F * g, g, 1.5957691F);
        }
        case Activation::kRelu:
            return g > 0 ? 1 : 0;
        case Activation::kReluSquared:
            return 2 * at_least(g, 0);
        case Activation::kSitu: {
            const float share = sigmoid(g);
            return share * (soft_cap_slope(g, activation.limit) + soft_cap(g, activation.limit) * (1 - share));
        }
        default: {
            const Swish swish(activation);
            const float share = times_sigmoid(1, swish.slope * g), steep = swish.slope / kMinusLog2e * g;
            return g > swish.gate_limit || g * share > swish.result_limit ? 0 : share + steep * share * (1 - share);
        }
    }
}

// Of `up_factor`.
MOEBLAS_DEVICE float up_slope(const Activation& activation, float u) {
    if (activation.function == Activation::kSitu) return soft_cap_slope(u, activation.alpha);
    return fabsf(u) > Swish(activation).up_limit ? 0 : 1;
}

// What a kernel may take for granted. Each is a constant, so that the usual loops have no branch and few registers.
template <Activation::Function Function>
struct Usual {  // gated, and all rows are whole 16-byte words of bf16
    static MOEBLAS_DEVICE Activation activation(const ActivationRows& rows) {
        return {Function, rows.activation.limit, rows.activation.alpha};
    }
    static MOEBLAS_DEVICE bool gated(const ActivationRows&) { return true; }
    static MOEBLAS_DEVICE Vec8 load(const View& view, int64_t row, int column, int) {
        return widen(Element::kBf16, *reinterpret_cast<const uint4*>(view.row<uint16_t>(row) + column));
    }
    static MOEBLAS_DEVICE void store(const View& view, int64_t row, int column, int, const Vec8& vec) {
        const auto pair = [&](int i) { return narrow_pair(Element::kBf16, vec.values[i], vec.values[i + 1]); };
        *reinterpret_cast<uint4*>(view.row<uint16_t>(row) + column) = {pair(0), pair(2), pair(4), pair(6)};
    }
};

struct Anything {
    static MOEBLAS_DEVICE Activation activation(const ActivationRows& rows) { return rows.activation; }
    static MOEBLAS_DEVICE bool gated(const ActivationRows& rows) { return rows.gated; }
    static MOEBLAS_DEVICE Vec8 load(const View& view, int64_t row, int column, int count) {
        return load_vec8(view, row, column, count);
    }
    static MOEBLAS_DEVICE void store(const View& view, int64_t row, int column, int count, const Vec8& vec) {
        store_vec8(view, row, column, count, vec);
    }
};

template <class Case>
__global__ __launch_bounds__(kActivationThreads) void activate_rows(const __grid_constant__ ActivationCall call) {
    wait_for_previous_kernel();
    const int64_t pair = blockIdx.x;
    const bool absent = call.ids && *call.ids.row<const uint32_t>(pair) >= call.experts, gated = Case::gated(call);
    const Activation activation = Case::activation(call);
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < call.width; column += blockDim.x * 8) {
        const int count = call.width - column;
        const Vec8 g = Case::load(call.products, pair, column, count);
        const Vec8 u = gated ? Case::load(call.products, pair, call.width + column, count) : Vec8{};
        Vec8 y;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float value = activate(activation, g.values[i]) * (gated ? up_factor(activation, u.values[i]) : 1);
            y.values[i] = absent ? 0 : value;
        }
        Case::store(call.y, pair, column, count, y);
        if (absent) Case::store(call.products, pair, column, count, y);
        if (absent && gated) Case::store(call.products, pair, call.width + column, count, y);
    }
}

template <class Case>
__global__ __launch_bounds__(kActivationThreads) void through_activation(
    const __grid_constant__ ActivationBackwardCall call) {
    __shared__ float warp_dots[kActivationThreads / 32];
    wait_for_previous_kernel();
    const int64_t pair = blockIdx.x;
    const bool gated = Case::gated(call);
    const Activation activation = Case::activation(call);
    const float* factors = call.factors.row<const float>(pair);
    const float gate_share = factors[0], up_share = factors[gated ? 1 : 0];
    float dot = 0;
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < call.width; column += blockDim.x * 8) {
        const int count = call.width - column;
        const Vec8 grad = Case::load(call.grad_y, pair, column, count);
        Vec8 g = Case::load(call.products, pair, column, count);
        Vec8 u = gated ? Case::load(call.products, pair, call.width + column, count) : Vec8{};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float value = activate(activation, g.values[i]);
            const float grad_value = grad.values[i] * (gated ? up_factor(activation, u.values[i]) : 1);
            dot = fmaf(grad_value, value, dot);
            g.values[i] = grad_value * gate_slope(activation, g.values[i]) * gate_share;
            u.values[i] = grad.values[i] * value * up_slope(activation, u.values[i]) * up_share;
        }
        Case::store(call.grad_products, pair, column, count, g);
        if (gated) Case::store(call.grad_products, pair, call.width + column, count, u);
    }
#pragma unroll
    for (int apart = 16; apart > 0; apart /= 2) dot += __shfl_xor_sync(kAllLanes, dot, apart);
    if (threadIdx.x % 32 == 0) warp_dots[threadIdx.x / 32] = dot;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < blockDim.x / 32; ++warp) dot += warp_dots[warp];
    *call.dots.row<float>(pair) = dot;
}

template <class Case>
ActivationKernels kernels_for() {
    return {{activate_rows<Case>}, {through_activation<Case>}};
}

}  // namespace

ActivationKernels activation_kernels(Activation::Function function, bool usual) {
    if (usual && function == Activation::kSilu) return kernels_for<Usual<Activation::kSilu>>();
    if (usual && function == Activation::kSwigluOai) return kernels_for<Usual<Activation::kSwigluOai>>();
    return kernels_for<Anything>();
}

}  // namespace moeblas::impl::cuda
