// When to avoid OpenMP, whose barrier waits a whole time slice for a worker that has no core.
//
// Avoiding it has a price too: while its workers spin on every core, the library's get none. So a passing stall
// is ignored, and a pause is never longer than the trouble has lasted so far. Lasting trouble is then probed ever more
// seldom, and brief trouble costs little more than its own time.
#pragma once

#include <algorithm>
#include <chrono>

namespace moeblas::impl {

class Backoff {
public:
    using Clock = std::chrono::steady_clock;

    bool is_over(Clock::time_point now) const { return now >= until_; }

    // Of a parallel region that has just ended: how long its caller worked, and how long it waited for others.
    void record(Clock::time_point now, Clock::duration worked, Clock::duration waited) {
        using namespace std::chrono_literals;
        constexpr int kRegionsToRecover = 16;
        if (waited < 1ms || waited < worked / 4) {
            if (smooth_regions_ < kRegionsToRecover) ++smooth_regions_;
            if (smooth_regions_ == kRegionsToRecover) lost_ = {};
            return;
        }
        if (lost_ == Clock::duration()) since_ = now - waited;
        lost_ += waited;
        smooth_regions_ = 0;
        if (lost_ > 20ms) until_ = now + std::min<Clock::duration>({now - since_, 20 * lost_, 3s});
    }

private:
    Clock::time_point since_, until_;
    Clock::duration lost_{};  // since the trouble began
    int smooth_regions_ = 0;
};

}  // namespace moeblas::impl
