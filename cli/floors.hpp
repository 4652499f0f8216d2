// The least time that the hardware allows a row of the benchmark, and whether the machine was quiet enough to tell.
#pragma once

#include "timing.hpp"

namespace moeblas::cli {

struct Floor {
    double seconds;
    moeblas_ceilings ceilings;
    bool busy;  // other work disturbed the row or the ceilings. Only a CPU is checked for that
};

class Floors {
public:
    // Measures the ceilings.
    explicit Floors(const Target& target);

    // For a row that has just been timed. May measure the ceilings again, and they only ever rise.
    Floor under(const Timing& timing);

private:
    void measure();
    bool cores_are_taken() const;

    const Target& target_;
    moeblas_ceilings ceilings_{};
    int measurements_ = 0;
    bool was_busy_, ceilings_are_sure_ = false;
};

}  // namespace moeblas::cli
