// A RowTable of backend/compat/operands.hpp. `a` is any kernel's arguments that describe one.
#include "compat_interface.inc"
#include "elements.inc"

VALUE(kTiles, 0)
#define NO_ROW 0xffffffffu

#define ROWS_IN_USE(a) rows_in_use(load32(a.count), a.dialect, a.block_rows, a.capacity)
FUNCTION uint rows_in_use(uint counted, uint dialect, uint block_rows, uint capacity) {
    if (to_int(counted) < 0) return 0u;
    return least(dialect == kTiles ? least(counted, ceil_div(capacity, block_rows)) * block_rows : counted, capacity);
}

// kAbsent for padding.
FUNCTION uint position_of(uint entry, uint dialect, uint tokens, uint top_k) {
    if (dialect == kTiles) return entry < tokens * top_k ? entry : kAbsent;
    uint token = entry & 0xffffffu;
    return token < tokens && entry >> 24 < top_k ? token * top_k + (entry >> 24) : kAbsent;
}
