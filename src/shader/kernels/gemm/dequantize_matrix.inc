// Decodes packed weights into a plain matrix.
//
// Tile: a thread takes one channel's block.
// Bound: by its stores, which are 32 rows apart across a warp.
#include "elements.inc"
#include "prepared.inc"
#include "dequantize.inc"

#define Params DequantizeParams

FUNCTION void run(Params a, Shared s) {
    uint blocks = ceil_div(a.columns, 32u);
    uint index = group_index() * (kThreads / 32u) + thread_index() / 32u;
    uint lane = thread_index() % 32u;
    uint block = index % blocks;
    uint strip = a.first_strip + index / blocks;
    uint strips = ceil_div(a.n, 32u);
    uint channel = strip % strips * 32u + lane;
    if (index / blocks >= a.strips || channel >= a.n) return;

    Operand w = dequantize(load_record(strip_at(a.weights, index / blocks, blocks), block, lane), lane, a.codebook);
    Ptr expert = a.y + wide(strip / strips) * wide(a.n) * wide(a.y_stride) * wide(element_bytes(a.y_element));
    ROLLED for (uint column = 32u * block; column < least(32u * block + 32u, a.columns); column += 4u) {
        store_four(element_at(expert, a.y_element, channel, a.y_stride, column), a.y_element, a.columns - column,
                   as_floats(w.quads[0]));
        UNROLL for (uint i = 1u; i < 8u; ++i) w.quads[i - 1u] = w.quads[i];  // registers cannot be indexed
    }
}
