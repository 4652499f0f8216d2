// The pipelined GEMM's first warpgroup, which only moves data into the pipeline.
#pragma once

#include "cuda/kernels/mainloop/handover.cuh"
#include "cuda/kernels/mainloop/split_k.cuh"
#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/elements.cuh"

namespace moeblas::impl::cuda {

template <class Arch, Layout L>
MOEBLAS_DEVICE void produce_weights(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline) {
    static_assert(StripPairs::kMost == 2 * kMaxNTiles);
    constexpr Geometry kGeometry(L);
    constexpr auto kSuperblockBytes = static_cast<uint32_t>(kGeometry.strip_bytes(kSuperblock));
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const int first = uniform(item.first_n_tile), n_tiles = uniform(item.n_tiles);
        const bool gated = params.gate != nullptr;
        const int64_t start = uniform(place_of(params, item.tile.expert)) +
                              (gated ? first : 2 * first) * params.strip_bytes +
                              int64_t{kSuperblockBytes} * (first_k(params) / kSuperblock);
        StripPairs strips{.first = (gated ? params.gate : params.weights) + start,
                          .second = params.weights + start + (gated ? 0 : params.strip_bytes),
                          .step = gated ? params.strip_bytes : 2 * params.strip_bytes,
                          .count = max(min(2 * n_tiles, (gated ? 2 : 1) * params.strips - 2 * first), 0),
                          .policy = uniform(Arch::cache_policy(item.tile.alone))};
#pragma unroll 1
        for (int k = 0; k < depth(params); k += kStageK, pipeline.advance()) {
            const bool whole = kGeometry.header_scales || k + kChunkK < depth(params);
            pipeline.wait_empty();
            Arch::template copy_strips<kGeometry.stage_bytes()>(
                pipeline.strips(), strips, whole ? kGeometry.stage_bytes() : kGeometry.chunk_bytes(), pipeline.full());
            const int shared_with_next = kGeometry.header_leads(k & kStageK) ? 0 : kGeometry.header_bytes();
            strips.advance(kGeometry.stage_bytes() - shared_with_next);
        }
    }
}

template <class Arch>
MOEBLAS_DEVICE void look_ahead(const GemmParams& params, const FewList& few) {
    const Lookahead& next = params.next;
    if (next.bytes == 0 || blockIdx.x >= next.schedule.grid.value()) return;
    const TileScheduler scheduler(params.work, few, next.schedule, kSchedulerKind<Arch>);
    if (scheduler.rounds() == 0) return;
    const WorkTile item = scheduler.item(0);
    const int strip = 2 * item.first_n_tile + threadIdx.x;
    if (threadIdx.x >= 2 * item.n_tiles || strip >= next.strips) return;
    Arch::prefetch(next.weights + (int64_t{item.tile.expert} * next.strips + strip) * next.strip_bytes, next.bytes);
}

// See Warming. Run by each block's first warp.
template <class Arch>
MOEBLAS_DEVICE void warm_up(const GemmParams& params) {
    for (int strip = 32 * blockIdx.x + threadIdx.x; strip < params.warm.strips; strip += 32 * gridDim.x) {
        Arch::prefetch(params.weights + strip * params.strip_bytes, params.warm.bytes);
        if (params.gate != nullptr) Arch::prefetch(params.gate + strip * params.strip_bytes, params.warm.bytes);
    }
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
                                   InputRows& input_rows) {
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
        int left = depth(params);
        if constexpr (kServesFewTokens<Arch>) {
            // A thread has two rows at most, and a loop this short keeps up with one warpgroup.
            const std::byte* from[2] = {column + uint64_t{mine[0]} * row_bytes, column + uint64_t{mine[1]} * row_bytes};
#pragma unroll 1
            for (; left >= kStageK;
                 left -= kStageK, column += kStep, from[0] += kStep, from[1] += kStep, pipeline.advance()) {
                const uint32_t to = pipeline.tokens() + first_row * 128 + (piece ^ first_row) * 16;
                pipeline.wait_empty();
                unroll<2 * kBlocks>([&](int i) {
                    copy_async_if(i / 2 < count, to + i / 2 * kGroupBytes + i % 2 * kSwizzleBytes,
                                  from[i / 2] + i % 2 * 128);
                });
                barrier_arrive_after_copies(pipeline.full());
            }
        }
#pragma unroll 1
        for (; left > 0; left -= kStageK, column += kStep, pipeline.advance()) {
            uint32_t to = pipeline.tokens() + first_row * 128 + (piece ^ first_row) * 16;
            pipeline.wait_empty();
            if (left >= kStageK || Arch::kTokenBytes == 1) {  // rows of bytes have whole stages
                // Four rows at a time, chunk by chunk: a copy holds its address register for long, and in this order
                // each row has a register of its own.
                int first = 0;
                // FP8 has the most rows to copy in a stage's time. It takes eight at a time, where all of them exist.
#pragma unroll 1
                for (; Arch::kBlockM == kFp8BlockM && 8 * (first + 8) <= tile.m; first += 8, to += 8 * kGroupBytes) {
                    const uint4* both = reinterpret_cast<const uint4*>(mine + first);
                    const auto rows = bits_as<std::array<uint32_t, 8>>(std::array{both[0], both[1]});
                    unroll<8>([&](int i) { copy_async(to + i * kGroupBytes, column + uint64_t{rows[i]} * row_bytes); });
                }
#pragma unroll 1
                for (; first < count; first += 4, to += 4 * kGroupBytes) {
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

// For an input that must pass through registers, a thread takes eight columns of each row in a run of four stages. A
// load takes longer than a run does, so for a lone row it takes several runs at once.
inline constexpr int kRunStages = 8 * kTokenThreads / kStageK, kRunK = kRunStages * kStageK;

template <int Count>
struct Loads {
    const std::byte* from[Count];
    int columns[Count];  // that exist from there on; none for a row that does not
};

// As bf16.
template <int Count>
MOEBLAS_DEVICE void load_f32(const Loads<Count>& loads, int rows, uint4 (&to)[Count]) {
    constexpr int kTogether = 4;
    unroll<Count / kTogether>([&](int group) {
        const int first = group * kTogether;
        if (first >= rows) return;
        float4 wide[kTogether][2];
        unroll<2 * kTogether>([&](int i) {
            const auto* from = reinterpret_cast<const float4*>(loads.from[first + i / 2]) + i % 2;
            wide[i / 2][i % 2] = i % 2 * 4 < loads.columns[first + i / 2] ? *from : float4{};
        });
        unroll<kTogether>([&](int i) {
            const auto pair = [](float left, float right) { return narrow_pair(Element::kBf16, left, right); };
            const auto& [low, high] = wide[i];
            to[first + i] = {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
        });
    });
}

template <int Count>
MOEBLAS_DEVICE void load_pending(const Loads<Count>& loads, uint4 (&to)[Count]) {
    for (bool pending = true; pending;) {
        unroll<Count>([&](int i) {
            if (loads.columns[i] > 0) to[i] = load_from_l2(loads.from[i]);
        });
        uint32_t most = 0;
        unroll<Count>(
            [&](int i) { most = __vmaxu2(__vmaxu2(most, __vmaxu2(to[i].x, to[i].y)), __vmaxu2(to[i].z, to[i].w)); });
        pending = has_pending_bf16(most);
    }
    __syncwarp();
}

// One tile of up to `Rows` rows. Lane i gives the offset of row i.
template <int Rows>
MOEBLAS_DEVICE void load_tile(const GemmParams& params, uint32_t offset, int rows, Pipeline& pipeline) {
    constexpr int kRuns = Rows == 1 ? 4 : 1, kCount = Rows * kRuns;
    const int thread = threadIdx.x % kTokenThreads, piece = thread % 8, chunk = thread / 8 % kStageChunks;
    const int size_k = depth(params), bytes = params.in_form == InputForm::kF32 ? 4 : 2;
#pragma unroll 1
    for (int k = 0; k < size_k;) {
        Loads<kCount> loads;
        unroll<kCount>([&](int i) {
            const int column = k + i / Rows * kRunK + 8 * thread;
            loads.from[i] = params.in + (first_k(params) + column) * bytes +
                            (Rows == 1 ? offset : __shfl_sync(kAllLanes, offset, i));
            loads.columns[i] = i % Rows < rows ? size_k - column : 0;
        });
        uint4 values[kCount] = {};
        params.in_form == InputForm::kF32 ? load_f32(loads, rows, values) : load_pending(loads, values);
#pragma unroll 1
        for (int run = 0; run < kRuns; ++run) {
#pragma unroll 1
            for (int stage = 0; stage < kRunStages && k < size_k; ++stage, k += kStageK, pipeline.advance()) {
                pipeline.wait_empty();
                unroll<Rows>([&](int row) {
                    const uint32_t to = pipeline.tokens() + chunk * kSwizzleBytes + row * 128 + (piece ^ row) * 16;
                    if (stage == thread / 16) store_shared(to, values[row]);
                });
                barrier_arrive(pipeline.full());
            }
            unroll<kRuns - 1>([&](int i) { values[i] = values[i + 1]; });  // registers cannot be indexed
        }
    }
}

// In the place of produce_tokens.
MOEBLAS_DEVICE void load_tokens(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline) {
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const MTile tile = scheduler.item(round).tile;
        const int rows = uniform(tile.m), row = min(static_cast<int>(threadIdx.x % 8), rows - 1);
        const int position = position_of(scheduler.positions(), tile.first + row);
        const uint32_t offset = params.pairs_per_input_row.quotient(position) * params.in_row_bytes;
        rows == 1 ? load_tile<1>(params, offset, rows, pipeline)
                  : load_tile<kFewTokens>(params, offset, rows, pipeline);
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
