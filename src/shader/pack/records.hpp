// The packed order, which kernels/gemm/dequantize.inc reads.
//
// A tensor is cut into strips of 32 channels, and a strip along K into blocks of 32 values. All that one channel has in
// one block is a record: a string of bits with its codes, signs, scales and offsets, and no padding but to a multiple
// of 4. What several blocks share, such as a superblock's scale, is a head, and goes before its period of blocks.
//
// The 32 records of a block are interleaved so that neighbouring lanes read neighbouring memory: first 16 bytes a lane,
// then single words, and last the tails of under 32 bits, end to end. So a record of n bits makes a block of n words.
//
//     strip      | head | block 0 | block 1 | ... | head | block 8 | ...           Q4_K, whose period is 8
//     block      | lane 0: 16 bytes | lane 1: 16 bytes | ... | lane 31 | 32 tails |
//     record     | codes, 128 bits | scale, 8 | minimum, 8 |                       the tail is the last two
//
// Products of few rows are bound by memory, so the order adds next to nothing to a file's size, and a warp's load takes
// whole cache lines. One order serves every kernel and tier, so packing need not know which will read it.
//
// Integer codes are split into planes of 4, 2 and 1 bits, lowest first, in which a shift and a mask give four
// neighbouring codes, one to a byte.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/planes.hpp"

namespace moeblas::impl::shader {

inline constexpr int kStripChannels = 32;
inline constexpr int kBlockValues = 32;

struct Records {
    explicit Records(const Layout& layout);

    int64_t strip_words(int64_t columns) const {
        return ceil_div(columns, kBlockValues * period) * (head_bits + period * record_bits);
    }

    Layout layout;
    int sign_bits = 0, scale_bits = 0, offset_bits = 0;  // of one field
    int signs_at, scales_at, offsets_at;
    int record_bits, head_bits = 0;
    int period = 1;
};

// `row` covers `columns` rounded up to whole periods. Packing needs a strip that starts as zeros.
void pack_channel(const Records& records, const Planes& row, int64_t columns, int channel, uint32_t* strip);
void unpack_channel(const Records& records, const uint32_t* strip, int64_t columns, int channel, const Planes& row);

// The table that the layout's decoder reads, or nothing.
std::vector<uint32_t> decoder_table(const Layout& layout);

}  // namespace moeblas::impl::shader
