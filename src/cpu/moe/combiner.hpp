// Sums each token's experts in slot order, with no barrier. Threads leave their results here, and whoever brings a
// token's last result in a band of columns adds them all up.
#pragma once

#include "backend/workspace.hpp"
#include "cpu/gemm/scheduler.hpp"
#include "cpu/kernels.hpp"

namespace moeblas::impl::cpu {

class Combiner {
public:
    Combiner() = default;
    Combiner(const Kernels& kernels, int64_t tokens, int32_t top_k, int64_t columns, WorkspaceAllocator& allocator);

    struct Operands {
        const uint8_t* present;   // for each pair
        View weights, addend, y;  // the first two may be left out
    };
    void bind(const Operands& operands) { operands_ = operands; }

    // Must come before the token's results, and after the last read of anything that y overlaps. A token with no
    // experts here is finished at once.
    void start(int64_t token) const;

    // Where a pair's results go, from a panel to the end of its band.
    float* partial(int64_t position, int64_t panel) const {
        return partials_ + (panel / kBandPanels * tokens_ * top_k_ + position) * band_columns_ +
               panel % kBandPanels * kPanelRows;
    }
    // Reports that `panels` panels of a pair, all in one band, are written.
    void deliver(int64_t position, int64_t first_panel, int panels) const;

private:
    // On a line of its own, since threads that meet different tokens should not meet here.
    struct alignas(kCacheLine) Countdown {
        int32_t panels;
    };

    void finish(int64_t token, int64_t band) const;

    const Kernels* kernels_ = nullptr;
    int64_t tokens_ = 0, top_k_ = 0, columns_ = 0, band_columns_ = 0, bands_ = 0;
    float* partials_ = nullptr;        // [band][pair][column]
    Countdown* countdowns_ = nullptr;  // [band][token]
    Operands operands_{};
};

}  // namespace moeblas::impl::cpu
