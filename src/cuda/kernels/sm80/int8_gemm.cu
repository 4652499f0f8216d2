// The pipelined GEMM for `int8` precision.
#include "cuda/kernels/sm80/int8.cuh"

namespace moeblas::impl::cuda {

Kernel<GemmParams> int8_kernel(const Layout& layout) {
    return pipelined_gemm_kernel<Int8<kMmaBlockM, kInt8Fragments>>(layout);
}

}  // namespace moeblas::impl::cuda
