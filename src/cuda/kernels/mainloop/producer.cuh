// The pipelined GEMM's first warpgroup, which only moves data into the pipeline.
#pragma once

#include "cuda/kernels/mainloop/split_k.cuh"
#include "cuda/kernels/ptx/elements.cuh"

namespace moeblas::impl::cuda {

template <class Arch, Layout L>
MOEBLAS_DEVICE void produce_weights(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline) {
    constexpr Geometry kGeometry(L);
    const int strip = threadIdx.x / Arch::kThreadsPerStrip;
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const int n_tile = item.first_n_tile + strip / 2;
        const uint8_t* from =
            strip < 2 * item.n_tiles ? find_strip(params, item.tile.expert, n_tile, strip % 2) : nullptr;
        constexpr auto kSuperblockBytes = static_cast<uint32_t>(kGeometry.strip_bytes(kSuperblock));
        if (from != nullptr) from += uint64_t{kSuperblockBytes} * (first_k(params) / kSuperblock);
#pragma unroll 1
        for (int k = 0; k < depth(params); k += kStageK, pipeline.advance()) {
            const bool whole = kGeometry.header_scales || k + kChunkK < depth(params);
            const int bytes = whole ? kGeometry.stage_bytes() : kGeometry.chunk_bytes();
            pipeline.wait_empty();
            Arch::copy_strip(pipeline.strips() + strip * kGeometry.stage_bytes(), from, from != nullptr ? bytes : 0,
                             item.tile.alone, pipeline.full());
            const int shared_with_next = kGeometry.header_leads(k & kStageK) ? 0 : kGeometry.header_bytes();
            if (from != nullptr) from += kGeometry.stage_bytes() - shared_with_next;
        }
    }
}

template <class Arch>
MOEBLAS_DEVICE void look_ahead(const GemmParams& params, const FewList& few) {
    const Lookahead& next = params.next;
    if (next.bytes == 0 || blockIdx.x >= next.schedule.grid.value()) return;
    const TileScheduler scheduler(params.work, few, next.schedule);
    if (scheduler.rounds() == 0) return;
    const WorkTile item = scheduler.item(0);
    const int strip = 2 * item.first_n_tile + threadIdx.x;
    if (threadIdx.x >= 2 * item.n_tiles || strip >= next.strips) return;
    Arch::prefetch(next.weights + (int64_t{item.tile.expert} * next.strips + strip) * next.strip_bytes, next.bytes);
}

// One row's share of each plane: see token_planes.
template <int Planes>
MOEBLAS_DEVICE void copy_planes(uint32_t to, int block_m, const TokenRecord& record) {
    copy_async(to, record.scales);
#pragma unroll
    for (int plane = 1; plane < Planes; ++plane) {
        copy_async(to + plane * block_m * kPlaneBytes, Planes == 2 ? record.sums : record.half_sums[plane - 1]);
    }
}

// Eight threads copy a row, 128 bytes at a time. Rows past the tile's end stay stale, and are never stored.
template <class Arch, int Planes>
MOEBLAS_DEVICE void produce_tokens(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline,
                                   uint32_t (&input_rows)[8][kWgmmaBlockM / 8]) {
    constexpr int kBlocks = Arch::kTokenBytes, kGroupBytes = kBlocks * kSwizzleBytes;
    constexpr int kStep = Planes > 0 ? sizeof(TokenRecord) : 128 * kBlocks;
    static_assert(Planes == 0 || Arch::kBlockM <= kTokenThreads);
    const int piece = threadIdx.x % 8, first_row = threadIdx.x % kTokenThreads / 8;
    const uint32_t row_bytes = params.in_row_bytes;
    uint32_t* mine = input_rows[first_row];
    for (int round = 0; round < scheduler.rounds(); ++round) {
        MTile tile = scheduler.item(round).tile;
        tile.m = uniform(tile.m);
        const int count = ceil_div(tile.m - first_row, 8);
        __syncwarp();
        for (int i = piece; i < count; i += 8) {
            const uint32_t position = position_of(scheduler.positions(), tile.first + first_row + 8 * i);
            mine[i] = params.pairs_per_input_row.quotient(position);
        }
        __syncwarp();
        const std::byte* column = params.in + 2 * first_k(params) + 16 * piece;
#pragma unroll 1
        for (int left = depth(params); left > 0; left -= kStageK, column += kStep, pipeline.advance()) {
            uint32_t to = pipeline.tokens() + first_row * 128 + (piece ^ first_row) * 16;
            pipeline.wait_empty();
            if (left >= kStageK || Arch::kTokenBytes == 1) {  // rows of bytes have whole stages
                // Four rows at a time, chunk by chunk: a copy holds its address register for long, and in this order
                // each row has a register of its own.
#pragma unroll 1
                for (int first = 0; first < count; first += 4, to += 4 * kGroupBytes) {
                    const auto rows = bits_as<std::array<uint32_t, 4>>(*reinterpret_cast<const uint4*>(mine + first));
#pragma unroll
                    for (int i = 0; i < 4 * kBlocks; ++i) {
                        copy_async_if(i % 4 < count - first, to + i % 4 * kGroupBytes + i / 4 * kSwizzleBytes,
                                      column + uint64_t{rows[i % 4]} * row_bytes + i / 4 * 128);
                    }
                }
            } else {
                // Past K, tokens are zeros: a NaN there would survive the padding's zero weights.
#pragma unroll 1
                for (int i = 0; i < kStageChunks * count; ++i) {
                    const int chunk = i % kStageChunks, values = left - chunk * kChunkK - 8 * piece;
                    copy_async(to + i * kSwizzleBytes,
                               column + uint64_t{mine[i / kStageChunks]} * row_bytes + 128 * chunk,
                               2 * min(max(values, 0), 8));
                }
            }
            if (Planes > 0 && piece < count) {
                const std::byte* record = column - 16 * piece + uint64_t{mine[piece]} * row_bytes;
                copy_planes<Planes>(pipeline.planes() + (first_row + 8 * piece) * kPlaneBytes,
                                    params.work.list.block_m.value(), *reinterpret_cast<const TokenRecord*>(record));
            }
            barrier_arrive_after_copies(Arch::kAsynchronous ? pipeline.landed() : pipeline.full());
        }
    }
}

// In the place of produce_tokens, for GemmParams::in_f32. A thread takes 8 columns of every token in one of four
// stages, and those of the next four are on their way meanwhile.
MOEBLAS_DEVICE void convert_tokens(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline) {
    constexpr int kStages = 8 * kTokenThreads / kStageK;
    const int thread = threadIdx.x % kTokenThreads, piece = thread % 8, chunk = thread / 8 % kStageChunks;
    const int tokens = params.work.top_k.quotient(params.work.pairs), size_k = depth(params);
    float4 wide[kMostF32Tokens][2];
    const auto load = [&](int k) {
        unroll<2 * kMostF32Tokens>([&](int i) {
            const auto* from = reinterpret_cast<const float4*>(params.in + uint64_t{params.in_row_bytes} * (i / 2));
            const int at = k / 4 + 2 * thread + i % 2;
            wide[i / 2][i % 2] = i / 2 < tokens && 4 * at < size_k ? from[first_k(params) / 4 + at] : float4{};
        });
    };
    load(0);
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const MTile tile = scheduler.item(round).tile;
        const int row = min(piece, tile.m - 1);
        const int my_token = params.pairs_per_input_row.quotient(position_of(scheduler.positions(), tile.first + row));
        const uint32_t token_of_rows = __reduce_or_sync(kAllLanes, my_token << 4 * row);
#pragma unroll 1
        for (int k = 0; k < size_k; k += kStages * kStageK) {
            uint4 narrow[kMostF32Tokens];
            unroll<kMostF32Tokens>([&](int token) {
                const auto pair = [](float first, float second) { return narrow_pair(Element::kBf16, first, second); };
                const auto& [low, high] = wide[token];
                narrow[token] = {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
            });
            load(k + kStages * kStageK < size_k ? k + kStages * kStageK : 0);
#pragma unroll 1
            for (int stage = 0; stage < kStages && k + stage * kStageK < size_k; ++stage, pipeline.advance()) {
                pipeline.wait_empty();
#pragma unroll 1
                for (int at = 0; at < tile.m && stage == thread / 16; ++at) {
                    const uint32_t to = pipeline.tokens() + chunk * kSwizzleBytes + at * 128 + (piece ^ at) * 16;
                    unroll<kMostF32Tokens>([&](int token) {
                        if ((token_of_rows >> 4 * at & 15) == token) store_shared(to, narrow[token]);
                    });
                }
                barrier_arrive(pipeline.full());
            }
        }
    }
}

// Asynchronous matrix instructions read through another proxy than the one that tokens are copied through. The fence
// between the two is slow, so a spare warp runs it.
MOEBLAS_DEVICE void publish_tokens(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline) {
    for (int round = 0; round < scheduler.rounds(); ++round) {
#pragma unroll 1
        for (int k = 0; k < depth(params); k += kStageK, pipeline.advance()) {
            pipeline.wait_landed();
            fence_async_proxy();
            barrier_arrive(pipeline.full());
        }
    }
}

}  // namespace moeblas::impl::cuda
