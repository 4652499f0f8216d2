// The kernels that exchange an expert cache's messages with the host. backend/link.hpp says what each does.
#pragma once

#include "backend/exchange.hpp"
#include "cuda/kernels/params.hpp"

namespace moeblas::impl::cuda {

inline constexpr int kExchangeThreads = 256;
// Enough to keep the link busy. Blocks that wait must leave SMs for the kernel that packs uploads.
inline constexpr int kMostExchangeBlocks = 32;

Kernel<Exchange> post_kernel();
Kernel<Exchange> collect_kernel();

}  // namespace moeblas::impl::cuda
