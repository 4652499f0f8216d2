// Single elements of a caller's matrix, in any Encoding of backend/compat/operands.hpp.
#include "compat_interface.inc"

VALUE(kEncodingInt8, 3)
VALUE(kEncodingE4m3, 4)
VALUE(kEncodingE4m3Fnuz, 5)
VALUE(kEncodingE5m2, 6)
VALUE(kEncodingE5m2Fnuz, 7)
VALUE(kEncodingInt4, 8)
VALUE(kEncodingE2m1, 9)
VALUE(kEncodingQ8, 10)

// One row of it.
STRUCT(StridedRow) {
    Ptr matrix;
    Wide start;   // the index of its first element
    uint stride;  // along K
    Ptr scales;   // its first
    bool scaled;
    uint scale_depth;
    uint scale_stride;
};

FUNCTION float e2m1_to_float(uint bits) { return f16_to_float(((bits & 8u) << 12) | ((bits & 7u) << 9)) * 16384.0f; }

// From the low bits of `bits`. A code of Q8_0 is an int8.
FUNCTION float decode_element(uint encoding, uint bits) {
    if (encoding == kF32) return as_float(bits);
    if (encoding < kEncodingInt8) return widen(encoding, bits);
    if (encoding == kEncodingInt8 || encoding == kEncodingQ8) return signed_byte(bits, 0u);
    if (encoding == kEncodingInt4) return to_float(to_int(bits & 15u) - 8);
    if (encoding == kEncodingE2m1) return e2m1_to_float(bits);
    if (encoding == kEncodingE4m3) return e4m3_to_float(bits);
    if (encoding == kEncodingE5m2) return f16_to_float((bits & 255u) << 8);
    // The FNUZ kinds have an exponent bias that is one more, and one NaN where minus zero would be.
    if ((bits & 255u) == 0x80u) return as_float(to_uint(kNanBits));
    if (encoding == kEncodingE4m3Fnuz) return f16_to_float(((bits & 0x80u) << 8) | ((bits & 0x7fu) << 7)) * 128.0f;
    bool top = (bits & 0x7cu) == 0x7cu;
    return f16_to_float(((bits & 255u) - (top ? 4u : 0u)) << 8) * (top ? 1.0f : 0.5f);
}

// The byte that holds an element, or for Q8_0 the start of its block.
FUNCTION Ptr byte_of(Ptr matrix, uint encoding, Wide index) {
    if (encoding == kEncodingQ8) return matrix + (index >> 5) * wide(34u);
    return matrix + (encoding >= kEncodingInt4 ? index >> 1 : index << (encoding == kF32 ? 2u :
        encoding < kEncodingInt8 ? 1u : 0u));
}

FUNCTION float strided_scale(StridedRow row, uint k) {
    float scale = as_float(load32(word_at(row.scales, k / row.scale_depth, row.scale_stride, 0u)));
    return row.scaled ? scale : 1.0f;
}

FUNCTION float strided_value(StridedRow row, uint encoding, uint k) {
    Wide index = row.start + wide(k) * wide(row.stride);
    Ptr at = byte_of(row.matrix, encoding, index);
    if (encoding == kEncodingQ8) return f16_to_float(load16(at)) * signed_byte(load8(at + (2u + to_uint(index) % 32u)),
        0u);
    uint bits = encoding == kF32 ? load32(at) : encoding < kEncodingInt8 ? load16(at) : load8(at);
    if (encoding >= kEncodingInt4 && (to_uint(index) % 2u == 0u) == (encoding == kEncodingInt4)) bits >>= 4;
    return decode_element(encoding, bits) * strided_scale(row, k);
}

// `a` is any kernel's arguments that describe a matrix. Where it has no scales, `readable` is read in their place.
#define OPEN_STRIDED(row, a, along_k, expert, index, readable) \
    row.matrix = a.matrix; \
    row.start = wide(expert) * ((wide(a.expert_stride_high) << 32) | wide(a.expert_stride_low)) + \
                wide(index) * wide(along_k ? a.stride : 1u); \
    row.stride = along_k ? 1u : a.stride; \
    row.scaled = given(a.table); \
    row.scales = word_at(word_at(row.scaled ? a.table : readable, expert, a.scale_expert_stride, 0u), \
                         (index) / a.scale_rows, a.scale_row_stride, 0u); \
    row.scale_depth = a.scale_depth; \
    row.scale_stride = a.scale_depth_stride
