#include "cpu/gemm/scheduler.hpp"

#include <algorithm>

#include "cpu/gemm/macro_kernel.hpp"

namespace moeblas::impl::cpu {

Scheduler::Scheduler(const int32_t* offsets, int32_t experts, int64_t panels, bool banded, int threads, Run* room,
                     int32_t least_matrix_pairs, int32_t matrix_batch)
    : runs_(room),
      runs_end_(room),
      panels_(panels),
      band_panels_(banded ? kBandPanels : panels),
      bands_(ceil_div(panels, band_panels_)),
      threads_(threads) {
    int64_t total = 0;
    for (int32_t expert = 0; expert < experts; ++expert) {
        const int32_t pairs = offsets[expert + 1] - offsets[expert];
        if (pairs == 0) continue;
        const int32_t batch = pairs >= least_matrix_pairs ? matrix_batch : kBatchTokens;
        *runs_end_++ = {expert, offsets[expert], pairs, static_cast<int32_t>(ceil_div(int64_t{pairs}, batch))};
        total += panel_cost(pairs) * panels;
    }

    // Large items reuse their inputs, and small ones end together. So they shrink towards the end, where that is known.
    constexpr int kMostPanels = 8;
    int64_t remaining = total;
    for (Run* run = runs_; run != runs_end_; ++run) {
        remaining -= panel_cost(run->pairs) * panels;
        // A matrix unit is so fast that it waits for the inputs of each new item, so its items are larger.
        const int size = run->pairs >= least_matrix_pairs ? 4 : 1;
        const int64_t target = ((banded ? 0 : remaining / 4) + size * total / 32) / threads;
        const int64_t cost = panel_cost(run->pairs / run->batches);
        run->grain = banded ? std::min(size * kMostPanels, kBandPanels) : size * kMostPanels;
        while (run->grain > 1 && run->grain * cost > target) run->grain /= 2;
        run->first_item = items_per_band_;
        items_per_band_ += ceil_div(std::min(band_panels_, panels), run->grain) * run->batches;
    }
}

WorkTile Scheduler::operator[](int64_t index) const {
    if (index >= size()) return {};
    const int64_t in_band = index % items_per_band_;
    const Run& run =
        *(std::partition_point(runs_, runs_end_, [&](const Run& run) { return run.first_item <= in_band; }) - 1);
    // Neighbouring items share their panels, so that an expert's weights come from memory once.
    const int64_t batch = (in_band - run.first_item) % run.batches;
    const int64_t panel = index / items_per_band_ * band_panels_ + (in_band - run.first_item) / run.batches * run.grain;
    const auto first = static_cast<int32_t>(batch * run.pairs / run.batches);
    const auto end = static_cast<int32_t>((batch + 1) * run.pairs / run.batches);
    return {run.expert, run.first_pair + first, end - first,
            static_cast<int32_t>(std::clamp<int64_t>(panels_ - panel, 0, run.grain)), panel};
}

}  // namespace moeblas::impl::cpu
