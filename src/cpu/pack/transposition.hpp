// The fast way from a file's rows to a chunk: fast enough to run on every call, for borrowed weights.
//
// For most formats, packing only moves bits and flips some. Which bit goes where is learnt from pack_row, one bit at a
// time, and becomes a short program for 32 rows at once. So no format describes its order twice, and none is known
// here.
#pragma once

#include <optional>
#include <vector>

#include "cpu/pack/panel.hpp"
#include "layout/planes.hpp"

namespace moeblas::impl::cpu {

// Where a step's codes are in a loose chunk: for the low and the high field, and for each half of the step, four cells
// from `offset` bytes on, in the `mask` bits, which start at bit `shift` of each byte.
struct CodeMap {
    struct Run {
        uint32_t offset, shift, mask;
    };
    Run runs[2][2];
};

constexpr bool can_be_loose(const Layout& layout) {
    return layout.scales == Scales::kTwoLevel && layout.steps == Steps::kSigned;
}

// Codes can be multiplied where they are in a file if each field of a step lies in one of these ways.
enum class FieldOrder : uint8_t {
    kBytes,    // at the same bits of 32 neighbouring bytes. 8-bit codes are signed
    kNibbles,  // in the low halves of 16 bytes, then in their high halves
    kBits,     // in a string of 32 bits
};

constexpr FieldOrder row_major_order(const Layout& layout, const CodeField& field) {
    if (can_be_loose(layout) || (layout.bits != 4 && layout.bits != 5)) return FieldOrder::kBytes;
    return field.position == 0 ? FieldOrder::kNibbles : FieldOrder::kBits;
}

// Turning a step's only scale ahead of its codes would wait for their cache lines with nothing else to do.
constexpr bool scale_stays_row_major(const Layout& layout) {
    return layout.scales == Scales::kF16 && layout.group == kStep && layout.offsets == Offsets::kNone;
}

// Loose chunks are as fast for the layouts that have them and minimums.
constexpr bool can_stay_row_major(const Layout& layout) {
    if (can_be_loose(layout) && layout.has_minimum()) return false;
    if (layout == kUint1Direct || layout == kUint2Fine || layout.has_wide_levels()) return false;  // have no FieldOrder
    return has_integer_codes(layout) && layout.codes != Codes::kGrid && layout != kE2m1Fine;
}

// The program for a whole chunk, which is a row of units: a format's blocks, or steps if those are longer. Every list
// has the same number of entries for each unit, in their order, so a shorter chunk runs the start of each.
struct Transposition {
    static constexpr int kLoadBytes = 16;
    static constexpr int kLoadCells = kLoadBytes / 4;
    static constexpr int kSpareBytes = 128 * kWordCell;

    // Turns the 16 bytes at `from` in each row into four cells. All offsets are in bytes.
    struct Load {
        int from, to;
    };
    // Adds a spare cell, shifted left (or if negative, right), and masked. With `from` kExchange, it instead exchanges
    // the masked bits of the sum so far with those `shift` above them.
    static constexpr int kExchange = -1;
    struct Term {
        int from, shift;
        uint32_t mask;
    };
    // One cell of the chunk: `flip`, exclusive-or the next `terms` terms.
    struct Move {
        Plane plane;
        int to, width, terms;
        uint32_t flip;
    };

    int unit_steps, units;
    std::vector<Load> code_loads;   // straight into the codes...
    uint32_t code_flip;             // ...with these bits flipped
    std::vector<Load> scale_loads;  // only their first `scale_width` bytes, straight into the scales
    int scale_width;
    std::vector<Load> spare_loads;  // into the spare room, for the moves
    std::vector<Move> moves;
    std::vector<Term> terms;
    std::vector<CodeMap> code_maps;  // for each step, if the chunk is loose or row-major
};

// A format has none if it does more than move and flip bits, or has blocks that do not suit the program.
struct Transpositions {
    // Makes the chunk that pack_row makes.
    std::optional<Transposition> exact;
    // For the common two-level layouts, whose files interleave several steps. Makes a loose chunk, in half the time:
    // the codes stay in the file's order, and a cell of scales or minimums holds those of four groups.
    std::optional<Transposition> loose;
    // Makes all but the codes, loose if they can be. The first run of each field gives its place in the file's row,
    // and the low field's second that of a scale that stays.
    std::optional<Transposition> row_major;
};

Transpositions find_transpositions(const Layout& layout, const RowCodec& codec);

}  // namespace moeblas::impl::cpu
