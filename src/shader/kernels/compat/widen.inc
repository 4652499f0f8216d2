// The step Widen.
//
// Tile: a thread takes an element.
// Bound: by memory.
#include "elements.inc"
#include "strided_elements.inc"

#define Params WidenParams

FUNCTION void run(Params a, Shared s) {
    uint index = group_index() * kThreads + thread_index();
    if (index / a.columns >= a.rows) return;
    StridedRow row;
    OPEN_STRIDED(row, a, a.along_k != 0u, 0u, index / a.columns, a.readable);
    float value = strided_value(row, a.encoding, index % a.columns);
    store32(word_at(a.y, index / a.columns, a.y_stride, index % a.columns), as_uint(value));
}
