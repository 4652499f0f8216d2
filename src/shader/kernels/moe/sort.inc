// Groups pairs by expert, and cuts the groups into tiles. Given sorted positions, it only copies them and cuts.
//
// It is a counting sort in one dispatch. A group places one slice of the pairs:
//
//     count all pairs  -->  scan: each expert's first row  -->  add the counts of earlier slices  -->  place its own
//                           (group 0 writes the tiles)
//
// Every group does the counting for itself, in shared memory. That repeats work, but groups never wait for one another
// and nothing has to be cleared beforehand, and the sort is bound by latency, not by work.
#include "elements.inc"
#include "collective.inc"
#include "tile_list.inc"

#define Params SortParams

// Shared memory: two words for each thread, then one for each expert.
VALUE(kCountsAt, 2u * kThreads)

FUNCTION uint expert_at(Params a, uint pair, uint end) {
    if (pair >= end) return kAbsent;
    return EXPERT_OF(a, pair / a.top_k, pair % a.top_k);
}

FUNCTION void count_pairs(Params a, Shared s, uint end) {
    bool plain = given(a.ids) && !given(a.map) && a.ids_stride == a.top_k;
    ROLLED for (uint first = thread_index(); first < end; first += 8u * kThreads) {
        if (plain) {
            uint experts[8];
            UNROLL for (uint i = 0u; i < 8u; ++i) experts[i] = load_word(a.ids, least(first + i * kThreads, end - 1u));
            UNROLL for (uint i = 0u; i < 8u; ++i) {
                if (first + i * kThreads < end && experts[i] < a.experts) add_atomically(s, kCountsAt + experts[i], 1u);
            }
        } else {
            ROLLED for (uint i = 0u; i < 8u; ++i) {
                uint expert = expert_at(a, first + i * kThreads, end);
                if (expert != kAbsent) add_atomically(s, kCountsAt + expert, 1u);
            }
        }
    }
}

// Such a tile holds its row's position, so it is written when the row is placed.
FUNCTION bool has_row_tiles(Params a) { return a.tiles != 0u && a.tile_rows == 1u && !given(a.sorted); }

// Turns each expert's count into its first row. Group 0 writes the offsets and the tiles. Returns the number of rows.
FUNCTION uint lay_out_experts(Params a, Shared s) {
    uint each = ceil_div(a.experts, kThreads);
    uint begin = least(scan_index() * each, a.experts);
    uint end = least(begin + each, a.experts);
    uint2 own = make_uint2(0u, 0u);  // rows and tiles
    ROLLED for (uint expert = begin; expert < end; ++expert) {
        own += make_uint2(WORD(s, kCountsAt + expert), ceil_div(WORD(s, kCountsAt + expert), a.tile_rows));
    }
    uint2 next = scan(s, own);
    uint2 total = scan_total(s);
    bool writes_tiles = group_index() == 0u && a.tiles != 0u;
    bool writes_offsets = group_index() == 0u && given(a.offsets) && !given(a.sorted);
    ROLLED for (uint expert = begin; expert < end; ++expert) {
        uint rows = WORD(s, kCountsAt + expert);
        WORD(s, kCountsAt + expert) = next.x;
        if (writes_offsets) store_word(a.offsets, expert, next.x);
        uint tiled = writes_tiles && !has_row_tiles(a) ? rows : 0u;
        ROLLED for (uint row = 0u; row < tiled && next.y < a.tiles; row += a.tile_rows) {
            uint position = 0u;
            if (given(a.sorted)) position = load_word(a.sorted, next.x + row);
            store_tile(a.positions, next.y, expert, next.x + row, least(a.tile_rows, rows - row), position);
            next.y += 1u;
        }
        next.x += rows;
    }
    if (writes_offsets && thread_index() == 0u) store_word(a.offsets, a.experts, total.x);
    ROLLED for (uint tile = total.y + thread_index(); writes_tiles && tile < a.tiles; tile += kThreads) {
        store_tile(a.positions, tile, 0u, 0u, 0u, 0u);
    }
    return total.x;
}

// Only a caller's own sort must ascend within an expert: a product's bits do not depend on the order.
FUNCTION void place_pairs(Params a, Shared s, uint begin, uint end) {
    uint thread = thread_index();
    bool ascending = given(a.offsets);
    ROLLED for (uint first = begin; first < end; first += kThreads) {
        uint expert = expert_at(a, first + thread, end);
        WORD(s, thread) = expert;
        sync_group();
        uint row = 0u;
        if (ascending && expert != kAbsent) {
            row = WORD(s, kCountsAt + expert);
            for (uint other = 0u; other < thread; ++other) row += WORD(s, other) == expert ? 1u : 0u;
        }
        sync_group();
        if (expert != kAbsent) {
            uint claimed = add_atomically(s, kCountsAt + expert, 1u);
            store_word(a.positions, ascending ? row : claimed, first + thread);
            if (has_row_tiles(a)) store_tile(a.positions, claimed, expert, claimed, 1u, first + thread);
        }
    }
}

FUNCTION void run(Params a, Shared s) {
    uint thread = thread_index();
    bool sorted = given(a.sorted);
    ROLLED for (uint expert = thread; expert < a.experts; expert += kThreads) {
        uint count = 0u;
        if (sorted) count = load_word(a.offsets, expert + 1u) - load_word(a.offsets, expert);
        WORD(s, kCountsAt + expert) = count;
    }
    ROLLED for (uint pair = thread; given(a.presence) && pair < a.pairs; pair += kThreads) {
        store_for_group(word_at(a.presence, 0u, 0u, pair), ~0u);
    }
    sync_memory();
    count_pairs(a, s, sorted ? 0u : a.pairs);
    sync_group();
    uint rows = lay_out_experts(a, s);
    sync_group();

    ROLLED for (uint row = thread; sorted && row < rows; row += kThreads) {
        uint position = load_word(a.sorted, row);
        store_word(a.positions, row, position);
        if (given(a.presence)) store_for_group(word_at(a.presence, 0u, 0u, position), 0u);
    }
    uint begin = sorted ? 0u : least(group_index() * a.slice, a.pairs);
    count_pairs(a, s, begin);
    place_pairs(a, s, begin, sorted ? 0u : least(begin + a.slice, a.pairs));
}
