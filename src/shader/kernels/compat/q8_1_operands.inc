// The operands of Q4_0 by Q8_1; packed_operands.inc and listed_rows.inc say what such a file defines. The activations
// are the caller's three planes, and the tiles those of its table. The weights are its two planes, or with a kEncoding
// of 0, packed. Codes stay unsigned, and the caller's own sums take off their bias of 8:
//
//     sum = fused(fused(dot, x.scale, -8 * x.sum), w.scale, sum)
#include "compat_interface.inc"

#define Params Q81GemmParams
#define Loaded Record

#if defined(MATRIX_MMA) && defined(KEEPS_SUBNORMALS)
// A dot that starts at 2^16 stays positive, and its bits are those of itself times 2^-149, so nothing converts it. The
// two scales share out the 2^149. The start is taken off with the sum; scale and sum are f16, so that hardly rounds.
VALUE(kFirstDot, 65536)
#define dot_value(dot) as_float(dot)
#define DOT_FACTOR 0x1p109f
#define WEIGHT_FACTOR 0x1p40f
#else
VALUE(kFirstDot, 0)
#define dot_value(dot) to_float(dot)
#define DOT_FACTOR 1.0f
#define WEIGHT_FACTOR 1.0f
#endif

STRUCT(Source) {
    Ptr codes;
    Ptr scales;
    uint n;
    uint lane;
};

STRUCT(Row) {
    Ptr codes;
    Ptr scales;
    Ptr sums;
};

FUNCTION GemmParams gemm_params(Params own) {
    GemmParams a = plain_gemm_params(own.codes, NO_PTR, own.y, own.n, own.count, own.y_stride, own.mode);
    a.blocks = own.blocks;
    a.first_strip = own.first_strip;
    a.strips = own.strips;
    return a;
}

FUNCTION Source open_source(Params a, WorkTile work, uint matrix, uint index, uint lane) {
    uint strip = work_strip(work, index);
    uint channel = least((strip - work.expert_strip) * 32u + lane, a.n - 1u);
    Wide before = wide(work.tile.expert) * wide(a.blocks) * wide(a.n);
    Source source;
    source.codes = kEncoding == 0u ? strip_at(a.weights, strip - a.first_strip, a.blocks)
                                   : a.weights + (before * wide(16u) + wide(4u * channel));
    source.scales = a.weight_scales + (before + wide(channel)) * wide(2u);
    source.n = a.n;
    source.lane = lane;
    return source;
}

FUNCTION Loaded load_block(Source source, uint block) {
    if (kEncoding == 0u) return load_record(source.codes, block, source.lane);
    Record record;
    UNROLL for (uint i = 0u; i < 4u; ++i) {
        record.words[i] = load32(source.codes + wide(4u * block + i) * wide(4u * source.n));
    }
    record.words[4] = load16(source.scales + wide(block) * wide(2u * source.n));
    return record;
}

// A word of the planes falls apart into its four even columns and its four odd ones. There are fewer activations than
// weights, so it is they that are put in the same order.
FUNCTION uint4 split_nibbles(uint first, uint second) {
    return make_uint4(first, first >> 4, second, second >> 4) & 0x0f0f0f0fu;
}
FUNCTION uint4 split_bytes(uint4 v) {
    return make_uint4(alternate_bytes(v.x, v.y, 0u), alternate_bytes(v.x, v.y, 1u), alternate_bytes(v.z, v.w, 0u),
                      alternate_bytes(v.z, v.w, 1u));
}

FUNCTION Operand dequantize_block(Source source, Loaded loaded) {
    Operand w;
    if (kEncoding == 0u) {
        w = dequantize(loaded, source.lane, source.codes);
    } else {
        w.quads[0] = split_nibbles(loaded.words[0], loaded.words[1]);
        w.quads[1] = split_nibbles(loaded.words[2], loaded.words[3]);
        w.scale[0] = f16_to_float(loaded.words[4]);
    }
    w.scale[0] *= WEIGHT_FACTOR;
    return w;
}

FUNCTION Tile find_tile(Params a, uint index, uint tile_rows) {
    uint expert = load16(a.tile_experts + wide(least(index, a.count - 1u)) * wide(2u));
    bool used = index < a.count && to_int(index) < to_int(load32(a.tile_count)) && expert < a.experts;
    return make_tile(used ? expert : 0u, index * tile_rows, used ? tile_rows : 0u, 0u);
}

FUNCTION uint input_of(Tile tile, uint row, uint position) { return tile.first + least(row, most(tile.rows, 1u) - 1u); }

// Of several rows that name one pair, all but the last are padding.
FUNCTION uint position_in(Params a, Tile tile, uint row) {
    uint position = load_word(a.tile_positions, input_of(tile, row, 0u));
    uint last = load_word(a.sorted_rows, least(position, a.pairs - 1u));
    return last == tile.first + row ? position : kAbsent;
}

FUNCTION uint count_rows(Shared s, Tile tile) {
    sync_group();
    uint rows = 0u;
    UNROLL for (uint row = 0u; row < kTableTileRows; ++row) rows = WORD(s, row) != kAbsent ? row + 1u : rows;
    return rows;
}

FUNCTION Row open_row(Params a, uint input_row) {
    Wide before = wide(input_row) * wide(a.blocks);
    Row row;
    row.codes = a.codes + before * wide(32u);
    row.scales = a.scales + before * wide(2u);
    row.sums = a.sums + before * wide(2u);
    return row;
}

FUNCTION Activations load_input(Row row, uint block) {
    Activations x;
    UNROLL for (uint i = 0u; i < 2u; ++i) x.quads[i] = load128(row.codes + wide(block) * wide(32u) + 16u * i);
    x.scale = as_float(load16(row.scales + wide(block) * wide(2u)));
    x.sum = as_float(load16(row.sums + wide(block) * wide(2u)));
    return x;
}

FUNCTION Activations decode_input(Activations x) {
    UNROLL for (uint i = 0u; i < (kEncoding != 0u ? 2u : 0u); ++i) x.quads[i] = split_bytes(x.quads[i]);
    float scale = f16_to_float(as_uint(x.scale));
    x.scale = scale * DOT_FACTOR;
    x.sum = -fused(to_float(kFirstDot), scale, 8.0f * f16_to_float(as_uint(x.sum))) * (1.0f / WEIGHT_FACTOR);
    return x;
}
