// The decoder of grids. It looks up a word of digits for each row, sets a flag above each digit, and turns the two into
// a code. Bound by the look-ups, which take their indices from memory: from the chunk if they are bytes.
//
// A set with wide byte permutes looks up all 64 indices of a vector at once instead, once for each half of an entry:
//
//     a lane of a cell     | index 0 | index 1 | index 2 | index 3 |
//     permuted             | digits  | digits  | digits  | digits  |      of the first halves, and again of the second
//     picked for a quad    | digit   | digit   | digit   | digit   |      each above the flags of several quads
//     permuted again       | code    | code    | code    | code    |      by the table that heeds this quad's flag
#pragma once

#include "cpu/simd/decoders.hpp"

namespace moeblas::impl::cpu {

// For kVectors vectors of rows.
template <class Isa, Layout kLayout, int kVectors = kPanelRows / Isa::kLanes, SignOrder kSigns = SignOrder::kPacked>
class PackedGrid {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr CodeForm kForm = code_form<Isa>(kLayout);
    static constexpr bool kStaged = false;

    MOEBLAS_INLINE PackedGrid(const Chunk& chunk, int row)
        : codes_(chunk, row),
          scales_(chunk, row),
          tops_(chunk, row),
          super_scales_(chunk, row),
          tables_(grid_tables(kGrid.book)) {
        for (int step = chunk.begin; kPrepares && step < chunk.end; ++step) {
            if constexpr (kPermutes) {
                permute_step(step);
            } else {
                MOEBLAS_UNROLL for (int vector = 0; vector < kVectors; ++vector) join_indices(step, vector);
            }
        }
    }

    MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const {
        constexpr int kFlagBit = grid_flag_bit(kGrid.width);
        const int eight = quad / 2;
        const int half = 4 * (quad % 2);
        if constexpr (kPermutes && !kGrid.has_signs()) {
            // These levels are 8 apart, and a flag takes 2 off, so the bits need no table.
            return (permuted_digits(step, quad, 3, vector) & 0x18181818U) |
                   (~flags(step, eight, 0, vector) & 0x02020202U);
        } else if constexpr (kPermutes) {
            constexpr int kFlags = grid_shared_flags(kGrid.width);
            constexpr uint32_t kFlagMask = ((1U << kFlags) - 1) * 0x01010101U;
            const U shared = flags(step, eight, half + eight / kFlags * kFlags, vector);
            return Isa::look_up_64(tables_.codes_by_flag[eight % kFlags].data(),
                                   (permuted_digits(step, quad, kFlags, vector) & ~kFlagMask) | (shared & kFlagMask));
        } else if constexpr (kGrid.width == 4) {
            const U flag = flags(step, eight, eight + half - kFlagBit, vector) & 0x01010101U << kFlagBit;
            return Isa::look_up(&tables_.codes, digits(step, quad, vector) | flag);
        } else {
            const U flag = flags(step, eight, eight - kFlagBit, vector) & 0x11111111U << kFlagBit;
            const U nibbles = (digits(step, eight, vector) | flag) >> half;
            return Isa::look_up(&tables_.codes, Isa::kLookUpSkipsBits ? nibbles : nibbles & 0x0f0f0f0fU);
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
    static constexpr int kIndexBits = kLayout.bits - (kGrid.signs == Grid::kShiftByCode ? 1 : 0);
    static constexpr bool kPermutes = requires { Isa::pick_bytes(U{}, 0, 0); };
    static constexpr bool kPrepares = kOrder.top_bits > 0;

    MOEBLAS_INLINE U last_cell(size_t step, int vector) const {
        return codes_.integers((step + 1) * kOrder.cells - 1, vector);
    }

    MOEBLAS_INLINE U tops(size_t step, int vector) const {
        if constexpr (kOrder.top_bytes > 0) return tops_.integers(step, vector);
        return last_cell(step, vector) >> 28;
    }

    MOEBLAS_INLINE U signs(size_t step, int vector) const {
        if constexpr (kGrid.signs != Grid::kSeven) return last_cell(step, vector);
        // The eighth signs are the parity of the others. What lies in their nibble enters twice, and so drops out.
        const U cell = last_cell(step, vector);
        U parity = cell ^ cell << 16;
        parity ^= parity << 8;
        return cell ^ ((parity ^ parity << 4) & 0xf0000000U);
    }

    // The signs, `right` bits further down. A book without signs has one flag for a whole eight, which fills the lane.
    MOEBLAS_INLINE U flags(size_t step, int eight, int right, int vector) const {
        if constexpr (kSigns == SignOrder::kFile) {
            return Isa::spread_signs(last_cell(step, vector), kOrder.tops_with_signs ? 1 : 0,
                                     kOrder.scale_with_signs ? 7 : 8, kGrid.signs == Grid::kSeven, right);
        }
        if constexpr (kGrid.has_signs()) return shift_right(signs(step, vector), right);
        const int bit = kGrid.signs == Grid::kShiftByGroup ? 15 : 4 * eight + 3;
        return as<U>(as<I>(tops(step, vector) << (31 - bit)) >> 31);
    }

    // For kCount vectors from `first` on, which share the loads of the table.
    template <int kCount>
    MOEBLAS_INLINE auto permute(const uint8_t* table, size_t step, int cell, int first) const {
        constexpr int kBits = kOrder.top_bits;
        std::array<U, kCount> low, high{};
        MOEBLAS_UNROLL for (int v = 0; v < kCount; ++v) {
            low[v] = codes_.integers(step * kOrder.cells + cell, first + v);
            if (kSigns == SignOrder::kFile && kOrder.tops_with_signs)
                high[v] = last_cell(step, first + v);
            else if (kBits > 0)
                high[v] = Isa::pick_bytes(tops(step, first + v), 4 * cell * kBits, kBits);
        }
        return Isa::template look_up_wide<kIndexBits>(table, low, high);
    }

    MOEBLAS_INLINE void permute_step(size_t step) {
        MOEBLAS_UNROLL for (int part = 0; part < kOrder.indices / 2; ++part) {
            const uint8_t* table = tables_.halves[part % 2].data();
            asm volatile("" : "+r"(table));  // or the compiler would copy the book to the stack before the loop
            const auto halves = permute<kVectors>(table, step, part / 2, 0);
            MOEBLAS_UNROLL for (int vector = 0; vector < kVectors; ++vector) prepared_[step][vector][part] =
                halves[vector];
        }
    }

    MOEBLAS_INLINE U permuted_halves(size_t step, int cell, int half, int vector) const {
        if constexpr (kPrepares) return prepared_[step][vector][2 * cell + half];
        return permute<1>(tables_.halves[half].data(), step, cell, vector)[0];
    }

    // From bit `to` of each byte on. The other bits hold anything.
    MOEBLAS_INLINE U permuted_digits(size_t step, int quad, int to, int vector) const {
        if constexpr (kGrid.width == 8) {
            return Isa::pick_bytes(permuted_halves(step, 0, quad % 2, vector), quad / 2 * 8 - to, 2);
        } else {
            // Whole entries, of the even indices or of the odd.
            const U first = permuted_halves(step, quad / 4, 0, vector) >> quad % 2 * 8;
            const U second = permuted_halves(step, quad / 4, 1, vector) << (1 - quad % 2) * 8;
            return Isa::pick_bytes((first & 0x00ff00ffU) | (second & 0xff00ff00U), quad / 2 % 2 * 16 - to, 4);
        }
    }

    // A cell of four low bytes becomes two of 16-bit indices: the even ones, and the odd.
    MOEBLAS_INLINE void join_indices(size_t step, int vector) {
        constexpr int kBits = kOrder.top_bits;
        constexpr uint32_t kMask = ((1U << (kIndexBits - 8)) - 1) * 0x01000100U;
        const U tops = this->tops(step, vector) & (kOrder.top_bytes == 1 ? 0xff : ~0U);
        const U pairs = tops | tops << (16 - 2 * kBits);
        MOEBLAS_UNROLL for (int pair = 0; pair < kOrder.indices / 2; ++pair) {
            const U low = codes_.integers(step * kOrder.cells + pair / 2, vector) >> pair % 2 * 8 & 0x00ff00ffU;
            prepared_[step][vector][pair] = low | (shift_right(pairs, (pair / 2 * 4 + pair % 2) * kBits - 8) & kMask);
        }
    }

    MOEBLAS_INLINE U digits(size_t step, int index, int vector) const {
        if constexpr (kPrepares) {
            return gather<uint16_t>(&prepared_[step][vector][index / 4 * 2 + index % 2], index / 2 % 2);
        } else {
            return gather<uint8_t>(codes_.at(step * kOrder.cells + index / 4, vector), index % 4);
        }
    }

    template <class Index>
    MOEBLAS_INLINE U gather(const void* words, int part) const {
        // A product with two groups a step has no registers to spare for pairs. A stage has.
        constexpr bool kHasRoom = kForm.groups() == 1 || kVectors * Isa::kLanes == kPanelRows;
        if constexpr (kHasRoom && requires { Isa::template gather_paired<Index>(nullptr, words, part); }) {
            return Isa::template gather_paired<Index>(tables_.digits.data(), words, part);
        } else {
            return Isa::template gather<Index>(tables_.digits.data(), words, part);
        }
    }

    MOEBLAS_INLINE U small_scale(size_t step, int group, int vector) const {
        if constexpr (kOrder.scale_with_signs) return last_cell(step, vector) >> 28;
        if constexpr (kOrder.scale_with_tops) return tops(step, vector) >> 12 & 7;
        // A step's groups share a cell, so one shift by a variable count serves them all.
        const auto field = [&](size_t first_bit, int width) {
            const size_t bit = first_bit + step % kSuperblockSteps * kForm.groups() * width;
            const U bits = scales_.integers(bit / 16, vector) >> static_cast<uint32_t>(bit % 16);
            return bits >> group * width & ((1U << width) - 1);
        };
        constexpr size_t kGroups = kSuperblock / kLayout.group;
        const size_t first = step / kSuperblockSteps * kGroups * kOrder.scale_bits;
        if constexpr (kOrder.scale_bits == 4) return field(first, 4);
        return field(first, 2) | field(first + 2 * kGroups, 1) << 2;
    }

    Cells<Isa, kLayout, kCodes> codes_;
    Cells<Isa, kLayout, kScales> scales_;
    Cells<Isa, kLayout, kTops> tops_;
    Cells<Isa, kLayout, kSuperScales> super_scales_;
    const GridTables& tables_;
    U prepared_[kPrepares ? kQuantizedChunkSteps : 1][kVectors][kOrder.indices / 2];  // indices, or halves of entries
};

// What reads a packed chunk of any layout.
template <class Isa, Layout kLayout>
using Decoder =
    std::conditional_t<kLayout.codes == Codes::kGrid, PackedGrid<Isa, kLayout>,
                       std::conditional_t<has_integer_codes(kLayout), PackedCodes<Isa, kLayout>,
                                          std::conditional_t<kLayout.is_float(), PackedFloats<Isa, kLayout.codes>,
                                                             PackedE4m3<Isa, kLayout>>>>;

}  // namespace moeblas::impl::cpu
