// The micro-kernel for a matrix unit such as AMX, in bf16. Its tile is 32 tokens by a panel, in eight tile registers:
//
//                                weights: a cell for each two columns of a step
//                                | rows 0 .. 15 | rows 16 .. 31 |
//     tokens 0 .. 15  | step |   |    sums      |     sums      |
//     tokens 16 .. 31 | step |   |    sums      |     sums      |
//
// With int8, each group's sums would have to leave the unit for their scales, and that takes as long as VNNI's whole
// product. So the scales go into the weights, and the sums stay in the unit for a chunk. While it multiplies a step,
// the vector units decode a later one into a stage. The two overlap only if their instructions alternate closely.
// Further tokens find the stage filled. Bound by memory and by the decoding, which takes as long as the products of 50
// tokens.
//
// A `Unit` has the instructions, with the registers' numbers as template arguments:
//
//     load_config, store_config, load, stream (a load that does not stay in level 1), store, add_products
#pragma once

#include <utility>

#include "cpu/simd/bf16_stage.hpp"

namespace moeblas::impl::cpu {

template <class Isa, class Unit>
class MatrixKernel {
public:
    // Another library on this thread may count on the shapes that it has set, as ggml does. So they are put back.
    static void enter(int tokens, TileConfig& saved) {
        TileConfig config{.palette = 1};
        for (int tile = 0; tile < kRegisters; ++tile) {
            config.rows[tile] = static_cast<uint8_t>(tile < kWeights ? tile_tokens(tokens) : kStep / 2);
            config.row_bytes[tile] = kRowBytes;
        }
        Unit::store_config(saved);
        Unit::load_config(config);
    }

    // For packed bf16, which is a stage already.
    static void multiply(MatrixTile& tile) { multiply_staged(tile, 0, tile.weights.data); }

    template <class Stage>
    static void decode_and_multiply(MatrixTile& tile) {
        alignas(kCacheLine) std::byte stage[kQuantizedChunkSteps * kStepBytes];
        const Stage source(tile.weights);
        const int steps = tile.weights.steps;
        // Where no tokens follow, a ring of steps is enough, and leaves level 1 to others.
        const int ring = tile.tokens <= 2 * kUnitTokens ? 2 * kLeadSteps - 1 : kQuantizedChunkSteps - 1;
        const auto cells = [&](int step) { return stage + (step & ring) * kStepBytes; };
        const Products products(tile, 0);
        Prefetch prefetch = tile.prefetch;
        products.load_sums();
        for (int step = 0; step < steps; ++step) {
            prefetch_step<Isa, kStreams>(prefetch);
            prefetch_outputs(tile.outputs);
            const int ready = step - kLeadSteps;
            source.write(step, cells(step), [&](int part) MOEBLAS_INLINE_LAMBDA {
                if (ready >= 0) products.issue(part, ready, cells(ready));
            });
        }
        for (int step = steps > kLeadSteps ? steps - kLeadSteps : 0; step < steps; ++step)
            products.add(step, cells(step));
        products.store_sums();
        tile.prefetch.next = prefetch.next;
        multiply_staged(tile, products.tokens(), stage);
    }

    static constexpr int kRoundProducts = 16;
    static constexpr int kRoundOperations = 2 * kRoundProducts * kUnitTokens * kPanelRows / 2 * kStep;

    // For the ceiling: the products alone, with no loads.
    static uint32_t repeat_dot(int64_t rounds) {
        uint32_t words[kUnitTokens][kRowBytes / 4];
        std::memset(words, 0x3c, sizeof(words));
        TileConfig saved;
        enter(kUnitTokens, saved);
        Unit::template load<kTokens>(words, kRowBytes);
        Unit::template load<kWeights>(words, kRowBytes);
        for (int64_t round = 0; round < rounds * kRoundProducts / 4; ++round) {
            Unit::template add_products<0, kTokens, kWeights>();
            Unit::template add_products<1, kTokens, kWeights>();
            Unit::template add_products<2, kTokens, kWeights>();
            Unit::template add_products<3, kTokens, kWeights>();
        }
        Unit::template store<0>(words, kRowBytes);
        Unit::load_config(saved);
        return words[0][0];
    }

private:
    // Registers 0 to 3 have the sums.
    static constexpr int kTokens = 4, kWeights = 6, kRegisters = 8;
    static constexpr int kRowBytes = 64, kStepBytes = kStep / 2 * kWordCell;
    static constexpr int kLeadSteps = 2;  // a register's load would wait for stores that are still under way
    static constexpr int64_t kSumsBytes = kUnitSumsStride * sizeof(float);

    // All at once, they would stall the core for longer than the unit has work.
    MOEBLAS_INLINE static void prefetch_outputs(OutputPrefetch& outputs) {
        for (int row = 0; outputs.next != outputs.end && row < outputs.rows_per_step; ++row, ++outputs.next) {
            prefetch_line(*outputs.next + outputs.offset);
            prefetch_line(*outputs.next + outputs.offset + outputs.bytes - 1);
        }
    }

    // A product's time grows with a register's rows, so the tokens are shared out evenly.
    static int tile_tokens(int tokens) { return ceil_div(tokens, ceil_div(tokens, kUnitTokens)); }

    // Of one or two registers of tokens, from `first` on.
    class Products {
    public:
        MOEBLAS_INLINE Products(const MatrixTile& tile, int first)
            : each_(tile_tokens(tile.tokens)),
              has_two_(first + each_ < tile.tokens),
              stride_(tile.input_stride),
              inputs_(tile.inputs + first * stride_),
              sums_(tile.sums + first * kUnitSumsStride) {}

        int tokens() const { return 2 * each_; }

        MOEBLAS_INLINE void load_sums() const {
            for_each_register([]<int kTile>(const float* sums) { Unit::template load<kTile>(sums, kSumsBytes); });
        }
        MOEBLAS_INLINE void store_sums() const {
            for_each_register([]<int kTile>(float* sums) { Unit::template store<kTile>(sums, kSumsBytes); });
        }

        // One of a step's kStageParts instructions.
        MOEBLAS_INLINE void issue(int part, int step, const std::byte* cells) const {
            const std::byte* const inputs = inputs_ + step * kRowBytes;
            if (part == 0) Unit::template stream<kTokens>(inputs, stride_);
            if (part == 1) Unit::template load<kWeights>(cells, kWordCell);
            if (part == 2) Unit::template add_products<0, kTokens, kWeights>();
            if (part == 2) Unit::template load<kWeights + 1>(cells + kRowBytes, kWordCell);
            if (part == 4) Unit::template add_products<1, kTokens, kWeights + 1>();
            if (part == 4 && has_two_) Unit::template stream<kTokens + 1>(inputs + each_ * stride_, stride_);
            if (part == 6 && has_two_) Unit::template add_products<2, kTokens + 1, kWeights>();
            if (part == 7 && has_two_) Unit::template add_products<3, kTokens + 1, kWeights + 1>();
        }
        MOEBLAS_INLINE void add(int step, const std::byte* cells) const {
            MOEBLAS_UNROLL for (int part = 0; part < kStageParts; ++part) issue(part, step, cells);
        }

    private:
        template <class Use>
        MOEBLAS_INLINE void for_each_register(Use use) const {
            use.template operator()<0>(sums_);
            use.template operator()<1>(sums_ + kPanelRows / 2);
            if (!has_two_) return;
            use.template operator()<2>(sums_ + each_ * kUnitSumsStride);
            use.template operator()<3>(sums_ + each_ * kUnitSumsStride + kPanelRows / 2);
        }

        int each_;
        bool has_two_;
        int64_t stride_;
        const std::byte* inputs_;
        float* sums_;
    };

    // The tokens from `first` on.
    [[gnu::noinline]] static void multiply_staged(MatrixTile& tile, int first, const std::byte* stage) {
        Prefetch prefetch = tile.prefetch;
        while (first < tile.tokens) {
            const Products products(tile, first);
            products.load_sums();
            for (int step = 0, steps = tile.weights.steps; step < steps; ++step) {
                prefetch_step<Isa, kStreams>(prefetch);
                prefetch_outputs(tile.outputs);
                products.add(step, stage + step * kStepBytes);
            }
            products.store_sums();
            first += products.tokens();
        }
    }
};

// Gives a set's table a matrix unit. `GridIsa` decodes the grids whose codes have up to kMostGridBits bits.
template <class Isa, class Unit, class GridIsa = Isa, int kMostGridBits = 0>
class MatrixKernelTable {
public:
    static constexpr Kernels add_to(Kernels kernels) {
        kernels.bf16_pipelines = kPipelines.data();
        kernels.repeat_dot = Kernel::repeat_dot;
        kernels.dot_operations = Kernel::kRoundOperations;
        return kernels;
    }

private:
    using Kernel = MatrixKernel<Isa, Unit>;

    template <Layout kLayout>
    static constexpr Pipeline pipeline() {
        MatrixUnit unit{Kernel::enter, Kernel::multiply, Unit::load_config};
        if constexpr (kLayout.codes != Codes::kBf16) {
            constexpr bool kByGridIsa = kLayout.codes == Codes::kGrid && kLayout.bits <= kMostGridBits;
            unit.multiply = Kernel::template decode_and_multiply<
                Bf16Stage<std::conditional_t<kByGridIsa, GridIsa, Isa>, Unit, kLayout>>;
        }
        return {.input = {.element = Element::kBf16}, .unit = unit};
    }

    static constexpr auto kPipelines = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
        return std::array{pipeline<kLayouts[kIndex]>()...};
    }
    (std::make_index_sequence<kLayouts.size()>());
};

}  // namespace moeblas::impl::cpu
