// The transposed product on every GPU from sm_80 on.
#include "cuda/kernels/backward/transposed_gemm.cuh"
#include "cuda/kernels/sm80/mma.cuh"

namespace moeblas::impl::cuda {
namespace {

struct TransposedMma : CpAsyncCopy {
    static constexpr int kBlockM = 128, kNTiles = 1;

    static MOEBLAS_DEVICE void become_copier() {}
    static MOEBLAS_DEVICE void become_dequantizer() {}
    static MOEBLAS_DEVICE void become_multiplier() {}

    static MOEBLAS_DEVICE void multiply(float (&sums)[kNTiles][kBlockM / 2], uint32_t weights, uint32_t tokens,
                                        const int (&rows)[kNTiles]) {
        if (rows[0] == 0) return;
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        uint32_t a[4][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(a[i][0]), "=r"(a[i][1]), "=r"(a[i][2]), "=r"(a[i][3])
                         : "r"(weights + transposed::swizzled(16 * warp + lane % 16, 2 * i + lane / 16))
                         : "memory");
        }
        Mma<CpAsyncCopy, kBlockM>::multiply(sums[0], a, tokens, rows[0]);
    }
};

}  // namespace

TransposedKernel mma_transposed_kernel() { return transposed::kernel<TransposedMma>(); }

}  // namespace moeblas::impl::cuda
