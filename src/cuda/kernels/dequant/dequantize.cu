// Decodes packed weights into a plain matrix.
//
// Tile: a block takes one strip; a warp 8 of its channels, a chunk at a time.
// Data: a lane decodes pairs that lie 8 apart, so they pass through shared memory, and eight lanes then write one row's
//   64 values in a run.
// Bound: by writing to memory.
#include "cuda/kernels/dequant/codes.cuh"
#include "cuda/kernels/ptx/vec8.cuh"

namespace moeblas::impl::cuda {
namespace {

__global__ __launch_bounds__(kDequantizeThreads) void dequantize_strips(const __grid_constant__ Dequantize params) {
    constexpr int kWarps = kDequantizeThreads / 32, kStripWarps = kStripN / 8;
    __shared__ __align__(16) float decoded[kWarps][8][kChunkK + 8];  // the padding avoids bank conflicts
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint8_t* strip = params.weights + blockIdx.x * params.strip_bytes;
    const int first_channel = params.strips.remainder(blockIdx.x) * kStripN + warp % kStripWarps * 8;
    const int64_t first_row = int64_t{params.strips.quotient(blockIdx.x)} * params.size_n + first_channel;
    const int slot = channel_slot(warp % kStripWarps * 8 + lane / 4);
    // A load waits long behind so many stores, so L2 is asked well ahead.
    constexpr int kLine = 128, kAhead = 8;
    const int chunk_bytes = static_cast<int>(params.strip_bytes / ceil_div(params.size_k, kChunkK));
    int64_t asked = threadIdx.x * kLine;
    for (int chunk = warp / kStripWarps; chunk * kChunkK < params.size_k; chunk += kWarps / kStripWarps) {
        for (; asked < min(params.strip_bytes, int64_t{chunk + kAhead} * chunk_bytes);
             asked += kDequantizeThreads * kLine) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(strip + asked));
        }
        float2 weights[kUnitPairs];
        with_layout(params.layout,
                    [&](auto layout) { load_dequantized(layout, strip, slot, chunk, params.codebook, weights); });
#pragma unroll
        for (int pair = 0; pair < kUnitPairs; ++pair) {
            reinterpret_cast<float2*>(decoded[warp][lane / 4])[4 * pair + lane % 4] = weights[pair];
        }
        __syncwarp();
        const int column = chunk * kChunkK + lane % 8 * 8;
#pragma unroll
        for (int row = lane / 8; row < 8; row += 4) {
            const auto* from = reinterpret_cast<const float4*>(decoded[warp][row]) + lane % 8 * 2;
            const float4 both[2] = {from[0], from[1]};
            if (first_channel + row < params.size_n) {
                store_vec8(params.to, first_row + row, column, params.size_k - column, bits_as<Vec8>(both));
            }
        }
        __syncwarp();
    }
}

}  // namespace

Kernel<Dequantize> dequantize_kernel() { return {dequantize_strips}; }

}  // namespace moeblas::impl::cuda
