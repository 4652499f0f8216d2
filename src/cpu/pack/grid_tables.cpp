#include "cpu/pack/grid_tables.hpp"

#include "layout/codebooks.hpp"

namespace moeblas::impl::cpu {
namespace {

struct AllTables {
    AllTables() {
        for (int book = 1; book <= Grid::kIq1; ++book) fill(static_cast<Grid::Book>(book), tables[book - 1]);
    }

    static void fill(Grid::Book name, GridTables& to) {
        const Codebook& book = codebook(name);
        for (size_t index = 0; index < book.entries.size(); ++index) {
            for (int place = 0; place < book.width; ++place) {
                to.digits[index] |= static_cast<uint32_t>(book.digit(index, place)) << (place % 4 * 8 + (place & 4));
            }
        }
        for (size_t index = 0; index < to.folded.size(); ++index) {
            to.folded[index] =
                static_cast<uint16_t>(to.digits[index] | to.digits[index] >> 16 << (16 - grid_fold(book.width)));
        }
        const bool shifted = name == Grid::kIq1;
        const size_t flag = size_t{1} << grid_flag_bit(book.width);
        for (size_t digit = 0; digit < flag; ++digit) {
            const int level = book.levels[digit] / grid_divisor(name);
            to.codes[digit] = static_cast<uint8_t>(grid_bias(name) + (shifted ? level + 1 : level));
            to.codes[digit + flag] = static_cast<uint8_t>(grid_bias(name) + (shifted ? level - 1 : -level));
        }
    }

    std::array<GridTables, Grid::kIq1> tables{};
};

}  // namespace

const GridTables& grid_tables(Grid::Book book) {
    static const AllTables kAll;
    return kAll.tables[book - 1];
}

}  // namespace moeblas::impl::cpu
