// A GEMM of f32 operands on tensor cores. Each is split in two TF32 terms, and three products of those keep 21 bits.
// Tensor cores truncate as they add, so every chunk starts from zero.
#pragma once

#include "cuda/kernels/ptx/ptx.cuh"

namespace moeblas::impl::cuda {

struct Split {
    uint32_t high, low;
};

template <bool Needed>
MOEBLAS_DEVICE Split split(float value) {
    if constexpr (!Needed) return {__float_as_uint(value), 0};
    const uint32_t high = __float_as_uint(value) & 0xffffe000;
    return {high, __float_as_uint(value - __uint_as_float(high))};
}

MOEBLAS_DEVICE void mma(float4& sums, const Split (&a)[4], uint32_t Split::*term, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(a[0].*term), "r"(a[1].*term), "r"(a[2].*term), "r"(a[3].*term), "r"(b0), "r"(b1));
}

MOEBLAS_DEVICE void add(float4& to, float4 from) { to = {to.x + from.x, to.y + from.y, to.z + from.z, to.w + from.w}; }

// A lane has the same two values of each eight along K, of its two channels and of its token: `token(pair)`.
// An operand that TF32 holds exactly need not be split.
template <bool SplitWeights = true, bool SplitToken = true, int Pairs, class Token>
MOEBLAS_DEVICE float4 multiply_chunk(const float2 (&weights)[2][Pairs], const Token& token) {
    float4 large{}, small{};
#pragma unroll
    for (int pair = 0; pair < Pairs; ++pair) {
        const float2 x = token(pair);
        const Split a[4] = {split<SplitWeights>(weights[0][pair].x), split<SplitWeights>(weights[1][pair].x),
                            split<SplitWeights>(weights[0][pair].y), split<SplitWeights>(weights[1][pair].y)};
        const Split b[2] = {split<SplitToken>(x.x), split<SplitToken>(x.y)};
        if constexpr (SplitWeights) mma(small, a, &Split::low, b[0].high, b[1].high);
        if constexpr (SplitToken) mma(small, a, &Split::high, b[0].low, b[1].low);
        mma(large, a, &Split::high, b[0].high, b[1].high);
    }
    add(large, small);
    return large;
}

}  // namespace moeblas::impl::cuda
