// The small kernels around the GEMMs and their arguments, under the rules of ../params.hpp.
#pragma once

#include "cuda/kernels/params.hpp"

namespace moeblas::impl::cuda {

// ---- Sorting and routing

inline constexpr int kSortThreads = 1024;

struct Sort {
    ExpertIds ids;
    int32_t pairs, experts;
    Divisor top_k;
    int32_t slice;  // pairs a block places; one more block writes the offsets or the tiles
    int32_t* positions;
    int32_t* offsets;  // given, the order within an expert is ascending; null, it is arbitrary and `list` is made
    TileList list;
};
Kernel<Sort> sort_kernel();

// Makes the list from a caller's tables.
struct ListTiles {
    const int32_t* offsets;
    const int32_t* positions;
    int32_t pairs, experts;
    TileList list;
    int32_t* presence;  // by position: 0, or -1 for an absent pair; may be null
};
Kernel<ListTiles> list_tiles_kernel();

struct Route {
    Router router;
    View logits, selection_bias, expert_scale, ids, weights;
};
Kernel<Route> route_kernel();  // a warp a token, with a float of shared memory for each expert and group

// ---- Whole rows

inline constexpr int kRowThreads = 256;
inline constexpr int kRowSpan = kRowThreads * 8;  // columns a block

struct Convert {
    View from, to;
    int32_t columns;
};
Kernel<Convert> convert_kernel();

// to[position][k] = from[token][order[expert][k]]
struct Reorder {
    View from, to, order;
    ExpertIds ids;
    int32_t columns, experts;
    Divisor top_k;
};
Kernel<Reorder> reorder_kernel();

struct Quantize {
    View from;
    std::byte* to;
    float* scales;
    int32_t rows, columns;
    int32_t stride;       // of `to`: whole stages
    int32_t row_threads;  // 32 or kRowThreads
};
Kernel<Quantize> quantize_kernel();

struct Combine {
    View parts;  // by position; rows are 16-byte aligned and padded to 8 values
    ExpertIds ids;
    View weights, addend, y;
    int32_t columns, top_k, experts;
};
Kernel<Combine> combine_kernel();

}  // namespace moeblas::impl::cuda
