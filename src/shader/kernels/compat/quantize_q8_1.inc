// The step QuantizeQ81.
//
// Tile: eight threads take a block, four values each.
// Bound: by memory.
#include "table.inc"
#include "prepared.inc"

#define Params QuantizeParams

// The planes must have the same bits everywhere, and a GPU's division may be off by two places. So where the operands,
// which are not negative, and the result are normal, this divides the significands as integers.
FUNCTION float divide_exactly(float dividend, float divisor) {
    uint a = as_uint(dividend);
    uint b = as_uint(divisor);
    uint smaller = (a & 0x7fffffu) < (b & 0x7fffffu) ? 1u : 0u;
    uint exponent = (a >> 23) - (b >> 23) + 127u - smaller;
    if ((a >> 23) - 1u >= 254u || (b >> 23) - 1u >= 254u || exponent - 1u >= 254u) return dividend / divisor;
    // 25 bits. A quotient of two floats is never a tie, so the last bit alone decides the rounding.
    uint quotient = to_uint((wide((a & 0x7fffffu) | 0x800000u) << (24u + smaller)) / wide((b & 0x7fffffu) | 0x800000u));
    return as_float(((exponent - 1u) << 23) + ((quotient + 1u) >> 1));
}

FUNCTION uint to_code(float value) {
    return (as_uint(value) & 0x7fffffffu) < 0x7f800000u ? to_uint(to_int(round_even(value))) & 255u : 0u;
}

FUNCTION void run(Params a, Shared s) {
    uint thread = thread_index();
    uint blocks = a.columns / 32u;
    uint block = group_index() * (kThreads / 8u) + thread / 8u;
    uint row = block / blocks;
    uint column = block % blocks * 32u + thread % 8u * 4u;
    bool used = row < ROWS_IN_USE(a);
    uint position = kAbsent;
    if (used) position = position_of(load_word(a.rows, row), a.dialect, a.tokens, a.top_k);
    float4 values = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    if (position != kAbsent) values = load_four(element_at(a.x, a.x_element, position / a.divisor, a.x_stride, column),
        a.x_element, 4u);

    WORD(s, thread) = largest_size(values);
    sync_group();
    uint largest = 0u;
    UNROLL for (uint i = 0u; i < 8u; ++i) largest = most(largest, WORD(s, (thread & ~7u) + i));
    values *= largest == 0u ? 0.0f : divide_exactly(127.0f, as_float(largest));
    uint codes = to_code(values.x) | (to_code(values.y) << 8) | (to_code(values.z) << 16) | (to_code(values.w) << 24);
    if (used) store32(word_at(a.codes, block, 8u, thread % 8u), codes);

    WORD(s, kThreads + thread) = as_uint(signed_byte(codes, 0u) + signed_byte(codes, 1u) + signed_byte(codes, 2u) +
        signed_byte(codes, 3u));
    sync_group();
    if (used && thread % 8u == 0u) {
        float sum = 0.0f;
        UNROLL for (uint i = 0u; i < 8u; ++i) sum += as_float(WORD(s, kThreads + thread + i));
        float scale = divide_exactly(as_float(largest), 127.0f);
        store16(a.scales + wide(block) * wide(2u), narrow(kF16, scale));
        store16(a.sums + wide(block) * wide(2u), narrow(kF16, scale * sum));
    }
}
