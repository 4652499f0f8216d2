// Which experts have slots on the card, and which deserve them. All layers share the slots.
//
// An expert's rate is the share of recent tokens that chose it: a count that halves every kHalfLife tokens. Evicting by
// rate keeps hitting where a cache that evicts by age collapses, which is below one token's worth of experts.
//
//     absent --admit--> arriving --arrive--> resident --evicted by another's admit--> absent
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace moeblas::impl::offload {

class Residency {
public:
    enum class State : uint8_t { kAbsent, kArriving, kResident };
    struct Entry {
        float rate = 0;
        uint32_t uses = 0;
        int32_t slot = -1;
        State state = State::kAbsent;
        bool has_changed = false;
        uint64_t held_in = 0;  // the last round in which it could not be evicted
    };
    static constexpr float kHalfLife = 128;

    Residency(int32_t entries, int32_t slots);

    const Entry& operator[](int32_t entry) const { return entries_[entry]; }

    // `uses` are the running totals of one layer's entries, from `first` on. They may wrap around.
    void learn(int32_t first, std::span<const uint32_t> uses, int32_t top_k);
    // Finds the `count` slots that are least worth keeping. Only those are given out until the next call.
    void rank_victims(size_t count);

    // An entry that is held keeps its slot until the next round starts.
    void start_round() { ++round_; }
    void hold(int32_t entry) { entries_[entry].held_in = round_; }

    // Gives an absent entry the least worthy slot. Unless it is `needed`, only if it is clearly busier than the expert
    // there, so that near equals do not chase each other out.
    std::optional<int32_t> admit(int32_t entry, bool needed);
    void arrive(int32_t entry, bool succeeded);

    // Calls visit(entry) once for each that has become resident, or stopped being so, since the last call.
    template <class Visit>
    void take_changes(const Visit& visit) {
        for (const int32_t entry : changed_) {
            entries_[entry].has_changed = false;
            visit(entry);
        }
        changed_.clear();
    }

private:
    void note_change(int32_t entry);

    std::vector<Entry> entries_;
    std::vector<int32_t> occupants_;                  // by slot: an entry, or -1
    std::vector<std::pair<float, int32_t>> victims_;  // a rate and a slot, with the least worthy last
    std::vector<int32_t> changed_;
    uint64_t round_ = 1;
};

}  // namespace moeblas::impl::offload
