// The pipelined GEMM on Hopper for the smallest M, where mma.sync takes fewer instructions than wgmma does.
// Compiled for sm_90a alone.
#include "cuda/kernels/sm80/mma.cuh"

namespace moeblas::impl::cuda {

Kernel<GemmParams> wgmma_small_m_kernel(const Layout& layout) {
    return pipelined_gemm_kernel<Mma<TmaCopy, kSmallM>>(layout);
}

}  // namespace moeblas::impl::cuda
