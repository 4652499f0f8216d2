// The transposed product for `f32` precision, without tensor cores.
//
// Tile: one chunk of W's columns by 64 tokens, and 4 by 4 of that for a thread.
// Data: a step is 64 channels deep. Its weights are dequantized exactly into shared memory, beside its tokens.
// Bound: by loads from shared memory.
#include "cuda/kernels/backward/params.hpp"
#include "cuda/kernels/dequant/codes.cuh"
#include "cuda/kernels/mainloop/scheduler.cuh"

namespace moeblas::impl::cuda {
namespace {

using Step = float[kChunkK][kChunkK + 4];

// A warp takes 8 channels.
MOEBLAS_DEVICE void load_weights(const GemmParams& gemm, const uint8_t* matrix, int chunk, int first, Step& to) {
    const int channel = first + threadIdx.x / 4;
    float2 pairs[kUnitPairs] = {};
    if (channel < gemm.size_k) {
        // Or the compiler would work out every layout's offsets ahead of the main loop, and spill them.
        int slot = channel_slot(channel % kStripN);
        asm volatile("" : "+r"(slot), "+r"(chunk));
        with_layout(gemm.layout, [&](auto layout) {
            load_dequantized(layout, matrix + channel / kStripN * gemm.strip_bytes, slot, chunk, gemm.codebook, pairs);
        });
    }
#pragma unroll
    for (int pair = 0; pair < kUnitPairs; ++pair)
        *reinterpret_cast<float2*>(&to[threadIdx.x / 4][8 * pair + threadIdx.x % 4 * 2]) = pairs[pair];
}

__global__ __launch_bounds__(kTransposedF32Threads,
                             2) void transposed_f32(const __grid_constant__ TransposedParams params) {
    __shared__ __align__(16) Step weights, tokens;  // both by channel
    const GemmParams& gemm = params.gemm;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const auto& no_few = *reinterpret_cast<const FewList*>(weights);  // the work is dense or listed
    const TileScheduler scheduler(gemm.work, no_few, gemm.schedule);
    const int first_column = threadIdx.x % 16 * 4, first_row = threadIdx.x / 16 * 4;

    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const MTile& tile = item.tile;
        const auto position = [&](int row) { return position_of(scheduler.positions(), tile.first + row); };
        const uint32_t input_row = gemm.pairs_per_input_row.quotient(position(min(threadIdx.x / 4, tile.m - 1)));
        const auto* x = reinterpret_cast<const float*>(gemm.in + uint64_t{input_row} * gemm.in_row_bytes);
        float sums[4][4] = {};
        for (int part = 0; part < params.parts; ++part, x += gemm.size_k) {
            const uint8_t* matrix = params.matrices[part] + int64_t{tile.expert} * gemm.strips * gemm.strip_bytes;
            for (int first = 0; first < gemm.size_k; first += kChunkK) {
                __syncthreads();
                load_weights(gemm, matrix, item.first_n_tile, first, weights);
                for (int k = threadIdx.x % 4; k < kChunkK; k += 4)
                    tokens[k][threadIdx.x / 4] = first + k < gemm.size_k ? x[first + k] : 0;
                __syncthreads();
                // A sum for each step keeps the rounding errors of a deep product small.
                float step[4][4] = {};
#pragma unroll 8
                for (int k = 0; k < kChunkK; ++k) {
                    const auto w = bits_as<std::array<float, 4>>(*reinterpret_cast<float4*>(&weights[k][first_column]));
                    const auto t = bits_as<std::array<float, 4>>(*reinterpret_cast<float4*>(&tokens[k][first_row]));
#pragma unroll
                    for (int i = 0; i < 16; ++i) step[i / 4][i % 4] = fmaf(t[i / 4], w[i % 4], step[i / 4][i % 4]);
                }
#pragma unroll
                for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += step[i / 4][i % 4];
            }
        }

        const EpilogueParams& e = gemm.epilogue;
        const float scale = e.alpha * (e.scales != nullptr ? e.scales[tile.expert] : 1.0F);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int row = first_row + i / 4, column = item.first_n_tile * kChunkK + first_column + i % 4;
            if (row >= tile.m || column >= gemm.size_n) continue;
            float result = scale * sums[i / 4][i % 4];
            if (e.beta != 0) result = fmaf(e.beta, load_element(e.out, position(row), column), result);
            store_element(e.out, position(row), column, result);
        }
    }
}

}  // namespace

Kernel<TransposedParams> transposed_f32_kernel() { return {transposed_f32}; }

}  // namespace moeblas::impl::cuda
