// The fast way from a file's rows to a chunk: fast enough to run on every call, for borrowed weights.
//
// For most formats, packing only moves bits and flips some. Which bit goes where is learnt from pack_row, one bit at a
// time, and becomes a short program for 32 rows at once. So no format describes its order twice, and none is known
// here.
#pragma once

#include <optional>
#include <vector>

#include "cpu/panel.hpp"
#include "layout/planes.hpp"

namespace moeblas::impl::cpu {

// The program for one unit: a format's block, or a step if that is longer.
struct Transposition {
    static constexpr int kLoadBytes = 16;
    static constexpr int kLoadCells = kLoadBytes / 4;
    static constexpr int kSpareCells = 64;

    // Turns 16 bytes of each row into four cells, of the chunk's codes or of the spare room.
    struct Load {
        int offset, cell;
        uint32_t flip;
    };
    // (a spare cell >> right << left) & mask
    struct Term {
        int cell;
        uint32_t right, left, mask;
    };
    // One cell of the chunk: `flip`, exclusive-or the next `terms` terms.
    struct Move {
        Plane plane;
        int offset, width, terms;
        uint32_t flip;
    };

    int unit_steps, unit_bytes;
    int spare_cells = 0;
    std::array<int, kPlanes> plane_bytes;  // that a unit adds to each plane
    std::vector<Load> code_loads, spare_loads;
    std::vector<Move> moves;
    std::vector<Term> terms;
};

// Nothing if the format does more than move and flip bits, or has blocks that do not suit the program.
std::optional<Transposition> find_transposition(const Layout& layout, const RowCodec& codec);

}  // namespace moeblas::impl::cpu
