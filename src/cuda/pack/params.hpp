// The packing kernel and its arguments.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/pack/wiring.hpp"

namespace moeblas::impl::cuda {

struct PackStrips {
    WiringTable wiring;
    const uint8_t* rows;  // kStripN for each strip
    int64_t row_bytes;
    uint32_t* packed;
    int32_t strip_words;
};
inline constexpr int kPackThreads = 256;
Kernel<PackStrips> pack_kernel();

}  // namespace moeblas::impl::cuda
