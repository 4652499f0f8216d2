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
};

// A format has none if it does more than move and flip bits, or has blocks that do not suit the program.
std::optional<Transposition> find_transposition(const Layout& layout, const RowCodec& codec);

}  // namespace moeblas::impl::cpu
