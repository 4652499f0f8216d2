// The step ReadTable.
//
// Tile: a group finds the rows of one slice of the pairs. It reads the whole table for that, so groups never wait for
//   one another and nothing has to be cleared beforehand. There are only so many groups, so the work is linear.
// Bound: by latency.
#include "table.inc"

#define Params ReadTableParams

VALUE(kBatch, 8)  // rows that a thread has in flight

FUNCTION uint expert_of_row(Params a, uint row) {
    if (a.dialect == kTiles) return load16(a.experts + wide(row / kTableTileRows) * wide(2u));
    return load_word(a.experts, row / a.block_rows);
}

// Each pair's last row plus one lies in shared memory, or where the slice is too long for that, in its sorted row.
FUNCTION Ptr last_row_at(Params a, uint pair) { return word_at(a.sorted_rows, group_index(), a.slice, pair); }

FUNCTION void run(Params a, Shared s) {
    uint begin = least(group_index() * a.slice, a.tokens * a.top_k);
    uint pairs = least(a.slice, a.tokens * a.top_k - begin);
    uint rows = ROWS_IN_USE(a);
    bool fits = a.slice <= kWordCount;
    for (uint pair = thread_index(); pair < pairs; pair += kThreads) {
        if (fits) WORD(s, pair) = 0u;
        if (!fits) store_for_group(last_row_at(a, pair), 0u);
    }
    sync_memory();
    // The loads go as far as the capacity, so that they need not wait for the count.
    ROLLED for (uint first = thread_index(); first < a.capacity; first += kBatch * kThreads) {
        uint entries[kBatch];
        uint experts[kBatch];
        UNROLL for (uint i = 0u; i < kBatch; ++i) {
            uint row = least(first + i * kThreads, a.capacity - 1u);
            entries[i] = load_word(a.rows, row);
            experts[i] = expert_of_row(a, row);
        }
        UNROLL for (uint i = 0u; i < kBatch; ++i) {
            uint row = first + i * kThreads;
            uint pair = position_of(entries[i], a.dialect, a.tokens, a.top_k) - begin;
            if (row >= rows || pair >= pairs || experts[i] >= a.expert_count) continue;
            if (fits) raise_atomically(s, pair, row + 1u);
            if (!fits) raise_for_group(last_row_at(a, pair), row + 1u);
        }
        if (first + kBatch * kThreads >= rows) break;
    }
    sync_memory();
    for (uint pair = thread_index(); pair < pairs; pair += kThreads) {
        uint row = (fits ? WORD(s, pair) : load_for_group(last_row_at(a, pair))) - 1u;
        uint expert = expert_of_row(a, row != NO_ROW ? row : 0u);
        store_for_group(last_row_at(a, pair), row);
        store_word(a.ids, begin + pair, row != NO_ROW ? expert : NO_ROW);
    }
}
