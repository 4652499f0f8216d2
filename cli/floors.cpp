#include "floors.hpp"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <system_error>
#include <thread>
#include <utility>

#include "text.hpp"

namespace moeblas::cli {
namespace {

constexpr int kMostMeasurements = 4;

// Of the time that they want, how much this many spinning threads get.
double share_of_cores(int32_t threads) {
    using Clock = std::chrono::steady_clock;
    const std::clock_t used = std::clock();
    const Clock::time_point start = Clock::now();
    const auto spin = [&] {
        while (Clock::now() < start + std::chrono::milliseconds(25)) {
        }
    };
    {
        std::vector<std::jthread> others;
        try {
            while (std::ssize(others) + 1 < threads) others.emplace_back(spin);
        } catch (const std::system_error&) {
            return 0;
        }
        spin();
    }
    const double wanted = threads * std::chrono::duration<double>(Clock::now() - start).count();
    return static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC / wanted;
}

double floor_seconds(const Timing& timing, const moeblas_ceilings& ceilings) {
    return std::max(timing.bytes / ceilings.bytes_per_second, timing.operations / ceilings.operations_per_second);
}

}  // namespace

Floors::Floors(const Target& target) : target_(target), was_busy_(cores_are_taken()) { measure(); }

Floor Floors::under(const Timing& timing) {
    const bool was_busy = std::exchange(was_busy_, cores_are_taken());
    const bool disturbed = was_busy || was_busy_;
    // Work that this system does not see, such as another virtual machine's, shows only by ceilings that are too low.
    const auto beats_floor = [&] {
        return target_.is_cpu() && timing.cold && timing.median_seconds < floor_seconds(timing, ceilings_);
    };
    if (!disturbed && (!ceilings_are_sure_ || beats_floor()) && measurements_ < kMostMeasurements) {
        show_progress("measuring the device's ceilings again");
        measure();
    }
    return {floor_seconds(timing, ceilings_), ceilings_, disturbed || !ceilings_are_sure_ || beats_floor()};
}

void Floors::measure() {
    const moeblas_ceilings now = target_.device.measure_ceilings();
    ceilings_.bytes_per_second = std::max(ceilings_.bytes_per_second, now.bytes_per_second);
    ceilings_.operations_per_second = std::max(ceilings_.operations_per_second, now.operations_per_second);
    ++measurements_;
    const bool was_busy = std::exchange(was_busy_, cores_are_taken());
    ceilings_are_sure_ |= !was_busy && !was_busy_;
}

// Twice, since new threads sometimes share a core for a moment even on an idle machine.
bool Floors::cores_are_taken() const {
    const auto taken = [&] { return share_of_cores(target_.info.threads) < 0.8; };
    return target_.is_cpu() && taken() && taken();
}

}  // namespace moeblas::cli
