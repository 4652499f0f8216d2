// The step Scatter.
//
// Tile: a thread takes an element of y.
// Bound: by memory.
#include "compat_interface.inc"
#include "elements.inc"

#define Params ScatterParams

FUNCTION void run(Params a, Shared s) {
    uint index = group_index() * kThreads + thread_index();
    uint row = index / a.columns;
    uint column = index % a.columns;
    if (row >= a.rows) return;
    bool present = false;
    float sum = 0.0f;
    ROLLED for (uint pair = row * a.slots; pair < (row + 1u) * a.slots; ++pair) {
        uint sorted = load_word(a.sorted_rows, pair);
        if (to_int(sorted) < 0) continue;
        float part = load_float(a.parts, pair, a.parts_stride, column);
        float weight = 1.0f;
        if (given(a.weights)) weight = load_float(a.weights, 0u, 0u, sorted);
        sum = a.combine != 0u ? fused(weight, part, sum) : part;
        present = true;
    }
    if (!present) return;
    Ptr at = element_at(element_at(a.y, a.y_element, row, a.y_stride, 0u), a.y_element, column, a.column_stride, 0u);
    store_element(at, a.y_element, a.combine != 0u ? sum + load_element(at, a.y_element) : sum);
}
