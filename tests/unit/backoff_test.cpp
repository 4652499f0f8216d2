// When the library leaves an OpenMP team, on a simulated clock.
#include "os/backoff.hpp"

#include <gtest/gtest.h>

namespace moeblas::impl {
namespace {

using namespace std::chrono_literals;
using Duration = Backoff::Clock::duration;

struct Simulation {
    Backoff backoff;
    Backoff::Clock::time_point now;
    Duration stalled{}, avoided{};

    // Regions of 0.1 ms, of which every `period`th stalls for `stall` if it runs on OpenMP.
    void run(Duration length, Duration stall = {}, int period = 1) {
        const auto end = now + length;
        for (int region = 0; now < end;) {
            const bool avoids = !backoff.is_over(now);
            const Duration waited = !avoids && region++ % period == 0 ? stall : Duration();
            now += 100us + waited;
            stalled += waited;
            if (avoids) avoided += 100us;
            if (!avoids) backoff.record(now, 100us, waited);
        }
    }
};

TEST(Backoff, IgnoresRareStalls) {
    Simulation simulation;
    simulation.run(2s, 8ms, 100);
    EXPECT_EQ(simulation.avoided, 0s);
}

TEST(Backoff, EndsSoonAfterBriefTrouble) {
    for (const Duration trouble : {30ms, 100ms, 700ms}) {
        Simulation simulation;
        simulation.run(trouble, 4ms);
        EXPECT_GT(simulation.avoided, 0s);
        simulation.run(trouble);
        EXPECT_TRUE(simulation.backoff.is_over(simulation.now));
    }
}

TEST(Backoff, LosesLittleToLastingTrouble) {
    for (const int period : {1, 5}) {
        Simulation simulation;
        simulation.run(20s, 4ms, period);
        EXPECT_LT(simulation.stalled, 200ms);
        simulation.run(3s);
        EXPECT_TRUE(simulation.backoff.is_over(simulation.now));
    }
}

}  // namespace
}  // namespace moeblas::impl
