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
    int32_t strips, strip_words;
};
// Each is a layer of blocks along z.
struct Packing {
    static constexpr size_t kMostMatrices = 12;
    PackStrips matrices[kMostMatrices];
};
inline constexpr int kPackThreads = 256;
Kernel<Packing> pack_kernel();

}  // namespace moeblas::impl::cuda
