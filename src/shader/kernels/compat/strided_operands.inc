// The operands of a product whose weights stay as the caller stores them; packed_operands.inc says what such a file
// defines.
//
// Where a block's elements lie side by side, it is loaded as a window of aligned quads and shifted into place. Any
// other block is read an element at a time, which is coalesced where neighbouring channels lie side by side instead.
#include "strided_elements.inc"

#define Params StridedParams

VALUE(kElementBits, kEncoding == kF32 ? 32u : kEncoding < kEncodingInt8 ? 16u : kEncoding / 2u == 4u ? 4u : 8u)
VALUE(kWindowQuads, kElementBits / 4u + 1u)

STRUCT(Source) {
    StridedRow row;
    Ptr spare;  // is read in the place of a window, since a branch would cost more
    uint columns;
    uint windows;  // the blocks before this one have a window
};

STRUCT(Loaded) {
    uint words[38];
    float scale;
    uint block;
};

FUNCTION GemmParams gemm_params(Params own) {
    GemmParams a = plain_gemm_params(own.prepared, own.list, own.y, own.n, own.count, own.y_stride, own.mode);
    a.bias = own.bias;
    a.gate_bias = own.gate_bias;
    a.blocks = ceil_div(own.columns, 32u);
    a.bias_stride = own.bias_stride;
    a.gate_bias_stride = own.gate_bias_stride;
    a.first = own.first;
    a.second = own.second;
    return a;
}

FUNCTION Source open_source(Params a, WorkTile work, uint matrix, uint index, uint lane) {
    uint channel = least((work_strip(work, index) - work.expert_strip) * 32u + lane, a.n - 1u);
    uint row = channel + (kMatrices - 1u - matrix) * a.n;
    Source source;
    OPEN_STRIDED(source.row, a, kAlongK != 0u, work.tile.expert, row, a.prepared);
    source.spare = a.prepared;
    source.columns = a.columns;
    // A window reaches up to 16 bytes past its block, and has one scale.
    uint blocks = a.columns / 32u;
    source.windows = row + 1u == kMatrices * a.n ? most(blocks, 1u) - 1u : blocks;
    if (kWindows == 0u || (a.scale_depth % 32u != 0u && a.scale_depth < a.columns)) source.windows = 0u;
    return source;
}

FUNCTION Ptr block_start(Source source, uint block) {
    uint block_bytes = kEncoding == kEncodingQ8 ? 34u : 4u * kElementBits;
    return byte_of(source.row.matrix, kEncoding, source.row.start) + block * block_bytes;
}

FUNCTION Loaded load_block(Source source, uint block) {
    Loaded loaded;
    loaded.block = block;
    if (kWindows == 0u) return loaded;
    Ptr start = block < source.windows ? block_start(source, block) : source.spare;
    UNROLL for (uint i = 0u; i < kWindowQuads; ++i) {
        uint4 four = load128(start - low_bits(start) % 16u + 16u * i);
        loaded.words[4u * i] = four.x;
        loaded.words[4u * i + 1u] = four.y;
        loaded.words[4u * i + 2u] = four.z;
        loaded.words[4u * i + 3u] = four.w;
    }
    if (kEncoding != kEncodingQ8) loaded.scale = strided_scale(source.row, 32u * block);
    return loaded;
}

FUNCTION uint window_value(Loaded window, uint k) {
    if (kEncoding == kEncodingQ8) {
        return as_uint(signed_byte(window.words[(k + 2u) / 4u], (k + 2u) % 4u) * f16_to_float(window.words[0]));
    }
    uint at = (kEncoding == kEncodingInt4 ? k ^ 1u : k) * kElementBits;
    return as_uint(decode_element(kEncoding, window.words[at / 32u] >> (at % 32u)) * window.scale);
}

FUNCTION Operand dequantize_block(Source source, Loaded loaded) {
    Operand w;
    w.scale[0] = 1.0f;
    w.minimum[0] = 0.0f;
    if (kWindows != 0u && loaded.block < source.windows) {
        uint shift = low_bits(block_start(source, loaded.block));
        UNROLL for (uint i = 0u; i + 2u < 4u * kWindowQuads; ++i) {
            loaded.words[i] = (shift & 8u) != 0u ? loaded.words[i + 2u] : loaded.words[i];
        }
        UNROLL for (uint i = 0u; i + 1u < 4u * kWindowQuads; ++i) {
            loaded.words[i] = (shift & 4u) != 0u ? loaded.words[i + 1u] : loaded.words[i];
        }
        UNROLL for (uint i = 0u; i <= (kEncoding == kF32 ? 0u : kElementBits); ++i) {
            Wide both = (wide(loaded.words[i + 1u]) << 32) | wide(loaded.words[i]);
            loaded.words[i] = to_uint(both >> (shift % 4u * 8u));
        }
        UNROLL for (uint i = 0u; i < 8u; ++i) {
            w.quads[i] = make_uint4(window_value(loaded, 4u * i), window_value(loaded, 4u * i + 1u),
                                    window_value(loaded, 4u * i + 2u), window_value(loaded, 4u * i + 3u));
        }
        return w;
    }
    UNROLL for (uint i = 0u; i < 8u; ++i) w.quads[i] = make_uint4(0u, 0u, 0u, 0u);
    ROLLED for (uint four = 0u; four < 8u; ++four) {
        UNROLL for (uint i = 1u; i < 8u; ++i) w.quads[i - 1u] = w.quads[i];  // registers cannot be indexed
        UNROLL for (uint i = 0u; i < 4u; ++i) {
            uint k = 32u * loaded.block + 4u * four + i;
            float value = strided_value(source.row, kEncoding, least(k, source.columns - 1u));
            w.quads[7] = make_uint4(w.quads[7].y, w.quads[7].z, w.quads[7].w, k < source.columns ? as_uint(value) : 0u);
        }
    }
    return w;
}

#define Row PreparedRow
FUNCTION Row open_row(Params a, uint position) {
    return open_prepared(a.prepared, position / a.divisor, ceil_div(a.columns, 32u));
}
#define load_input load_activations
#define decode_input(x) x
