// Activations as the products read them, in blocks of 32 values.
//
// With FLOAT_OPERANDS, a row is f32, padded with zeros to whole blocks. Otherwise it is int8, followed by an f32 scale
// for each block. A scale keeps 22 bits, so that its product with 1.5 * 2^23 is exact: see tile_integers.inc.

#ifdef FLOAT_OPERANDS
#define BLOCK_QUADS 8u
#define BLOCK_BYTES 128u
#else
#define BLOCK_QUADS 2u
#define BLOCK_BYTES 36u
#endif

STRUCT(Activations) {
    uint4 quads[BLOCK_QUADS];
    float scale;
#ifdef GIVEN_SUMS
    float sum;
#endif
};

STRUCT(PreparedRow) {
    Ptr start;
    uint blocks;
};

FUNCTION Ptr prepared_row(Ptr prepared, uint row, uint blocks) {
    return prepared + wide(row) * wide((blocks * BLOCK_BYTES + 15u) & ~15u);
}

FUNCTION PreparedRow open_prepared(Ptr prepared, uint index, uint blocks) {
    PreparedRow row;
    row.start = prepared_row(prepared, index, blocks);
    row.blocks = blocks;
    return row;
}

FUNCTION Activations load_activations(PreparedRow row, uint block) {
    Activations x;
    Ptr at = step_at(row.start, 0u, block, BLOCK_QUADS * 16u, 0u);
    UNROLL for (uint i = 0u; i < BLOCK_QUADS; ++i) x.quads[i] = load128(at + 16u * i);
#ifdef FLOAT_OPERANDS
    x.scale = 1.0f;
#else
    x.scale = as_float(load32(step_at(row.start, 32u * row.blocks, block, 4u, 0u)));
#endif
    return x;
}

// As bits, in which a NaN is the largest of all.
FUNCTION uint largest_size(float4 values) {
    uint4 sizes = as_words(values) & 0x7fffffffu;
    return most(most(sizes.x, sizes.y), most(sizes.z, sizes.w));
}

FUNCTION uint to_byte(float value) { return to_uint(to_int(round_even(value))) & 255u; }

// Stores values 4 * four to 4 * four + 3 of a row. `largest` is over their block.
FUNCTION void store_prepared(Ptr row, uint blocks, uint four, float4 values, uint largest) {
#ifdef FLOAT_OPERANDS
    store128(row + 16u * four, as_words(values));
#else
    uint scale = as_uint(as_float(largest) * (1.0f / 127.0f)) & 0x7ffffffcu;
    if (scale < 0x00800000u) scale = 0u;
    uint codes = 0u;
    if (scale != 0u && scale < 0x7f800000u) {
        values *= 1.0f / as_float(scale);
        codes = to_byte(values.x) | (to_byte(values.y) << 8) | (to_byte(values.z) << 16) | (to_byte(values.w) << 24);
    }
    store32(row + 4u * four, codes);
    if (four % 8u == 0u) store32(row + (32u * blocks + four / 2u), scale);
#endif
}
