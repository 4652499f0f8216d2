// Packing as a table, so that one small kernel packs every format on the GPU.
//
// For nearly every format, packing only moves bits, and inverts some. The pattern repeats from tile to tile, where a
// tile is 256 columns of a strip's 32 rows. So each word of a packed tile is a fixed list of wires, and a wire is a run
// of bits from one byte of the file:
//
//     file, row 5     | scale | scale | codes | codes | codes | ...
//                                         \___     \_______
//     packed word     | .... | .... | .... | wire | .... | wire | .... | .... |
//
// The table is not written down anywhere. It is found by watching where the host's packer puts each bit, so the two
// cannot disagree, and the back end still knows no format.
#pragma once

#include <optional>
#include <vector>

#include "cuda/pack/packed.hpp"
#include "layout/planes.hpp"

namespace moeblas::impl::cuda {

inline constexpr int kTileK = kSuperblock;

struct Wire {
    uint32_t byte : 11;  // in the tile's share of a row
    uint32_t row : 5;
    uint32_t from : 3, to : 5;  // its lowest bit, in the byte and in the word
    uint32_t width : 4;         // 0 fills up a list
    uint32_t inverted : 1;
    uint32_t ones : 1;  // sets its bits whatever the file has, as for the scales that F8_E4M3 is given
};

struct WiringTable {
    const Wire* wires;  // [wires_per_word][tile_words], so that neighbouring threads read neighbours
    int32_t wires_per_word, tile_words;
    int32_t tile_row_bytes;

    // `rows` are a strip's, as the file has them and with no gaps. What lies past their ends gives zero bits.
    MOEBLAS_ANYWHERE uint32_t packed_word(const uint8_t* rows, int64_t row_bytes, int32_t index) const {
        const int64_t first_byte = int64_t{index / tile_words} * tile_row_bytes;
        uint32_t word = 0;
        for (int at = index % tile_words; at < wires_per_word * tile_words; at += tile_words) {
            const Wire wire = wires[at];
            if (first_byte + wire.byte >= row_bytes) continue;
            const uint32_t byte = rows[wire.row * row_bytes + first_byte + wire.byte] ^ (wire.inverted != 0 ? 0xff : 0);
            word |= ((wire.ones != 0 ? 0xff : byte) >> wire.from & ((1U << wire.width) - 1)) << wire.to;
        }
        return word;
    }
};

struct Wiring {
    std::vector<Wire> wires;
    WiringTable table;  // its `wires` is null: point it at a copy, wherever that lies
};

// Empty for a format whose packing does arithmetic, as that of digits in base 3 does.
std::optional<Wiring> find_wiring(const Layout& layout, const RowCodec& codec);

}  // namespace moeblas::impl::cuda
