// The step WriteTable.
//
// Tile: a group writes one expert's blocks, after adding up for itself the blocks of those before it. All groups share
//   the clearing.
// Bound: by latency, and by memory where there is much to clear.
#include "table.inc"

#define Params WriteTableParams

FUNCTION uint pairs_of(Params a, uint expert) {
    return load_word(a.offsets, expert + 1u) - load_word(a.offsets, expert);
}

FUNCTION uint entry_of(Params a, uint position) {
    if (a.dialect == kTiles) return position == kAbsent ? NO_ROW : position;
    return position == kAbsent ? a.tokens | (a.top_k << 24) : (position / a.top_k) | ((position % a.top_k) << 24);
}

FUNCTION void write_row(Params a, uint row, uint expert, uint position) {
    store_word(a.rows, row, entry_of(a, position));
    float weight = position == kAbsent ? 0.0f : 1.0f;
    if (position != kAbsent && given(a.routing_weights)) {
        weight = load_float(a.routing_weights, position / a.top_k, a.routing_stride, position % a.top_k);
    }
    if (given(a.weights)) store_word(a.weights, row, as_uint(weight));
    if (row % a.block_rows != 0u) return;
    if (a.dialect == kTiles) store16(a.experts + wide(row / a.block_rows) * wide(2u), expert);
    if (a.dialect != kTiles) store_word(a.experts, row / a.block_rows, expert);
}

FUNCTION void run(Params a, Shared s) {
    uint thread = thread_index();
    uint expert = least(group_index(), a.expert_count - 1u);
    // Blocks, and unused experts: of all experts, and of those before this one.
    if (thread < 4u) WORD(s, thread) = 0u;
    sync_group();
    ROLLED for (uint other = thread; other < a.expert_count; other += kThreads) {
        uint blocks = ceil_div(pairs_of(a, other), a.block_rows);
        add_atomically(s, blocks == 0u ? 1u : 0u, most(blocks, 1u));
        if (other < expert) add_atomically(s, blocks == 0u ? 3u : 2u, most(blocks, 1u));
    }
    sync_group();
    uint pads = a.pad_unused != 0u && WORD(s, 0u) + WORD(s, 1u) <= a.capacity / a.block_rows ? 1u : 0u;
    uint total = WORD(s, 0u) + pads * WORD(s, 1u);
    if (group_index() == 0u && thread == 0u) store32(a.count, a.dialect == kTiles ? total : total * a.block_rows);

    uint first = (WORD(s, 2u) + pads * WORD(s, 3u)) * a.block_rows;
    uint pairs = pairs_of(a, expert);
    uint rows = group_index() < a.expert_count ? most(ceil_div(pairs, a.block_rows), pads) * a.block_rows : 0u;
    ROLLED for (uint row = thread; row < rows; row += kThreads) {
        uint position = kAbsent;
        if (row < pairs) position = load_word(a.positions, load_word(a.offsets, expert) + row);
        write_row(a, first + row, expert, position);
    }

    Wide halves = (wide(a.clear_high) << 32) | wide(a.clear_low);
    ROLLED for (Wide at = wide(group_index() * kThreads + thread); at < halves; at += wide(a.groups * kThreads)) {
        store16(a.clear + at * wide(2u), 0u);
    }
}
