#include "cpu/packing.hpp"

#include <array>
#include <cstring>

namespace moeblas::impl::cpu {
namespace {

constexpr int kMaxWords = kQuantizedChunkSteps * kQuads;
static_assert(kFloatChunkSteps * kStep <= kMaxWords);

// One row of a chunk, each plane in natural order. No plane is longer than the codes.
class RowPlanes {
public:
    uint32_t* words(int plane) { return words_[plane].data(); }
    uint8_t* bytes(int plane) { return reinterpret_cast<uint8_t*>(words(plane)); }
    Planes planes() { return {bytes(kCodes), bytes(kScales), bytes(kMinimums), supers_[0].data(), supers_[1].data()}; }
    void* data(int plane) {
        if (plane < kSuperScales) return words(plane);
        return supers_[plane - kSuperScales].data();
    }

private:
    std::array<std::array<uint32_t, kMaxWords>, kSuperScales> words_{};
    std::array<std::array<uint16_t, kQuantizedChunkSteps * kStep / kSuperblock>, 2> supers_{};
};

// Calls visit(index of the cell, its field, the quad) for every field of every quad in a step.
template <class Visit>
void for_each_field(const Layout& layout, Visit visit) {
    for (const CodeField& field : {low_field(layout), high_field(layout)}) {
        for (int quad = 0; field.width > 0 && quad < kQuads; ++quad) visit(field.cell(quad), field, quad);
    }
}

// In place, since a step's cells take no more room than its quads.
void quads_to_cells(const Layout& layout, int steps, uint32_t* words) {
    for (int step = 0; step < steps; ++step) {
        std::array<uint32_t, kQuads> cells{};
        for_each_field(layout, [&](int cell, const CodeField& field, int quad) {
            cells[cell] |= (words[step * kQuads + quad] >> field.position & field.mask()) << field.shift(quad);
        });
        std::memcpy(words + step * layout.bits, cells.data(), layout.bits * sizeof(uint32_t));
    }
}

void cells_to_quads(const Layout& layout, int steps, uint32_t* words) {
    for (int step = steps - 1; step >= 0; --step) {
        std::array<uint32_t, kQuads> quads{};
        for_each_field(layout, [&](int cell, const CodeField& field, int quad) {
            quads[quad] |= (words[step * layout.bits + cell] >> field.shift(quad) & field.mask()) << field.position;
        });
        std::memcpy(words + step * kQuads, quads.data(), sizeof(quads));
    }
}

// Calls copy(the value in `planes`, its offset in the chunk, its width) for every cell.
template <class Copy>
void for_each_cell(const Layout& layout, int steps, int row, RowPlanes& planes, Copy copy) {
    for (int plane = 0; plane < kPlanes; ++plane) {
        const int width = cell_width(layout, plane);
        const int first = plane_offset(layout, plane, steps) + row * width;
        auto* values = static_cast<std::byte*>(planes.data(plane));
        for (int cell = 0, cells = cell_count(layout, plane, steps); cell < cells; ++cell) {
            copy(values + cell * width, first + cell * width * kPanelRows, width);
        }
    }
}

}  // namespace

void pack_row(const Layout& layout, const RowCodec& codec, const std::byte* from, int columns, std::byte* chunk,
              int row) {
    const int steps = ceil_div(columns, kStep);
    RowPlanes planes;
    codec.split(from, columns, planes.planes());
    if (layout.bits < 8) quads_to_cells(layout, steps, planes.words(kCodes));
    for_each_cell(layout, steps, row, planes,
                  [&](const std::byte* value, int offset, int width) { std::memcpy(chunk + offset, value, width); });
}

void unpack_row(const Layout& layout, const RowCodec& codec, const std::byte* chunk, int row, int columns,
                std::byte* to) {
    const int steps = ceil_div(columns, kStep);
    RowPlanes planes;
    for_each_cell(layout, steps, row, planes,
                  [&](std::byte* value, int offset, int width) { std::memcpy(value, chunk + offset, width); });
    if (layout.bits < 8) cells_to_quads(layout, steps, planes.words(kCodes));
    codec.join(planes.planes(), columns, to);
}

}  // namespace moeblas::impl::cpu
