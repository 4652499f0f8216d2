// Several GEMMs of one input, for a back end that gains by running them together. Its GEMM plans then derive from this.
#pragma once

#include "backend/device.hpp"

namespace moeblas::impl {

struct PlannedGemm {
    const Plan<GemmCall>* plan;
    GemmCall call;
};

class JointGemms {
public:
    virtual ~JointGemms() = default;
    // All are of this plan's device and have the same x, and no output overlaps another. The workspace suits each.
    // False, with nothing done, if these have too little in common.
    virtual bool run_together(std::span<const PlannedGemm> gemms, Address workspace, Stream stream) const = 0;
};

}  // namespace moeblas::impl
