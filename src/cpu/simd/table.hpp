// Fills an instruction set's table, at compile time. A layout costs its direct kernels and two decoding loops;
// the staged kernels are shared by every layout of a form.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/simd/decoders.hpp"
#include "cpu/simd/file_blocks.hpp"
#include "cpu/simd/grids.hpp"
#include "cpu/simd/micro_kernels.hpp"
#include "cpu/simd/rows.hpp"
#include "cpu/simd/transposer.hpp"
#include "cpu/simd/widener.hpp"

namespace moeblas::impl::cpu {

// Apart from the table, so that a set can have a second one that differs only in its look-ups.
template <class Isa>
struct GridReaders {
    template <Layout kLayout, SignOrder kSigns = SignOrder::kPacked>
    static constexpr ChunkReader reader() {
        constexpr int kVectors = 2;  // more would not fit the registers
        constexpr int kAll = kPanelRows / Isa::kLanes;
        return {1,
                {1, {integer_tile<Isa, PackedGrid<Isa, kLayout, kVectors, kSigns>, 1, kVectors>}, {kAll / kVectors}},
                StagedCodes<Isa, code_form<Isa>(kLayout)>::template fill<PackedGrid<Isa, kLayout, kAll, kSigns>>};
    }

    // With byte permutes, for the books whose codes have up to kMostBits bits.
    template <int kMostBits>
    static consteval Kernels replace_in(Kernels kernels) {
        auto* blocks = kernels.blocks.data();
        std::apply([&]<class... Order>(Order...) { (replace<Order, kMostBits>(kernels, *blocks++), ...); },
                   block_orders::All());
        return kernels;
    }

private:
    template <class Order, int kMostBits>
    static constexpr void replace(Kernels& kernels, BlockKernels& blocks) {
        constexpr Layout kLayout = Order::kLayout;
        if constexpr (kLayout.codes == Codes::kGrid && kLayout.bits <= kMostBits) {
            kernels.pipelines[layout_index(kLayout)][static_cast<size_t>(Precision::kAuto)].packed = reader<kLayout>();
            constexpr SignOrder kSigns = has_signs(kLayout) ? SignOrder::kFile : SignOrder::kPacked;
            blocks.reader = reader<kLayout, kSigns>();
            blocks.reader.pack = FileBlocks<Isa, Order>::template pack<kSigns>;
        }
    }
};

template <class Isa>
class KernelTable {
public:
    static consteval Kernels make() {
        return {.pipelines = pipelines(std::make_index_sequence<kLayouts.size()>()),
                .blocks = kBlocks,
                .transpose = Transposer<Isa>::run,
                .unstage = unstage<Isa>,
                .widen = Widener<Isa>::widen,
                .stage_rows = Widener<Isa>::stage_rows,
                .scale_cells = Widener<Isa>::scale_cells,
                .load = Rows<Isa>::load_row,
                .store = Rows<Isa>::store_row,
                .scale = Rows<Isa>::scale,
                .add = Rows<Isa>::add,
                .activate = Rows<Isa>::activate,
                .quantize = Rows<Isa>::quantize,
                .read_memory = read_memory,
                .repeat_dot = repeat_dot,
                .dot_operations = 2 * kPeakSteps * kStep * kPeakTokens * kPeakVectors * Isa::kLanes};
    }

private:
    using U = typename Isa::U;
    using StagedFloats = PackedFloats<Isa, Codes::kF32>;
    template <int kCount>
    using Count = std::make_integer_sequence<int, kCount>;

    // Direct kernels are most of the time to compile, so only the types that most files are made of get them all.
    static constexpr int direct_tokens(const Layout& layout) {
        constexpr std::array kCommon = {kUint4Direct,   kUint5Direct,   kUint8Direct, kUint4TwoLevel,
                                        kUint5TwoLevel, kUint6TwoLevel, kE2m1Direct,  kUint8ZeroPoint32};
        if (std::find(kCommon.begin(), kCommon.end(), layout) != kCommon.end()) return Isa::direct_tokens(layout);
        return layout.codes == Codes::kGrid ? 0 : std::min(Isa::direct_tokens(layout), 2);
    }

    template <class Source, int... kIndex>
    static constexpr TileKernels integer_tiles(std::integer_sequence<int, kIndex...> /*tokens less one*/) {
        return {sizeof...(kIndex),
                {integer_tile<Isa, Source, kIndex + 1, Isa::tile_vectors(Source::kForm, kIndex + 1)>...},
                {kPanelRows / Isa::kLanes / Isa::tile_vectors(Source::kForm, kIndex + 1)...},
                streams_of<Source>()};
    }

    template <class Source, int... kIndex>
    static constexpr TileKernels float_tiles(std::integer_sequence<int, kIndex...> /*tokens less one*/) {
        return {sizeof...(kIndex),
                {float_tile<Isa, Source, kIndex + 1, Isa::float_vectors(kIndex + 1)>...},
                {kPanelRows / Isa::kLanes / Isa::float_vectors(kIndex + 1)...},
                streams_of<Source>()};
    }

    template <Layout kLayout>
    static constexpr std::array<Pipeline, 2> pipelines_for() {
        constexpr TileKernels kFloatTiles = float_tiles<StagedFloats>(Count<Isa::kFloatTokens>());
        if constexpr (kLayout.codes == Codes::kF32) {
            constexpr Pipeline kUnstaged{.packed = {INT_MAX, kFloatTiles}, .stage_steps = kFloatChunkSteps};
            return {kUnstaged, kUnstaged};
        } else if constexpr (!has_integer_codes(kLayout)) {
            using Source = Decoder<Isa, kLayout>;
            constexpr TileKernels kDirect = float_tiles<Source>(Count<2>());
            constexpr Pipeline kWidened{.packed = {kDirect.tokens, kDirect, stage_floats<Isa, Source>},
                                        .stage_steps = kFloatChunkSteps,
                                        .staged = kFloatTiles};
            return {kWidened, kWidened};
        } else {
            constexpr Pipeline kDequantized{.packed = {.stage = stage_dequantized<Isa, kLayout, Decoder<Isa, kLayout>>},
                                            .stage_steps = kFloatChunkSteps,
                                            .staged = kFloatTiles};
            return {integer_pipeline<kLayout>(), kDequantized};
        }
    }

    template <class Source, int kDirectTokens>
    static constexpr ChunkReader integer_reader() {
        constexpr int kTileTokens = std::min({kDirectTokens, Isa::kDirectTileTokens, Isa::tile_tokens(Source::kForm)});
        return {kDirectTokens, integer_tiles<Source>(Count<kTileTokens>()),
                StagedCodes<Isa, Source::kForm>::template fill<Source>};
    }

    template <Layout kLayout>
    static constexpr Pipeline integer_pipeline() {
        constexpr CodeForm kForm = code_form<Isa>(kLayout);
        constexpr int kDirectTokens = direct_tokens(kLayout);
        Pipeline pipeline{
            .input = {kForm.group, code_bias<Isa>(kLayout), kForm.has_minimum, dot_origin<Isa>(kForm), kForm.masked},
            .packed = integer_reader<Decoder<Isa, kLayout>, kDirectTokens>(),
            .stage_steps = kQuantizedChunkSteps,
            .staged = integer_tiles<StagedCodes<Isa, kForm>>(Count<Isa::tile_tokens(kForm)>())};
        if constexpr (kLayout.codes == Codes::kGrid && Isa::kDirectTileTokens > 0)
            pipeline.packed = GridReaders<Isa>::template reader<kLayout>();
        return pipeline;
    }

    template <size_t... kIndex>
    static constexpr auto pipelines(std::index_sequence<kIndex...> /*layouts*/) {
        return std::array{pipelines_for<kLayouts[kIndex]>()...};
    }

    template <class Order>
    static constexpr BlockKernels block_kernels() {
        using Blocks = FileBlocks<Isa, Order>;
        constexpr int kPasses = kPanelRows / Isa::kLanes;
        BlockKernels blocks{Order::kLayout, kQuantizedChunkSteps / Order::kSteps * Order::kBytes};
        if constexpr (Order::kLayout.codes != Codes::kGrid && Isa::kDirectTileTokens > 0) {
            blocks.reader = {1, {1, {Blocks::multiply}, {kPasses}, streams_of<Blocks>()}, Blocks::stage, kPasses};
        }
        blocks.pack = Blocks::template pack<>;
        return blocks;
    }

    static constexpr auto kBlocks =
        std::apply([]<class... Order>(Order...) { return std::array{block_kernels<Order>()...}; }, block_orders::All());

    // Prefetches as far ahead as the products do, but not into memory that is not counted.
    static uint32_t read_memory(const std::byte* from, int64_t bytes, int streams) {
        const int64_t length = bytes / streams;
        const int64_t ahead = (16 << 10) / streams;
        U sum{};
        for (int64_t at = -ahead; at < length; at += kCacheLine) {
            for (const std::byte* stream = from; stream != from + bytes; stream += length) {
                if (at + ahead < length) prefetch_line(stream + at + ahead);
                if (at >= 0) sum ^= load<U>(stream + at);
            }
        }
        return sum[0];
    }

    using PeakSource = StagedCodes<Isa, code_form<Isa>(kUint4Direct)>;
    static constexpr int kPeakSteps = 8;
    static constexpr int kPeakTokens = Isa::tile_tokens(PeakSource::kForm);
    static constexpr int kPeakVectors = Isa::tile_vectors(PeakSource::kForm, kPeakTokens);

    // The dot products of the largest 4-bit tile, from level 1 and without scales.
    static uint32_t repeat_dot(int64_t rounds) {
        alignas(kCacheLine) std::byte stage[kStageBytes];
        TokenStep steps[kPeakTokens][kPeakSteps];
        std::memset(stage, 5, sizeof(stage));
        std::memset(steps, 77, sizeof(steps));
        const TokenStep* tokens[kPeakTokens];
        for (int t = 0; t < kPeakTokens; ++t) tokens[t] = steps[t];
        const PeakSource source({stage, kPeakSteps}, 0);
        U dots[kPeakTokens][kPeakVectors] = {};
        for (int64_t round = 0; round < rounds * kPeakSteps; ++round) {
            U fresh[kPeakTokens][kPeakVectors];
            Isa::dot(DotOperands<PeakSource, 0>{source, tokens, static_cast<size_t>(round) % kPeakSteps, 0}, fresh);
            MOEBLAS_UNROLL for (int t = 0; t < kPeakTokens; ++t) {
                MOEBLAS_UNROLL for (int v = 0; v < kPeakVectors; ++v) dots[t][v] = fresh[t][v];
            }
            asm volatile("" : : "r"(stage), "r"(steps), "r"(dots) : "memory");
        }
        return dots[0][0][0];
    }
};

}  // namespace moeblas::impl::cpu
