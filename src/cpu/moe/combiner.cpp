#include "cpu/moe/combiner.hpp"

#include <algorithm>
#include <atomic>

#include "cpu/gemm/inputs.hpp"

namespace moeblas::impl::cpu {
namespace {

constexpr int64_t kBandColumns = kBandPanels * kPanelRows;

}  // namespace

Combiner::Combiner(const Kernels& kernels, int64_t tokens, int32_t top_k, int64_t columns,
                   WorkspaceAllocator& allocator)
    : kernels_(&kernels),
      tokens_(tokens),
      top_k_(top_k),
      columns_(columns),
      band_columns_(std::min(kBandColumns, round_up(columns, kPanelRows))),
      bands_(ceil_div(columns, kBandColumns)),
      partials_(allocator.take<float>(bands_ * tokens * top_k * band_columns_)),
      countdowns_(allocator.take<Countdown>(bands_ * tokens)) {}

void Combiner::start(int64_t token) const {
    const uint8_t* present = operands_.present + token * top_k_;
    const int64_t pairs = std::count(present, present + top_k_, 1);
    for (int64_t band = 0; band < bands_; ++band) {
        const int64_t panels = ceil_div(std::min(kBandColumns, columns_ - band * kBandColumns), kPanelRows);
        countdowns_[band * tokens_ + token].panels = static_cast<int32_t>(pairs * panels);
        if (pairs == 0) finish(token, band);
    }
}

void Combiner::deliver(int64_t position, int64_t first_panel, int panels) const {
    const int64_t token = position / top_k_;
    const int64_t band = first_panel / kBandPanels;
    const std::atomic_ref countdown(countdowns_[band * tokens_ + token].panels);
    if (countdown.fetch_sub(panels, std::memory_order_acq_rel) == panels) finish(token, band);
}

void Combiner::finish(int64_t token, int64_t band) const {
    const auto& [present, weights, addend, y] = operands_;
    const int64_t column = band * kBandColumns;
    const auto count = static_cast<int>(std::min(kBandColumns, columns_ - column));
    // The earlier results have left this core's caches, and come back much sooner if all are asked for at once.
    for (int64_t position = token * top_k_; position < (token + 1) * top_k_; ++position) {
        const float* results = partial(position, band * kBandPanels);
        for (int64_t at = 0; present[position] != 0 && at < band_columns_; at += kCacheLine / sizeof(float))
            __builtin_prefetch(results + at);
    }
    alignas(kCacheLine) float sums[kBandColumns] = {};
    for (int64_t slot = 0; slot < top_k_; ++slot) {
        const int64_t position = token * top_k_ + slot;
        if (present[position] == 0) continue;
        const float weight = weights ? weights.row<const float>(token)[slot] : 1.0F;
        kernels_->add(weight, partial(position, band * kBandPanels), Element::kF32, count, sums);
    }
    if (addend) kernels_->add(1.0F, element_at(addend, token, column), addend.element, count, sums);
    kernels_->store(sums, count, y.element, element_at(y, token, column));
}

}  // namespace moeblas::impl::cpu
