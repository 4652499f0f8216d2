// The pipelined GEMM on every GPU from sm_80 on.
#include "cuda/kernels/sm80/mma.cuh"

namespace moeblas::impl::cuda {

Kernel<GemmParams> mma_kernel(const Layout& layout) {
    return pipelined_gemm_kernel<Mma<CpAsyncCopy, kMmaBlockM>>(layout);
}
Kernel<GemmParams> mma_small_m_kernel(const Layout& layout) {
    return pipelined_gemm_kernel<Mma<CpAsyncCopy, kSmallM>>(layout);
}
Kernel<Peak> mma_peak_kernel() { return {matrix_peak<Mma<CpAsyncCopy, kMmaBlockM>>}; }

}  // namespace moeblas::impl::cuda
