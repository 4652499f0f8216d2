// The streaming product on Hopper for the thinnest tiles, where mma.sync takes fewer instructions than wgmma does.
// Compiled for sm_90a alone.
#include "cuda/kernels/mma.cuh"

namespace moeblas::impl::cuda {

Kernel<Product> wgmma_thin_kernel(const Layout& layout) { return stream_kernel<Mma<BulkCopies, kThinRows>>(layout); }

}  // namespace moeblas::impl::cuda
