// The transposed product, y = x * W, on the packed W: the backward pass of a GEMM.
//
// It sums over W's channels, and the packed form gives a thread neighbours along W's columns. So weights pass through
// shared memory once, in bf16, and ldmatrix transposes them on the way out. From there on it is the forward product:
// the weights are the A operand, the tokens are B, and the Arch, the tile scheduler and the epilogue are the same.
//
//     two strips of W,    decode     | 64 channels, a row each |   ldmatrix.trans    warp w: columns 16w to 16w + 15,
//     one chunk         --------->   | 64 columns in bf16      |   -------------->   by the 64 channels
//
// Tile: up to 4 N tiles, a warpgroup each, by 8 to BlockM tokens. An N tile is one chunk of W's columns.
// Data: a step is 64 channels deep. Tokens and weights have two buffers each, so that the next step is copied and
//   decoded while this one is multiplied. The layout is a run-time branch, so one kernel serves them all.
// Bound: by decoding, which waits for global memory.
//
// In its GemmParams, `size_n` is W's columns and `size_k` W's rows. `strips` and `strip_bytes` describe W as packed.
#pragma once

#include "cuda/kernels/dequant/codes.cuh"
#include "cuda/kernels/mainloop/epilogue.cuh"
#include "cuda/kernels/mainloop/pipeline.cuh"

namespace moeblas::impl::cuda {

// Where 16 bytes of a row of 128 lie. Eight rows then meet no bank conflict.
MOEBLAS_DEVICE int swizzled(int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; }

// A warpgroup's 64 channels from `first` on. Even columns come before odd ones in each 16, as Epilogue wants them.
MOEBLAS_DEVICE void decode_step(const GemmParams& params, int expert, int chunk, int first, uint8_t* to) {
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 % 4 * 16;
    float2 weights[2][kUnitPairs] = {};
    if (first + warp_row < params.size_k) {
        const uint8_t* strip =
            params.weights + (int64_t{expert} * params.strips + (first + warp_row) / kStripN) * params.strip_bytes;
        // Or the compiler would work out every layout's offsets ahead of the main loop, and spill them.
        int slot = channel_slot((warp_row + lane / 4) % kStripN);
        asm volatile("" : "+r"(slot), "+r"(chunk));
        with_layout(params.layout, [&](auto layout) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                load_dequantized(layout, strip, slot + half * channel_slot(8), chunk, params.codebook, weights[half]);
            }
        });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = warp_row + 8 * half + lane / 4;
#pragma unroll
        for (int pair = 0; pair < kUnitPairs; ++pair) {
            // What fills up the last strip would be summed, and may be NaN.
            const float2 wide = weights[half][pair];
            const uint32_t both = first + row < params.size_k ? narrow_pair(Element::kBf16, wide.x, wide.y) : 0;
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
                auto* piece = reinterpret_cast<uint16_t*>(to + swizzled(row, pair / 2 * 2 + odd));
                piece[pair % 2 * 4 + lane % 4] = static_cast<uint16_t>(both >> 16 * odd);
            }
        }
    }
}

MOEBLAS_DEVICE void load_transposed(uint32_t from, uint32_t (&operands)[4][4]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        load_matrices_transposed(from + swizzled(16 * i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
                                 operands[i]);
    }
}

// Eight threads copy a row. Past the last channel it is zeros, and rows past the tile's end stay stale.
MOEBLAS_DEVICE void copy_step(const GemmParams& params, const uint32_t* input_rows, int rows, int first, uint32_t to) {
    const int piece = threadIdx.x % 8, column = first + 8 * piece, values = min(max(params.size_k - column, 0), 8);
    for (int row = threadIdx.x / 8; row < rows; row += kTransposedThreads / 8) {
        copy_async(to + row / 8 * kStageChunks * kSwizzleBytes + swizzled(row % 8, piece),
                   params.in + uint64_t{input_rows[row]} * params.in_row_bytes + (values > 0 ? 2 * column : 0),
                   2 * values);
    }
}

template <class Arch, int BlockM>
__global__ __launch_bounds__(kTransposedThreads, 1) void transposed_gemm(const __grid_constant__ GemmParams params) {
    __shared__ FewList few;
    __shared__ uint32_t input_rows[BlockM];
    wait_for_previous_kernel();
    let_next_kernel_start();
    await_work(params.work, few);
    const TileScheduler scheduler(params.work, few, params.schedule);
    const int warp = uniform(threadIdx.x / 32), steps = ceil_div(params.size_k, kChunkK);
    const uint32_t tokens = uniform(shared_address(stage_memory));
    const auto weights_at = [&](int step) {
        return 2 * BlockM * kStageK + (2 * (warp / 4) + step % 2) * kTransposedStepBytes;
    };

    for (int round = 0; round < scheduler.rounds(); ++round) {
        WorkTile item = scheduler.item(round);
        const int rows = item.tile.m = uniform(item.tile.m), n_tile = item.first_n_tile + warp / 4;
        const bool has_work = uniform<int>(warp / 4 < item.n_tiles && n_tile * kChunkK < params.size_n);
        __syncthreads();
        if (threadIdx.x < rows) {
            const int position = position_of(scheduler.positions(), item.tile.first + threadIdx.x);
            input_rows[threadIdx.x] = params.pairs_per_input_row.quotient(position);
        }

        // A step's barrier says that its own operands have landed, and that the step before has let go of its buffers.
        float sums[BlockM / 2] = {};
#pragma unroll 1
        for (int step = -1; step < steps; ++step) {
            wait_for_copies();
            fence_async_proxy();
            __syncthreads();
            uint32_t operands[4][4];
            if (has_work && step >= 0) {
                load_transposed(tokens + weights_at(step), operands);
                Arch::multiply(sums, operands, tokens + step % 2 * kSwizzleBytes, rows);
            }
            if (const int next = step + 1; next < steps) {
                copy_step(params, input_rows, rows, next * kChunkK, tokens + next % 2 * kSwizzleBytes);
                if (has_work)
                    decode_step(params, item.tile.expert, n_tile, next * kChunkK, stage_memory + weights_at(next));
            }
            Arch::template drain<0>(sums);
        }
        if (has_work) Epilogue(params, item.tile, scheduler.positions(), n_tile, warp % 4, 1).store(sums);
    }
}

}  // namespace moeblas::impl::cuda
