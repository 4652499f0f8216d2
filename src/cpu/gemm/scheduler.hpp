// Cuts one GEMM of every expert into work tiles, which threads then take in order from one counter. How the work is cut
// changes no result.
//
//                  panels ->
//     expert 3    [    0    ][    2    ]     more pairs than a batch: neighbouring tiles share their weights
//                 [    1    ][    3    ]
//     expert 7    [  4 ][  5 ][  6 ][  7 ]
//     expert 9    [8][9][.][.][.][.][.][.]   tiles shrink towards the end, so that threads finish together
//
// Nothing is assigned to a thread beforehand, so a slow or absent core just takes fewer tiles. A tile is computed from
// its index, so there is no list to build.
#pragma once

#include <cstdint>

namespace moeblas::impl::cpu {

// A combine waits for this many panels of each of a token's experts.
inline constexpr int kBandPanels = 16;

// Some sorted pairs of one expert, times some of its panels.
struct WorkTile {
    int32_t expert = 0, first_pair = 0, pairs = 0;
    int32_t panels = 0;  // 0: nothing to do
    int64_t first_panel = 0;
};

class Scheduler {
public:
    // An expert that has pairs.
    struct Run {
        int32_t expert, first_pair, pairs;
        int32_t batches;  // of pairs
        int32_t grain;    // panels an item
        int64_t first_item;
    };

    // `room` holds a Run for each expert that has pairs. With `banded`, all experts finish a band of panels before any
    // starts the next, so that partial results are combined while a cache still holds them. A matrix unit takes the
    // experts that have `least_matrix_pairs`, in batches of up to `matrix_batch`.
    Scheduler(const int32_t* offsets, int32_t experts, int64_t panels, bool banded, int threads, Run* room,
              int32_t least_matrix_pairs = INT32_MAX, int32_t matrix_batch = 0);

    int64_t size() const { return items_per_band_ * bands_; }
    WorkTile operator[](int64_t index) const;

    // Whether a thread that holds this item may already take its next, in order to prefetch across the two. Near the
    // end it may not, or it would sit on work while others idle.
    bool may_look_ahead(int64_t index) const { return index + 4 * int64_t{threads_} < size(); }

    // So many tokens take as long as their weights take to arrive.
    static constexpr int64_t kFewPairs = 5;
    // The time of one panel, in tokens.
    static int64_t panel_cost(int64_t pairs) { return 1 + (pairs > kFewPairs ? pairs : kFewPairs); }

private:
    Run *runs_, *runs_end_;
    int64_t panels_, band_panels_, bands_, items_per_band_ = 0;
    int threads_;
};

}  // namespace moeblas::impl::cpu
