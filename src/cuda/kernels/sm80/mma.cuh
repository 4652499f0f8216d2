// The Arch that multiplies with mma.sync. Its sums have the same bits as wgmma's.
#pragma once

#include "cuda/kernels/mainloop/gemm.cuh"
#include "cuda/kernels/ptx/copy.cuh"

namespace moeblas::impl::cuda {

MOEBLAS_DEVICE void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class Copy, int BlockM>
struct Mma : ArchDefaults, Copy {
    static constexpr int kBlockM = BlockM, kNarrowM = BlockM / 2, kTokenBytes = 2;
    static constexpr bool kAsynchronous = false;
    using Sums = float[kBlockM / 2];

    template <int Count>
    static MOEBLAS_DEVICE void multiply(float (&sums)[Count], const uint32_t (&a)[4][4], uint32_t tokens, int rows) {
        const int row = threadIdx.x % 8, piece = threadIdx.x % 32 / 8;
        constexpr int kTogether = Count > 4 ? 2 : 1;  // groups between branches, as independent chains
#pragma unroll
        for (int first = 0; first < Count / 4; first += kTogether) {
            if (first > 0 && 8 * first >= rows) break;
#pragma unroll
            for (int i = 0; i < 2 * kTogether; ++i) {
                const int half = i / kTogether, group = first + i % kTogether;
                uint32_t b[4];
                load_matrices(
                    tokens + group * kStageChunks * kSwizzleBytes + (row * 128 + ((4 * half + piece) ^ row) * 16), b);
                mma(sums + 4 * group, a[2 * half], b[0], b[1]);
                mma(sums + 4 * group, a[2 * half + 1], b[2], b[3]);
            }
        }
    }

    template <int Pending, int Count>
    static MOEBLAS_DEVICE void drain(float (&)[Count]) {}

    static MOEBLAS_DEVICE void multiply_peak(Sums& sums, const uint32_t (&operands)[4][4], uint32_t) {
#pragma unroll
        for (int i = 0; i < kBlockM / 2; ++i) {
            mma(sums + i % (kBlockM / 8) * 4, operands[i / 8], operands[i % 4][0], operands[i / 4 % 2][1]);
        }
    }
};

}  // namespace moeblas::impl::cuda
