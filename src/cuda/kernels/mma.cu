// The streaming product on every card from sm_80 on.
#include "cuda/kernels/mma.cuh"

namespace moeblas::impl::cuda {

Kernel<Product> mma_kernel(const Layout& layout) { return stream_kernel<Mma<ThreadCopies, kMmaRows>>(layout); }
Kernel<Product> mma_thin_kernel(const Layout& layout) { return stream_kernel<Mma<ThreadCopies, kThinRows>>(layout); }
Kernel<Peak> mma_peak_kernel() { return {matrix_peak<Mma<ThreadCopies, kMmaRows>>}; }

}  // namespace moeblas::impl::cuda
