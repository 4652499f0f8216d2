// The transposed product, y = x * W, on the packed W: the backward pass of a GEMM.
//
// It sums over W's channels, but the packed form gives a thread neighbours along W's columns. So weights cannot stay in
// registers, as they do in the forward product. One warpgroup dequantizes them and stores them transposed, and two
// others do nothing but multiply. Three rings in shared memory lie between them, and a slot is 64 channels deep:
//
//     warp 0       copies strips --> packed --> warpgroup 1 --> decoded --+
//                                               dequantizes               +--> warp 1 --> warpgroups 2 and 3
//     warps 2, 3   gather rows ----> tokens ------------------------------+    fences     multiply and store
//
// Tile: Arch::kNTiles N tiles of 128 columns, by 8 to Arch::kBlockM tokens. Each multiplying warpgroup takes one chunk
//   of every N tile. Weights are the A operand and tokens are B, so the scheduler and the epilogue are the forward
//   product's.
// Data: a decoded chunk has a row of 128 bytes for each of W's columns, with the tokens' swizzle. Only the dequantizing
//   warps depend on the layout, and they branch on it once, so one kernel serves all layouts.
// Bound: by shared memory, which every weight crosses twice more than in the forward product. The tile is as tall as
//   the registers allow, to share that among many tokens.
#pragma once

#include "cuda/kernels/backward/params.hpp"
#include "cuda/kernels/dequant/to_bf16.cuh"
#include "cuda/kernels/mainloop/epilogue.cuh"
#include "cuda/kernels/mainloop/pipeline.cuh"

namespace moeblas::impl::cuda::transposed {

// Where 16 bytes of a row of 128 lie. Eight rows then meet no bank conflict.
MOEBLAS_DEVICE int swizzled(int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; }

enum Contents { kTokens, kPacked, kDecoded };

struct Storage {
    StageBarriers barriers[3][kTransposedMaxSlots];  // by Contents
    alignas(16) uint32_t input_rows[8][24];          // of tile row r at [r % 8][r / 8]
};
static_assert(sizeof(Storage) <= kTransposedStorageBytes);

// A thread's place in one ring. Shared memory has the tokens' slots, then the decoded ones, then the packed ones.
template <class Arch, Contents Of>
class Ring {
public:
    MOEBLAS_DEVICE Ring(const TransposedParams& params, Storage& shared)
        : params_(params),
          first_slot_(uniform(shared_address(stage_memory) + (Of != kTokens ? params.token_slots * kTokenBytes : 0) +
                              (Of == kPacked ? params.decoded_slots * kDecodedBytes : 0))),
          first_barrier_(uniform(shared_address(shared.barriers[Of]))) {}

    MOEBLAS_DEVICE uint32_t data() const {
        // Two slots of tokens are interleaved, as a stage of the forward product has them.
        if constexpr (Of == kTokens) return first_slot_ + slot_ / 2 * 2 * kTokenBytes + slot_ % 2 * kSwizzleBytes;
        return first_slot_ + slot_ * (Of == kDecoded ? kDecodedBytes : 2 * Arch::kNTiles * params_.gemm.stage_bytes);
    }
    MOEBLAS_DEVICE uint32_t full() const { return first_barrier_ + slot_ * sizeof(StageBarriers); }
    MOEBLAS_DEVICE uint32_t empty() const { return full() + offsetof(StageBarriers, empty); }
    MOEBLAS_DEVICE uint32_t landed() const { return full() + offsetof(StageBarriers, landed); }
    MOEBLAS_DEVICE void wait_full() const { barrier_wait(full(), parity_); }
    MOEBLAS_DEVICE void wait_landed() const { barrier_wait(landed(), parity_); }
    MOEBLAS_DEVICE void wait_empty() const { barrier_wait(empty(), parity_ ^ 1); }
    MOEBLAS_DEVICE void advance() {
        const int slots = Of == kTokens   ? params_.token_slots
                          : Of == kPacked ? params_.packed_slots
                                          : params_.decoded_slots;
        if (++slot_ == slots) slot_ = 0, parity_ ^= 1;
    }

private:
    static constexpr int kTokenBytes = Arch::kBlockM * 128, kDecodedBytes = 2 * Arch::kNTiles * kDecodedChunkBytes;

    const TransposedParams& params_;
    uint32_t first_slot_, first_barrier_, slot_ = 0, parity_ = 0;
};

// One lane arrives for its warp.
MOEBLAS_DEVICE void arrive_as_warp(uint32_t first, uint32_t second) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(first), barrier_arrive(second);
}

MOEBLAS_DEVICE int count_steps(const TransposedParams& params) {
    return params.parts * ceil_div(params.gemm.size_k, kChunkK);
}

// A slot has two strips for each N tile, and of each strip what is a stage in the forward product.
template <class Arch>
MOEBLAS_DEVICE void copy_weights(const TransposedParams& params, const TileScheduler& scheduler, Storage& shared) {
    const GemmParams& gemm = params.gemm;
    const Geometry& geometry = params.geometry;
    const int place = threadIdx.x / Arch::kThreadsPerStrip;
    Ring<Arch, kPacked> packed(params, shared);
    if (place >= 2 * Arch::kNTiles) return;
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const int n_tile = item.first_n_tile + place / 2, left = gemm.size_n - n_tile * kStageK;
        const int bytes = place / 2 >= item.n_tiles || left <= 0     ? 0
                          : left > kChunkK || geometry.header_scales ? gemm.stage_bytes
                                                                     : geometry.chunk_bytes();
        const int headers = geometry.header_chunks == kStageChunks ? n_tile : n_tile / 2;
        const int64_t start = (int64_t{item.tile.expert} * gemm.strips + place % 2) * gemm.strip_bytes +
                              int64_t{n_tile} * kStageChunks * geometry.chunk_bytes() +
                              headers * geometry.header_bytes();
#pragma unroll 1
        for (int part = 0; part < params.parts; ++part) {
            const uint8_t* from = params.matrices[part] + start;
#pragma unroll 1
            for (int k = 0; k < gemm.size_k; k += kChunkK, from += 2 * gemm.strip_bytes, packed.advance()) {
                packed.wait_empty();
                Arch::copy_strip(packed.data() + place * gemm.stage_bytes, from,
                                 k + place % 2 * kStripN < gemm.size_k ? bytes : 0, item.tile.alone, packed.full());
            }
        }
    }
}

// Eight threads copy a row. Past the last channel it is zeros, and rows past the tile's end stay stale.
template <class Arch>
MOEBLAS_DEVICE void gather_tokens(const TransposedParams& params, const TileScheduler& scheduler, Storage& shared) {
    static_assert(Arch::kBlockM <= sizeof(shared.input_rows) / sizeof(uint32_t));
    constexpr int kGroupBytes = kStageChunks * kSwizzleBytes;
    const GemmParams& gemm = params.gemm;
    const int piece = threadIdx.x % 8, first_row = threadIdx.x % kTokenThreads / 8;
    uint32_t* mine = shared.input_rows[first_row];
    Ring<Arch, kTokens> tokens(params, shared);
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const MTile tile = scheduler.item(round).tile;
        const int count = ceil_div(tile.m - first_row, 8);
        __syncwarp();
        for (int i = piece; i < count; i += 8) {
            const int position = position_of(scheduler.positions(), tile.first + first_row + 8 * i);
            mine[i] = gemm.pairs_per_input_row.quotient(position);
        }
        __syncwarp();
#pragma unroll 1
        for (int part = 0; part < params.parts; ++part) {
            const std::byte* column = gemm.in + 2 * (part * gemm.size_k + 8 * piece);
#pragma unroll 1
            for (int left = gemm.size_k; left > 0; left -= kChunkK, column += 128, tokens.advance()) {
                uint32_t to = tokens.data() + swizzled(first_row, piece);
                tokens.wait_empty();
                if (left >= kChunkK) {
#pragma unroll 1
                    for (int first = 0; first < count; first += 4, to += 4 * kGroupBytes) {
                        const auto rows =
                            bits_as<std::array<uint32_t, 4>>(*reinterpret_cast<const uint4*>(mine + first));
#pragma unroll
                        for (int i = 0; i < 4; ++i) {
                            copy_async_if(i < count - first, to + i * kGroupBytes,
                                          column + uint64_t{rows[i]} * gemm.in_row_bytes);
                        }
                    }
                } else {
#pragma unroll 1
                    for (int i = 0; i < count; ++i) {
                        copy_async(to + i * kGroupBytes, column + uint64_t{mine[i]} * gemm.in_row_bytes,
                                   2 * min(max(left - 8 * piece, 0), 8));
                    }
                }
                barrier_arrive_after_copies(tokens.full());
            }
        }
    }
}

// Asynchronous matrix instructions read through another proxy than the one that their operands were written through.
// The fence between the two is slow, so a spare warp runs it.
template <class Arch>
MOEBLAS_DEVICE void publish(const TransposedParams& params, const TileScheduler& scheduler, Storage& shared) {
    Ring<Arch, kTokens> tokens(params, shared);
    Ring<Arch, kDecoded> decoded(params, shared);
#pragma unroll 1
    for (int left = scheduler.rounds() * count_steps(params); left > 0; --left, tokens.advance(), decoded.advance()) {
        tokens.wait_full();
        decoded.wait_landed();
        fence_async_proxy();
        barrier_arrive(decoded.full());
    }
}

// A thread's two channels are neighbours, and so make a word of a row. The epilogue wants the even columns of each 16
// in front of the odd ones.
MOEBLAS_DEVICE void store_decoded(uint32_t chunk, int channel, const uint32_t (&operands)[4][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const uint32_t to = chunk + swizzled(4 * half + threadIdx.x % 4, channel / 8) + channel % 8 * 2;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t* pairs = operands[i / 2] + 2 * half;
            asm volatile("st.shared.b32 [%0], %1;" ::"r"(to + i * 8 * 128),
                         "r"(__byte_perm(pairs[0], pairs[1], i % 2 == 0 ? 0x5410 : 0x7632))
                         : "memory");
        }
    }
}

// Each warp takes 8 channels of both strips, so that neither its loads nor its stores meet bank conflicts.
template <class Arch, Layout L>
MOEBLAS_DEVICE void dequantize(LayoutTag<L>, const TransposedParams& params, int first_n_tile, int n_tiles,
                               Ring<Arch, kPacked>& packed, Ring<Arch, kDecoded>& decoded) {
    constexpr int kStageBytes = Geometry(L).stage_bytes();
    constexpr bool kSmallUnits = Geometry(L).unit_bytes <= 16;
    const GemmParams& gemm = params.gemm;
    uint32_t thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or the compiler would work out every layout's offsets ahead, and spill them
    const int strip = thread / 16 % 2, channel = kStripN * strip + thread / 32 % 4 * 8 + thread % 16 / 4 * 2;
    const ThreadChannels channels{.slot = {channel_slot(channel % kStripN), channel_slot(channel % kStripN + 1)},
                                  .extreme = can_be_extreme(L) && gemm.extreme,
                                  .codebook = gemm.codebook};
#pragma unroll 1
    for (int step = count_steps(params), left = 0; step > 0; --step, left -= kChunkK) {
        if (left <= 0) left = gemm.size_k;
        packed.wait_full();
        decoded.wait_empty();
#pragma unroll 1
        for (int tile = 0; tile < n_tiles; ++tile) {
            const StageDecoder<L> decoder(shared_pointer(packed.data() + (2 * tile + strip) * kStageBytes), channels,
                                          (first_n_tile + tile) % 2, true);
            Unit<L> units[kStageChunks][2];
            if constexpr (kSmallUnits) decoder.load(0, units[0]), decoder.load(1, units[1]);
            unroll<kStageChunks>([&](auto chunk) {
                if constexpr (!kSmallUnits) decoder.load(chunk, units[chunk]);
                uint32_t operands[4][4];
                decoder.template dequantize<chunk>(units[chunk], operands);
                // What lies past the last channel would be summed, and may be NaN.
                if (__builtin_expect(left < kChunkK, false)) {
                    asm volatile("");  // keeps this a branch
#pragma unroll
                    for (int i = 0; i < 16; ++i) {
                        if (channel + i % 2 >= left) operands[i / 4][i % 4] = 0;
                    }
                }
                store_decoded(decoded.data() + (2 * tile + chunk) * kDecodedChunkBytes, channel, operands);
            });
        }
        arrive_as_warp(decoded.landed(), packed.empty());
        packed.advance();
        decoded.advance();
    }
}

template <class Arch>
MOEBLAS_DEVICE void dequantize_all(const TransposedParams& params, const TileScheduler& scheduler, Storage& shared) {
    Ring<Arch, kPacked> packed(params, shared);
    Ring<Arch, kDecoded> decoded(params, shared);
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const int n_tiles = min(item.n_tiles, ceil_div(params.gemm.size_n, kStageK) - item.first_n_tile);
        with_layout(params.gemm.layout, [&](auto layout) {
            dequantize<Arch>(layout, params, item.first_n_tile, n_tiles, packed, decoded);
        });
    }
}

template <class Arch>
MOEBLAS_DEVICE void multiply_all(const TransposedParams& params, const TileScheduler& scheduler, Storage& shared,
                                 int warp) {
    const GemmParams& gemm = params.gemm;
    Ring<Arch, kTokens> tokens(params, shared);
    Ring<Arch, kDecoded> decoded(params, shared);
    for (int round = 0; round < scheduler.rounds(); ++round) {
        const auto chunk_of = [&](const WorkTile& item, int tile) { return 2 * (item.first_n_tile + tile) + warp / 4; };
        int rows[Arch::kNTiles];  // 0 for a chunk that is not there
        {
            const WorkTile item = scheduler.item(round);
#pragma unroll
            for (int tile = 0; tile < Arch::kNTiles; ++tile) {
                const bool exists = tile < item.n_tiles && chunk_of(item, tile) * kChunkK < gemm.size_n;
                rows[tile] = uniform(exists ? item.tile.m : 0);
            }
        }
        float sums[Arch::kNTiles][Arch::kBlockM / 2] = {};
#pragma unroll 1
        for (int step = count_steps(params); step > 0; --step, tokens.advance(), decoded.advance()) {
            decoded.wait_full();
            Arch::multiply(sums, decoded.data() + warp / 4 * kDecodedChunkBytes, tokens.data(), rows);
            arrive_as_warp(decoded.empty(), tokens.empty());
        }
        float gain;
        with_layout(gemm.layout, [&]<Layout L>(LayoutTag<L>) {
            constexpr float kGain = sum_gain(L), kExtremeGain = sum_gain(L, true);
            gain = can_be_extreme(L) && gemm.extreme ? kExtremeGain : kGain;
        });
        // Worked out again, since the sums leave no registers to keep it in.
        const WorkTile item = scheduler.item(uniform(round));
#pragma unroll
        for (int tile = 0; tile < Arch::kNTiles; ++tile) {
            if (rows[tile] == 0) break;
            Epilogue(gemm, item.tile, scheduler.positions(), chunk_of(item, tile), warp % 4, gain).store(sums[tile]);
        }
    }
}

template <class Arch>
__global__ __launch_bounds__(kTransposedThreads, 1) void gemm(const __grid_constant__ TransposedParams params) {
    __shared__ Storage shared;
    constexpr int kWeightThreads = 2 * Arch::kNTiles * Arch::kThreadsPerStrip;
    if (threadIdx.x < kTransposedMaxSlots) {
        const auto init = [&](Contents of, int fills, int empties) {
            barrier_init(shared_address(&shared.barriers[of][threadIdx.x].full), fills);
            barrier_init(shared_address(&shared.barriers[of][threadIdx.x].empty), empties);
        };
        init(kTokens, kTokenThreads, 8);
        init(kPacked, kWeightThreads, 4);
        init(kDecoded, 32, 8);
        barrier_init(shared_address(&shared.barriers[kDecoded][threadIdx.x].landed), 4);
        fence_async_proxy();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    __syncthreads();
    const auto& no_few = *reinterpret_cast<const FewList*>(stage_memory);  // the work is dense or listed
    const TileScheduler scheduler(params.gemm.work, no_few, params.gemm.schedule);
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        Arch::become_copier();
        if (warp >= 2) {
            gather_tokens<Arch>(params, scheduler, shared);
        } else if (warp == 1) {
            publish<Arch>(params, scheduler, shared);
        } else {
            copy_weights<Arch>(params, scheduler, shared);
        }
        wait_for_copies();
    } else if (warp < 8) {
        Arch::become_dequantizer();
        dequantize_all<Arch>(params, scheduler, shared);
    } else {
        Arch::become_multiplier();
        multiply_all<Arch>(params, scheduler, shared, warp - 8);
    }
}

template <class Arch>
TransposedKernel kernel() {
    return {{gemm<Arch>}, Arch::kBlockM, Arch::kNTiles};
}

}  // namespace moeblas::impl::cuda::transposed
