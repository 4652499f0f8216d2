#include "cpu/pack/packing.hpp"

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

namespace moeblas::impl::cpu {
namespace {

constexpr int kMaxWords = kQuantizedChunkSteps * kQuads;
static_assert(kFloatChunkSteps * kStep <= kMaxWords);

// One row of a chunk, each plane in natural order or in that of its cells. No plane is longer than the codes.
class RowPlanes {
public:
    static constexpr int kSigns = kTops;  // the natural order has no tops, and cells have no plane of signs

    uint32_t* words(int plane) { return words_[plane].data(); }
    uint8_t* bytes(int plane) { return reinterpret_cast<uint8_t*>(words(plane)); }
    Planes planes() {
        return {bytes(kCodes), bytes(kScales), bytes(kMinimums), supers_[0].data(), supers_[1].data(), bytes(kSigns)};
    }
    void* data(int plane) {
        if (plane < kSuperScales) return words(plane);
        return supers_[plane - kSuperScales].data();
    }
    RowPlanes only_supers() const {
        RowPlanes planes;
        planes.supers_ = supers_;
        return planes;
    }

private:
    std::array<std::array<uint32_t, kMaxWords>, kSuperScales> words_{};
    std::array<std::array<uint16_t, kQuantizedChunkSteps * kStep / kSuperblock>, 2> supers_{};
};

struct BitPlace {
    int plane, bit;
};

// Calls visit(its natural place, its place in the cells, its width) for every run of a grid's bits.
template <class Visit>
void for_each_grid_run(const Layout& layout, int steps, Visit visit) {
    const GridOrder order(layout);
    const int groups = kSuperblock / layout.group;
    for (int step = 0; step < steps; ++step) {
        const int signs = ((step + 1) * order.cells - 1) * 32;
        const BitPlace beside_signs{kCodes, signs + 28};
        const BitPlace tops = order.tops_with_signs ? beside_signs : BitPlace{kTops, step * order.top_bytes * 8};
        for (int index = 0; index < order.indices; ++index) {
            const int code = (step * order.indices + index) * layout.code_bytes() * 8;
            visit({kCodes, code}, {kCodes, step * order.cells * 32 + index * 8}, 8);
            visit({kCodes, code + 8}, {tops.plane, tops.bit + index * order.top_bits}, order.top_bits);
        }
        for (int column = 0; layout.grid.has_signs() && column < kStep; ++column) {
            if (layout.grid.signs == Grid::kSeven && column % 8 == 7) continue;
            visit({RowPlanes::kSigns, step * kStep + column}, {kCodes, signs + GridOrder::sign_bit(column)}, 1);
        }
        if (order.scale_with_signs) visit({kScales, step * 8}, beside_signs, 4);
        if (order.scale_with_tops) visit({kScales, step * 8}, {kTops, tops.bit + 12}, 4);
    }
    for (int group = 0; order.scale_bits > 0 && group < steps * kStep / layout.group; ++group) {
        const int first = group / groups * groups * order.scale_bits;
        const int low = order.scale_bits & 6;
        visit({kScales, group * 8}, {kScales, first + group % groups * low}, low);
        if (low == 2) visit({kScales, group * 8 + 2}, {kScales, first + 2 * groups + group % groups}, 1);
    }
}

RowPlanes reorder_grid(const Layout& layout, int steps, RowPlanes& from, bool to_cells) {
    RowPlanes to = from.only_supers();
    // No run crosses a word.
    for_each_grid_run(layout, steps, [&](BitPlace natural, BitPlace cell, int width) {
        const auto [source, target] = to_cells ? std::pair{natural, cell} : std::pair{cell, natural};
        const uint32_t bits = from.words(source.plane)[source.bit / 32] >> source.bit % 32 & ((1U << width) - 1);
        to.words(target.plane)[target.bit / 32] |= bits << target.bit % 32;
    });
    return to;
}

// Calls visit(index of the cell, its field, the quad) for every field of every quad in a step.
template <class Visit>
void for_each_field(const Layout& layout, Visit visit) {
    for (const CodeField& field : {low_field(layout), high_field(layout)}) {
        for (int quad = 0; field.width > 0 && quad < kQuads; ++quad) visit(field.cell(quad), field, quad);
    }
}

// Steps are the inner loop, since finding a field's place takes a division.
void quads_to_cells(const Layout& layout, int steps, uint32_t* words) {
    std::array<uint32_t, kMaxWords> cells{};
    for_each_field(layout, [&, bits = layout.bits](int cell, const CodeField field, int quad) {
        const int shift = field.shift(quad);
        for (int step = 0; step < steps; ++step) {
            cells[step * bits + cell] |= (words[step * kQuads + quad] >> field.position & field.mask()) << shift;
        }
    });
    std::memcpy(words, cells.data(), sizeof(cells));
}

void cells_to_quads(const Layout& layout, int steps, uint32_t* words) {
    std::array<uint32_t, kMaxWords> quads{};
    for_each_field(layout, [&, bits = layout.bits](int cell, const CodeField field, int quad) {
        const int shift = field.shift(quad);
        for (int step = 0; step < steps; ++step) {
            quads[step * kQuads + quad] |= (words[step * bits + cell] >> shift & field.mask()) << field.position;
        }
    });
    std::memcpy(words, quads.data(), sizeof(quads));
}

// Calls copy(the value in `planes`, its offset in the chunk, its width) for every cell.
template <class Copy>
void for_each_cell(const Layout& layout, int steps, int row, RowPlanes& planes, Copy copy) {
    for (int plane = 0, start = 0; plane < kPlanes; ++plane) {
        const int width = cell_width(layout, plane);
        const int cells = cell_count(layout, plane, steps);
        auto* values = static_cast<std::byte*>(planes.data(plane));
        const auto copy_all = [&](auto size) {
            for (int cell = 0; cell < cells; ++cell)
                copy(values + cell * size, start + (cell * kPanelRows + row) * size, size);
        };
        // A known width makes the copy one move.
        if (width == 4) {
            copy_all(std::integral_constant<int, 4>());
        } else {
            copy_all(width);
        }
        start += cells * width * kPanelRows;
    }
}

}  // namespace

void pack_row(const Layout& layout, const RowCodec& codec, const std::byte* from, int columns, std::byte* chunk,
              int row) {
    const int steps = stored_steps(layout, ceil_div(columns, kStep));
    RowPlanes planes;
    codec.split(from, columns, planes.planes());
    if (layout.codes == Codes::kGrid) planes = reorder_grid(layout, steps, planes, true);
    for (int group = 0; layout.steps == Steps::kFourBits && group < columns / layout.group; ++group) {
        planes.bytes(kScales)[group] |= planes.bytes(kMinimums)[group] << 4;
    }
    if (layout.bits < 8) quads_to_cells(layout, steps, planes.words(kCodes));
    for_each_cell(layout, steps, row, planes,
                  [&](const std::byte* value, int offset, int width) { std::memcpy(chunk + offset, value, width); });
}

void unpack_row(const Layout& layout, const RowCodec& codec, const std::byte* chunk, int row, int columns,
                std::byte* to) {
    const int steps = stored_steps(layout, ceil_div(columns, kStep));
    RowPlanes planes;
    for_each_cell(layout, steps, row, planes,
                  [&](std::byte* value, int offset, int width) { std::memcpy(value, chunk + offset, width); });
    if (layout.bits < 8) cells_to_quads(layout, steps, planes.words(kCodes));
    for (int group = 0; layout.steps == Steps::kFourBits && group < columns / layout.group; ++group) {
        planes.bytes(kMinimums)[group] = planes.bytes(kScales)[group] >> 4;
        planes.bytes(kScales)[group] &= 15;
    }
    if (layout.codes == Codes::kGrid) planes = reorder_grid(layout, steps, planes, false);
    codec.join(planes.planes(), columns, to);
}

}  // namespace moeblas::impl::cpu
