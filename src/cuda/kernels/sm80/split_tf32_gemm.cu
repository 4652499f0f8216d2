// The GEMM for `f32` precision.
//
// Tile: 16 operand rows by 32 tokens a block. Its 8 warps take every eighth chunk, and add up in a fixed order, so
//   that even a router's small matrix keeps many warps busy.
// Data: weights and f32 tokens come straight from global memory, and are multiplied as ptx/split_tf32.cuh says.
// Bound: by L2, which delivers the tokens once for every 16 channels.
#include "cuda/kernels/dequant/codes.cuh"
#include "cuda/kernels/mainloop/epilogue.cuh"
#include "cuda/kernels/ptx/split_tf32.cuh"

namespace moeblas::impl::cuda {
namespace {

constexpr int kWarps = kTf32Threads / 32, kGroups = kTf32BlockM / 8;

// An N tile's strip in global memory, or null past the matrix's edge.
MOEBLAS_DEVICE const uint8_t* find_strip(const GemmParams& params, int expert, int n_tile, int which) {
    const bool gated = params.gate != nullptr;
    const int strip = gated ? n_tile : 2 * n_tile + which;
    if (strip >= params.strips) return nullptr;
    const uint8_t* matrix = gated && which == 0 ? params.gate : params.weights;
    return matrix + place_of(params, expert) + strip * params.strip_bytes;
}

__global__ __launch_bounds__(kTf32Threads, 2) void split_tf32_gemm(const __grid_constant__ GemmParams params) {
    static_assert(kFewPairs <= kTf32Threads);
    __shared__ FewList few;
    __shared__ float4 partial[kWarps][kGroups][32];
    wait_for_previous_kernel();
    let_next_kernel_start();
    await_work(params.work, few);
    const TileScheduler scheduler(params.work, few, params.schedule);  // an item is a quarter of an N tile
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const MTile& tile = item.tile;
        const int block = item.first_n_tile;
        const OperandChannel places[2] = {operand_channel(params.gate != nullptr, block % 4, 0),
                                          operand_channel(params.gate != nullptr, block % 4, 1)};
        const uint8_t* strips[2] = {find_strip(params, tile.expert, block / 4, places[0].strip),
                                    find_strip(params, tile.expert, block / 4, places[1].strip)};
        if (strips[0] == nullptr) continue;
        const float* tokens[kGroups];
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
            const int position = position_of(scheduler.positions(), tile.first + min(8 * group + lane / 4, tile.m - 1));
            tokens[group] = reinterpret_cast<const float*>(
                params.in + uint64_t{params.pairs_per_input_row.quotient(position)} * params.in_row_bytes);
        }

        float4 sums[kGroups] = {};
        for (int chunk = warp; chunk * kChunkK < params.size_k; chunk += kWarps) {
            float2 weights[2][kUnitPairs];
            with_layout(params.layout, [&](auto layout) {
#pragma unroll
                for (int row = 0; row < 2; ++row) {
                    load_dequantized(layout, strips[row], channel_slot(places[row].channel), chunk, params.codebook,
                                     weights[row]);
                }
            });
            const int k = chunk * kChunkK + lane % 4 * 2;
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                const float* x = tokens[group] + k;
                const auto token = [&, left = params.size_k - k](int pair) {
                    return float2{8 * pair < left ? x[8 * pair] : 0, 8 * pair + 1 < left ? x[8 * pair + 1] : 0};
                };
                if (8 * group < tile.m) add(sums[group], multiply_chunk(weights, token));
            }
        }

#pragma unroll
        for (int group = 0; group < kGroups; ++group) partial[warp][group][lane] = sums[group];
        __syncthreads();
        if (8 * warp < tile.m) {
            float4 total{};
            for (const auto& of_warp : partial) add(total, of_warp[warp][lane]);
            Epilogue(params, tile, scheduler.positions(), block / 4, block % 4, 1).store_group(warp, total);
        }
        __syncthreads();
    }
}

}  // namespace

Kernel<GemmParams> split_tf32_kernel() { return {split_tf32_gemm}; }

}  // namespace moeblas::impl::cuda
