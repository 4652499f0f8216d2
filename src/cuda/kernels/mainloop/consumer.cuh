// The pipelined GEMM's other warpgroups: each dequantizes one N tile, multiplies it by the tile, and stores the result.
#pragma once

#include <optional>

#include "cuda/kernels/dequant/grids.cuh"
#include "cuda/kernels/mainloop/epilogue.cuh"
#include "cuda/kernels/mainloop/handover.cuh"
#include "cuda/kernels/mainloop/split_k.cuh"

namespace moeblas::impl::cuda {

// To shared memory, by the block's threads from `first_thread` on.
template <Layout L, bool Wide>
MOEBLAS_DEVICE void copy_codebook(const uint8_t* codebook, uint32_t to, int first_thread) {
    constexpr int kBytes = shared_codebook_bytes(L, Wide), kCopies = Wide ? WideCodebook(L).copies : 1;
    const auto* from = reinterpret_cast<const uint4*>(codebook + (Wide ? codebook_bytes(L) : 0));
#pragma unroll 4
    for (int at = threadIdx.x - first_thread; at < kBytes / kCopies / 16; at += blockDim.x - first_thread) {
        const uint4 entry = __ldg(from + at);  // once, since all SMs ask L2 for the same few lines
        unroll<kCopies>([&](int copy) { store_shared(to + 16 * (at * kCopies + (at + copy) % kCopies), entry); });
    }
}

// Puts a grid's codebook behind the stages, while the first weights are on their way.
template <Layout L, bool Wide>
MOEBLAS_DEVICE const uint8_t* fetch_codebook(const GemmParams& params) {
    if constexpr (L.codes != Codes::kGrid) return nullptr;
    const uint32_t to = uniform(shared_address(stage_memory) + params.stages * params.stage_bytes);
    copy_codebook<L, Wide>(params.codebook, to, 128);
    asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - 128) : "memory");
    return shared_pointer(to);
}

// Whether there are registers for the next chunk's units while one is multiplied.
constexpr bool has_small_units(const Layout& layout) {
    return Geometry(layout).unit_bytes <= 16 || (has_wide_codebook(layout) && layout.grid.width == 8);
}

// One chunk after the other. A wide tile has registers for no more, and the other warpgroups keep the tensor cores
// busy.
template <class Arch, Layout L, int Count>
MOEBLAS_DEVICE void multiply_in_turn(int size_k, int rows, const ThreadChannels& channels, Pipeline& pipeline,
                                     float (&sums)[Count]) {
#pragma unroll 1
    for (int k = 0; k < size_k; k += kStageK, pipeline.advance()) {
        pipeline.wait_full();
        const Bf16Decoder<L> decoder(shared_pointer(pipeline.strips()), channels, k & kStageK, k + kChunkK < size_k);
        Unit<L> units[2];
        uint32_t operands[4][4];
        decoder.load(0, units);
        decoder.template dequantize<0>(units, operands);
        Arch::multiply(sums, operands, pipeline.tokens(), rows);
        if constexpr (has_small_units(L)) decoder.load(1, units);
        Arch::template drain<0>(sums);
        if constexpr (!has_small_units(L)) decoder.load(1, units);
        decoder.template dequantize<1>(units, operands);
        Arch::multiply(sums, operands, pipeline.tokens() + kSwizzleBytes, rows);
        Arch::template drain<0>(sums);
        pipeline.release();
    }
}

// A warp that has its scheduler to itself, and few rows, is bound by its own latency. So the next stage's loads and
// scales mingle with this one's work.
template <class Arch, Layout L, int Count>
MOEBLAS_DEVICE void multiply_ahead(int size_k, int rows, const ThreadChannels& channels, Pipeline& pipeline,
                                   float (&sums)[Count]) {
    const auto open = [&](const Pipeline& stage, int k, Unit<L>(&first)[2]) {
        const Bf16Decoder<L> decoder(shared_pointer(stage.strips()), channels, k & kStageK, k + kChunkK < size_k);
        decoder.load(0, first);
        return decoder;
    };
    if (size_k == 0) return;
    Unit<L> first[2], second[2];
    pipeline.wait_full();
    Bf16Decoder<L> decoder = open(pipeline, 0, first);
#pragma unroll 1
    for (int k = 0; k < size_k; k += kStageK) {
        const Pipeline current = pipeline;
        pipeline.advance();
        // The last stage opens itself again, which needs no branch.
        const bool is_last = k + kStageK >= size_k;
        const Pipeline next = is_last ? current : pipeline;
        next.wait_full();
        uint32_t operands[4][4];
        decoder.load(1, second);
        decoder.template dequantize<0>(first, operands);
        const Bf16Decoder<L> following = open(next, is_last ? k : k + kStageK, first);
        Arch::multiply(sums, operands, current.tokens(), rows);
        decoder.template dequantize<1>(second, operands);
        Arch::multiply(sums, operands, current.tokens() + kSwizzleBytes, rows);
        current.release();
        decoder = following;
    }
}

// A narrow tile is bound by decoding, so where instructions are asynchronous, a chunk is dequantized while the one
// before is multiplied. Nothing is in flight at the loop's end, or the compiler would serialize every instruction.
template <class Arch, Layout L, int Count>
MOEBLAS_DEVICE void multiply_overlapped(int size_k, int rows, const ThreadChannels& channels, Pipeline& pipeline,
                                        float (&sums)[Count]) {
    const auto open = [&](int k, Unit<L>(&first)[2], Unit<L>(&second)[2]) {
        pipeline.wait_full();
        const Bf16Decoder<L> decoder(shared_pointer(pipeline.strips()), channels, k & kStageK, k + kChunkK < size_k);
        decoder.load(0, first);
        decoder.load(1, second);
        return decoder;
    };
    if (size_k == 0) return;
    Unit<L> units[kStageChunks][2];
    uint32_t operands[kStageChunks][4][4];
    Bf16Decoder<L> decoder = open(0, units[0], units[1]);
    decoder.template dequantize<0>(units[0], operands[0]);
#pragma unroll 1
    for (int k = kStageK;; k += kStageK) {
        const Pipeline current = pipeline;
        pipeline.advance();
        Arch::multiply(sums, operands[0], current.tokens(), rows);
        decoder.template dequantize<1>(units[1], operands[1]);
        Arch::multiply(sums, operands[1], current.tokens() + kSwizzleBytes, rows);
        if (k >= size_k) {
            Arch::template drain<0>(sums);
            return current.release();
        }
        decoder = open(k, units[0], units[1]);
        Arch::template drain<1>(sums);
        decoder.template dequantize<0>(units[0], operands[0]);
        pipeline.wait_full();  // over at once; its branch keeps the compiler from draining ahead of the dequantization
        Arch::template drain<0>(sums);
        current.release();
    }
}

// A warpgroup with no N tile in an item still counts in the pipeline's barriers.
MOEBLAS_DEVICE void stand_by(int size_k, Pipeline& pipeline) {
#pragma unroll 1
    for (int k = 0; k < size_k; k += kStageK, pipeline.advance()) {
        pipeline.wait_full();
        pipeline.release();
    }
}

template <class Arch, Layout L>
MOEBLAS_DEVICE void consume(const GemmParams& params, const TileScheduler& scheduler, Pipeline pipeline,
                            const uint8_t* codebook, int warp) {
    // A warp with two fragments does the work of two of a warpgroup's four, whose channels are 16 apart.
    constexpr int kFragments = Arch::kFragments, kWarps = 4 / kFragments;
    static_assert(kFragments <= 2);
    const bool gated = params.gate != nullptr;
    const int group = warp / kWarps;
    const auto quarter = [&](int fragment) {
        return gated ? warp % kWarps + 2 * fragment : warp % kWarps * kFragments + fragment;
    };
    ThreadChannels channels{.extreme = can_be_extreme(L) && params.extreme, .codebook = codebook};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const OperandChannel place = operand_channel(gated, quarter(0), row);
        channels.strip_offset[row] = (group * 2 + place.strip) * Geometry(L).stage_bytes();
        channels.slot[row] = channel_slot(place.channel);
    }
    if constexpr (has_wide_codebook(L) && Arch::kTokenBytes == 2) find_lookups(channels);
    for (int round = 0; round < scheduler.rounds(); ++round) {
        WorkTile item = scheduler.item(round);
        const int rows = item.tile.m = uniform(item.tile.m);
        const int n_tile = item.first_n_tile + group;
        const auto run = [&](auto block_m) {
            float sums[kFragments][block_m / 2] = {};
            constexpr float kGain = sum_gain(L), kExtremeGain = sum_gain(L, true);
            float gain = channels.extreme ? kExtremeGain : kGain;
            const auto epilogue = [&](int fragment) {
                return Epilogue(params, item.tile, scheduler.positions(), n_tile, quarter(fragment), gain);
            };
            // With few tokens there are registers to spare, and nothing else hides its loads.
            std::optional<Epilogue> early;
            if constexpr (kServesFewTokens<Arch>) early.emplace(epilogue(0)).pin();
            if constexpr (Arch::kTokenBytes == 1) {
                gain = Arch::template multiply_item<L>(params, scheduler, item.tile, channels, pipeline, sums);
            } else if constexpr (block_m < Arch::kBlockM && has_small_units(L) && Arch::kAsynchronous) {
                multiply_overlapped<Arch, L>(depth(params), rows, channels, pipeline, sums[0]);
            } else if (kServesFewTokens<Arch> && block_m == 8 && has_small_units(L) && params.schedule.n_tiles == 1) {
                multiply_ahead<Arch, L>(depth(params), rows, channels, pipeline, sums[0]);
            } else {
                multiply_in_turn<Arch, L>(depth(params), rows, channels, pipeline, sums[0]);
            }
            if (hands_over<Arch>(params) && round == 0) wait_for_marks();
            if (Arch::kTokenBytes == 2 && !add_parts(rows, sums[0])) return;
#pragma unroll 1
            for (int fragment = 0; fragment < kFragments; ++fragment) {
                (early ? *early : epilogue(fragment)).store(sums[0]);
#pragma unroll
                for (int i = 0; i < block_m / 2; ++i) sums[0][i] = sums[kFragments - 1][i];
            }
        };
        if (group >= item.n_tiles) {
            stand_by(params.size_k, pipeline);
            if (hands_over<Arch>(params) && round == 0) wait_for_marks();
        } else if (Arch::kNarrowM < Arch::kBlockM && rows > Arch::kNarrowM) {
            run(std::integral_constant<int, Arch::kBlockM>{});
        } else {
            run(std::integral_constant<int, Arch::kNarrowM>{});
        }
    }
}

}  // namespace moeblas::impl::cuda
