// The codebooks in the form that simd/grids.hpp reads.
#pragma once

#include <array>
#include <cstdint>

#include "layout/layout.hpp"

namespace moeblas::impl::cpu {

// What divides every level of the book, and moves to the scale. Smaller codes let AVX2 add more products in 16 bits.
constexpr int grid_divisor(Grid::Book book) { return book == Grid::kIq3Xxs ? 2 : 1; }

// No q of the book is then larger in magnitude.
constexpr int grid_bias(Grid::Book book) {
    return book == Grid::kIq3S || book == Grid::kIq1 ? 15 : 63 / grid_divisor(book);
}

// The bit above a digit.
constexpr int grid_flag_bit(int width) { return width == 8 ? 2 : 3; }

constexpr int grid_fold(int width) { return width == 8 ? 14 : 12; }

struct alignas(64) GridTables {
    // By index. Byte b has the digit of value b in its low nibble, and that of value b + 4, if any, in its high one.
    std::array<uint32_t, 2048> digits;
    // The first of those in 16 bits: the high half is shifted down by grid_fold, into the gaps of the low one.
    std::array<uint16_t, 256> folded;
    // q + grid_bias, by digit. The flag negates q, or in a book without signs, shifts it down.
    std::array<uint8_t, 16> codes;
};

const GridTables& grid_tables(Grid::Book book);

}  // namespace moeblas::impl::cpu
