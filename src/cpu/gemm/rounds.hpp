// What to prefetch for kernels that wait for memory.
//
// One core reads four distant runs of memory up to a third faster than one run, since its own prefetchers then follow
// all four. A kernel consumes its weights in one run. So they are cut into rounds, and while it multiplies one round,
// it prefetches the next as four streams, each a quarter of that round:
//
//     multiplied    | chunk 0 | chunk 1 | chunk 2 | chunk 3 |
//     prefetched                                            | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 |
//
// A round is a few whole panels, or a few chunks of a long packed one.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {

class Rounds {
public:
    // For a product of `panels` panels. Borrowed weights start slowly where nothing was prefetched, so a round of
    // theirs is as short as it can be.
    Rounds(const CpuWeights& weights, int panels) {
        const auto fit = static_cast<uint64_t>(kMostBytes / std::max<int64_t>(weights.memory(0, 0, 0).bytes, 1));
        const auto in_panel = static_cast<uint64_t>(weights.chunks());
        if (!weights.borrowed()) panels_ = std::bit_floor(std::clamp<uint64_t>(fit / in_panel, 1, panels));
        chunks_ = weights.borrowed() || fit >= in_panel ? std::bit_ceil(in_panel) : std::bit_floor(fit);
        lead_ = panels_ * std::min(chunks_, weights.chunks());
    }

    // How many chunks ahead to prefetch.
    int64_t lead() const { return lead_; }

    // Turns the pace of one stream through a quarter of this chunk's memory into that of four through its round.
    Prefetch spread(const Prefetch& quarter, const CpuWeights& weights, int64_t expert, int64_t panel, int64_t chunk) {
        if (quarter.next < start_ || quarter.next >= end_) {
            const int64_t first_panel = panel & -panels_, first_chunk = chunk & -chunks_;
            const Span last = weights.memory(expert, std::min(first_panel + panels_, weights.panels()) - 1,
                                             std::min(first_chunk + chunks_, weights.chunks()) - 1);
            start_ = weights.memory(expert, first_panel, first_chunk).data;
            end_ = last.data + last.bytes;
        }
        const int64_t stride = (end_ - start_) / kStreams;
        if (stride < kLeastStreamBytes) return in_one_run(quarter);
        return {start_ + (quarter.next - start_) / kStreams, quarter.advance, quarter.step_bytes, stride};
    }

    // The same for streams that take turns, line by line.
    static Prefetch in_one_run(const Prefetch& quarter) {
        return {quarter.next, kStreams * quarter.advance, kStreams * quarter.step_bytes, quarter.advance};
    }

private:
    // Two rounds fit any level 2 cache. Streams that are shorter than the least are slower than one run.
    static constexpr int64_t kMostBytes = 80 << 10, kLeastStreamBytes = 6 << 10;
    static_assert(kMostBytes >= kMaxChunkBytes);

    int64_t panels_ = 1, chunks_, lead_;  // the first two are powers of two
    const std::byte *start_ = nullptr, *end_ = nullptr;
};

}  // namespace moeblas::impl::cpu
