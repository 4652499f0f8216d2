// Puts the bits of a file's rows into the packed order, by the table that wiring.hpp describes.
//
// Tile: a thread makes one packed word at a time, and a few blocks share a strip.
// Data: neighbouring threads read neighbouring wires and write neighbouring words. The bytes that they gather lie
//   within a few kilobytes, which L1 holds.
// Bound: by loads, two for each wire.
#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/pack/params.hpp"

namespace moeblas::impl::cuda {
namespace {

__global__ __launch_bounds__(kPackThreads) void pack_strips(const __grid_constant__ Packing packing) {
    const PackStrips& params = packing.matrices[blockIdx.z];
    if (blockIdx.x >= params.strips) return;
    wait_for_previous_kernel();
    const uint8_t* rows = params.rows + blockIdx.x * kStripN * params.row_bytes;
    uint32_t* strip = params.packed + int64_t{blockIdx.x} * params.strip_words;
    for (int word = blockIdx.y * kPackThreads + threadIdx.x; word < params.strip_words;
         word += gridDim.y * kPackThreads) {
        strip[word] = params.wiring.packed_word(rows, params.row_bytes, word);
    }
}

}  // namespace

Kernel<Packing> pack_kernel() { return {pack_strips}; }

}  // namespace moeblas::impl::cuda
