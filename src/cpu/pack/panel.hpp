// The packed order of weights, which every instruction set shares.
//
// A file keeps each row together, so a dot product on it ends with a sum across lanes, and with a scale for every 32
// values that sum is most of the work. Packed, 32 rows lie side by side instead. Each lane then owns a row, activations
// are broadcast, scales are vectors, and one order serves every vector width.
//
// A panel is 32 rows, cut along K into chunks, and a chunk into steps of 32 columns. Everything in a chunk is stored in
// cells: one value of 1, 2 or 4 bytes for each of the 32 rows.
//
//     panel    | chunk 0: columns 0 to 511 | chunk 1 | ...
//     chunk    | codes | scales | minimums | tops | super scales | super minimums |
//     cell     | row 0 | row 1 | ... | row 31 |        of codes: 4 bytes each, for four neighbouring columns (a quad)
//
//     codes            4-byte cells, `bits` of them a step
//     scales           one cell a group
//     minimums         one cell a group: minimums or zero points. 4-bit minimums share their scale's byte instead
//     tops             of a grid: one cell a step
//     super scales     one f16 cell a superblock
//     super minimums   one f16 cell a superblock
//
// GridOrder says what a grid's codes, scales and tops hold.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/sizes.hpp"
#include "layout/layout.hpp"

namespace moeblas::impl::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kPanelRows = 32;
inline constexpr int kStep = 32;
inline constexpr int kQuads = kStep / 4;
inline constexpr int kSuperblockSteps = kSuperblock / kStep;
inline constexpr int kWordCell = kPanelRows * 4;

// Both make a chunk of 16 KiB at most, which leaves half of a level 1 cache to the tokens.
inline constexpr int kQuantizedChunkSteps = 16;
inline constexpr int kFloatChunkSteps = 4;
inline constexpr int kFloatChunkColumns = kFloatChunkSteps * kStep;

constexpr bool has_integer_codes(const Layout& layout) { return !layout.is_float() && layout.codes != Codes::kE4m3; }

constexpr int chunk_steps(const Layout& layout) {
    return has_integer_codes(layout) ? kQuantizedChunkSteps : kFloatChunkSteps;
}

// A group that a row ends in is stored whole, as it is in a file.
constexpr int stored_steps(const Layout& layout, int steps) { return round_up(steps, ceil_div(layout.group, kStep)); }

// A code is cut into a low field of 1, 2, 4 or 8 bits, and a high field with the rest. A field of width w takes w cells
// a step, and quad q lies in cell q % w, at bit q / w * w of each byte.
struct CodeField {
    int first_cell, width, position;

    constexpr int cell(int quad) const { return first_cell + quad % width; }
    constexpr int shift(int quad) const { return quad / width * width; }
    constexpr uint32_t mask() const { return ((1U << width) - 1) * 0x01010101U; }
};

constexpr CodeField low_field(const Layout& layout) {
    return {0, layout.bits >= 8 ? 8 : layout.bits >= 4 ? 4 : layout.bits >= 2 ? 2 : 1, 0};
}
constexpr CodeField high_field(const Layout& layout) {
    const int low = low_field(layout).width;
    return {low, layout.bits - low, low};
}

// A grid takes no more bits than in its file. A step's cells of codes hold the low bytes of its indices, then its
// signs. The indices' other bits, one index after the other, are its tops. The small scales of a superblock are a
// string of bits in 2-byte cells. Seven signs in eight, or 12 bits of tops, leave the last four bits of their cell to
// one of these.
struct GridOrder {
    constexpr explicit GridOrder(const Layout& layout)
        : indices(kStep / layout.grid.width),
          top_bits(layout.bits - 8),
          tops_with_signs(layout.grid.signs == Grid::kSeven && top_bits > 0),
          scale_with_signs(layout.grid.signs == Grid::kSeven && top_bits == 0),
          scale_with_tops(indices * top_bits == 12),
          top_bytes(tops_with_signs ? 0 : ceil_div(indices * top_bits, 8)),
          cells(indices / 4 + (layout.grid.has_signs() ? 1 : 0)),
          scale_bits(scale_with_signs || scale_with_tops       ? 0
                     : layout.grid.signs == Grid::kShiftByCode ? 3
                                                               : 4) {}

    // A nibble of the cell holds one column of each eight, so that one shift brings an eight's signs to its digits.
    static constexpr int sign_bit(int column) { return column % 4 * 8 + (column & 4) + column / 8; }

    int indices, top_bits;  // of a step, and of an index
    bool tops_with_signs, scale_with_signs, scale_with_tops;
    int top_bytes, cells;  // of a step
    int scale_bits;        // in the string. 3 are stored as all groups' low 2, then all groups' third
};

enum Plane : uint8_t { kCodes, kScales, kMinimums, kTops, kSuperScales, kSuperMinimums, kPlanes };

// The bytes that one row has in a cell.
constexpr int cell_width(const Layout& layout, int plane) {
    const bool grid = layout.codes == Codes::kGrid;
    switch (plane) {
        case kCodes:
            return 4;
        case kScales:
            return grid ? 2 : layout.scale_bytes();
        case kMinimums:
            return layout.steps == Steps::kFourBits ? 0 : layout.offset_bytes();
        case kTops:
            return grid ? GridOrder(layout).top_bytes : 0;
        default:
            return layout.scales == Scales::kTwoLevel && (plane == kSuperScales || layout.has_minimum()) ? 2 : 0;
    }
}

// `steps` must be whole groups and superblocks.
constexpr int cell_count(const Layout& layout, int plane, int steps) {
    if (cell_width(layout, plane) == 0) return 0;
    const bool grid = layout.codes == Codes::kGrid;
    const int groups = steps * kStep / layout.group;
    switch (plane) {
        case kCodes:
            return steps * (grid ? GridOrder(layout).cells : layout.bits);
        case kScales:
            return grid ? groups * GridOrder(layout).scale_bits / 16 : groups;
        case kMinimums:
            return groups;
        case kTops:
            return steps;
        default:
            return steps / kSuperblockSteps;
    }
}

// Every plane grows in proportion to a chunk's steps, so it starts at this many bytes a step.
constexpr int plane_step_offset(const Layout& layout, int plane) {
    int offset = 0;
    for (int before = 0; before < plane; ++before) {
        offset += cell_count(layout, before, kSuperblockSteps) * cell_width(layout, before) * kPanelRows;
    }
    return offset / kSuperblockSteps;
}

constexpr int plane_offset(const Layout& layout, int plane, int steps) {
    return plane_step_offset(layout, plane) * stored_steps(layout, steps);
}

constexpr int chunk_bytes(const Layout& layout, int steps) { return plane_offset(layout, kPlanes, steps); }

inline constexpr int kMaxChunkBytes = [] {
    int most = 0;
    for (const Layout& layout : kLayouts) {
        const int bytes = chunk_bytes(layout, chunk_steps(layout));
        if (bytes > most) most = bytes;
    }
    return most;
}();

}  // namespace moeblas::impl::cpu
