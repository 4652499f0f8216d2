#include "offload/residency.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace moeblas::impl::offload {

Residency::Residency(int32_t entries, int32_t slots) : entries_(entries), occupants_(slots, -1) {
    victims_.reserve(slots);
    changed_.reserve(entries);
}

void Residency::learn(int32_t first, std::span<const uint32_t> uses, int32_t top_k) {
    const std::span entries = std::span(entries_).subspan(first, uses.size());
    float tokens = 0;
    for (size_t at = 0; at < uses.size(); ++at) tokens += static_cast<float>(uses[at] - entries[at].uses);
    tokens /= static_cast<float>(top_k);
    if (tokens == 0) return;
    const float kept = std::exp2(-tokens / kHalfLife);
    for (size_t at = 0; at < uses.size(); ++at) {
        Entry& entry = entries[at];
        const auto fresh = static_cast<float>(uses[at] - std::exchange(entry.uses, uses[at]));
        // The floor keeps the arithmetic clear of subnormal numbers.
        entry.rate = std::max(kept * entry.rate + (1 - kept) * fresh / tokens, 1e-12F);
    }
}

void Residency::rank_victims(size_t count) {
    victims_.clear();
    for (int32_t slot = 0; const int32_t entry : occupants_) {
        if (entry < 0 || (entries_[entry].state == State::kResident && entries_[entry].held_in != round_))
            victims_.emplace_back(entry < 0 ? -1 : entries_[entry].rate, slot);
        ++slot;
    }
    count = std::min(count, victims_.size());
    std::ranges::nth_element(victims_, victims_.begin() + static_cast<ptrdiff_t>(count));
    victims_.resize(count);
    std::ranges::sort(victims_, std::greater());
}

std::optional<int32_t> Residency::admit(int32_t entry, bool needed) {
    constexpr float kTwoUses = 2 * std::numbers::ln2_v<float> / kHalfLife;
    for (; !victims_.empty(); victims_.pop_back()) {
        const int32_t slot = victims_.back().second;
        if (const int32_t victim = occupants_[slot]; victim >= 0) {
            if (entries_[victim].held_in == round_) continue;
            if (!needed && entries_[entry].rate < entries_[victim].rate + kTwoUses) return std::nullopt;
            entries_[victim].state = State::kAbsent;
            note_change(victim);
        }
        victims_.pop_back();
        occupants_[slot] = entry;
        entries_[entry].slot = slot;
        entries_[entry].state = State::kArriving;
        return slot;
    }
    return std::nullopt;
}

void Residency::arrive(int32_t entry, bool succeeded) {
    entries_[entry].state = succeeded ? State::kResident : State::kAbsent;
    if (succeeded) return note_change(entry);
    occupants_[entries_[entry].slot] = -1;
}

void Residency::note_change(int32_t entry) {
    if (!std::exchange(entries_[entry].has_changed, true)) changed_.push_back(entry);
}

}  // namespace moeblas::impl::offload
