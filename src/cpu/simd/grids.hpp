// The decoder of grids. It looks up a word of digits for each row, sets a flag above each digit, and turns the two into
// a code. Bound by the look-ups, which take their indices from memory: from the chunk if they are bytes.
#pragma once

#include "cpu/simd/cells.hpp"

namespace moeblas::impl::cpu {

// For kVectors vectors of rows.
template <class Isa, Layout kLayout, int kVectors = kPanelRows / Isa::kLanes>
class PackedGrid {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr CodeForm kForm = code_form<Isa>(kLayout);
    static constexpr bool kStaged = false;

    MOEBLAS_INLINE PackedGrid(const Chunk& chunk, int row)
        : codes_(chunk, row), scales_(chunk, row), tops_(chunk, row), super_scales_(chunk, row) {
        const GridTables& tables = grid_tables(kGrid.book);
        digits_ = tables.digits.data();
        folded_ = &tables.folded;
        code_table_ = &tables.codes;
        for (int step = chunk.begin; kOrder.top_bits > 0 && step < chunk.end; ++step) {
            MOEBLAS_UNROLL for (int vector = 0; vector < kVectors; ++vector) join_indices(step, vector);
        }
    }

    MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const {
        constexpr int kFlagBit = grid_flag_bit(kGrid.width);
        const int eight = quad / 2;
        const int half = 4 * (quad % 2);
        if constexpr (kGrid.width == 4) {
            const U flags = shift_right(signs(step, vector), eight + half - kFlagBit) & 0x01010101U << kFlagBit;
            return Isa::look_up(code_table_, digits(step, quad, vector) | flags);
        } else {
            const int shift_bit = kGrid.signs == Grid::kShiftByGroup ? 15 : 4 * eight + 3;
            const U flags = kGrid.has_signs() ? shift_right(signs(step, vector), eight - kFlagBit)
                                              : as<U>(as<I>(tops(step, vector) << (31 - shift_bit)) >> 31);
            const U nibbles = (digits(step, eight, vector) | (flags & 0x11111111U << kFlagBit)) >> half;
            return Isa::look_up(code_table_, Isa::kLookUpSkipsBits ? nibbles : nibbles & 0x0f0f0f0fU);
        }
    }

    MOEBLAS_INLINE F scale(size_t step, int group, int vector) const {
        constexpr float kUnit = float{grid_divisor(kGrid.book)} / (1 << kGrid.fraction_bits);
        const F odd = Isa::fma(to_float<Isa>(small_scale(step, group, vector)), splat<F>(2 * kUnit), splat<F>(kUnit));
        return odd * super_scales_.floats(step / kSuperblockSteps, vector);
    }

private:
    using I = typename Isa::I;
    static constexpr Grid kGrid = kLayout.grid;
    static constexpr GridOrder kOrder{kLayout};

    MOEBLAS_INLINE U last_cell(size_t step, int vector) const {
        return codes_.integers((step + 1) * kOrder.cells - 1, vector);
    }

    MOEBLAS_INLINE U tops(size_t step, int vector) const {
        if constexpr (kOrder.top_bytes > 0) return tops_.integers(step, vector);
        return last_cell(step, vector) >> 28;
    }

    MOEBLAS_INLINE U signs(size_t step, int vector) const {
        if constexpr (kGrid.signs != Grid::kSeven) return last_cell(step, vector);
        const U seven = last_cell(step, vector) & 0x0fffffffU;
        U parity = seven ^ seven << 16;
        parity ^= parity << 8;
        return seven | ((parity ^ parity << 4) & 0xf0000000U);
    }

    // A cell of four low bytes becomes two of 16-bit indices: the even ones, and the odd.
    MOEBLAS_INLINE void join_indices(size_t step, int vector) {
        constexpr int kBits = kOrder.top_bits;
        constexpr uint32_t kMask = ((1U << (kGrid.signs == Grid::kShiftByCode ? kBits - 1 : kBits)) - 1) * 0x01000100U;
        const U tops = this->tops(step, vector) & (kOrder.top_bytes == 1 ? 0xff : ~0U);
        const U pairs = tops | tops << (16 - 2 * kBits);
        MOEBLAS_UNROLL for (int pair = 0; pair < kOrder.indices / 2; ++pair) {
            const U low = codes_.integers(step * kOrder.cells + pair / 2, vector) >> pair % 2 * 8 & 0x00ff00ffU;
            indices_[step][vector][pair] = low | (shift_right(pairs, (pair / 2 * 4 + pair % 2) * kBits - 8) & kMask);
        }
    }

    MOEBLAS_INLINE U digits(size_t step, int index, int vector) const {
        if constexpr (kOrder.top_bits == 0 && requires { Isa::look_up_halves(nullptr, U{}); }) {
            // Indices 0 and 2 of a cell share a look-up, and so do 1 and 3.
            const U both =
                Isa::look_up_halves(folded_, codes_.integers(step * kOrder.cells + index / 4, vector) >> index % 2 * 8);
            const U entry = index % 4 < 2 ? both & 0xffffU : both >> 16;
            return (entry | entry << grid_fold(kGrid.width)) & (kGrid.width == 8 ? 0x33333333U : 0x07070707U);
        } else if constexpr (kOrder.top_bits == 0) {
            using Index = std::conditional_t<kVectors == 1, PairedByte, uint8_t>;
            return Isa::template gather<Index>(digits_, codes_.at(step * kOrder.cells + index / 4, vector), index % 4);
        } else {
            return Isa::template gather<uint16_t>(digits_, &indices_[step][vector][index / 4 * 2 + index % 2],
                                                  index / 2 % 2);
        }
    }

    MOEBLAS_INLINE U small_scale(size_t step, int group, int vector) const {
        if constexpr (kOrder.scale_with_signs) return last_cell(step, vector) >> 28;
        if constexpr (kOrder.scale_with_tops) return tops(step, vector) >> 12 & 7;
        constexpr size_t kGroups = kSuperblock / kLayout.group;
        const size_t index = step * kForm.groups() + group;
        const auto bits_from = [&](size_t bit) {
            return scales_.integers(bit / 16, vector) >> static_cast<uint32_t>(bit % 16);
        };
        if constexpr (kOrder.scale_bits == 4) return bits_from(4 * index) & 15;
        const size_t first = index / kGroups * kGroups * 3;
        return (bits_from(first + index % kGroups * 2) & 3) | (bits_from(first + 2 * kGroups + index % kGroups) & 1)
                                                                  << 2;
    }

    Cells<Isa, kLayout, kCodes> codes_;
    Cells<Isa, kLayout, kScales> scales_;
    Cells<Isa, kLayout, kTops> tops_;
    Cells<Isa, kLayout, kSuperScales> super_scales_;
    const uint32_t* digits_;
    const void *folded_, *code_table_;
    U indices_[kOrder.top_bits > 0 ? kQuantizedChunkSteps : 1][kVectors][kOrder.indices / 2];
};

}  // namespace moeblas::impl::cpu
