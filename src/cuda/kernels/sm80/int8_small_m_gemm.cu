// The pipelined GEMM for `int8` precision and the smallest M, where decoding wants as many warps as it can get.
#include "cuda/kernels/sm80/int8.cuh"

namespace moeblas::impl::cuda {

Kernel<GemmParams> int8_small_m_kernel(const Layout& layout) { return pipelined_gemm_kernel<Int8<kSmallM, 1>>(layout); }

}  // namespace moeblas::impl::cuda
