// Timing by graph replay, and the GPU's ceilings.
#pragma once

#include "backend/device.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

void time_replays(const DeviceContext& device, const std::function<void(Stream)>& work, std::span<double> seconds);
Ceilings find_ceilings(const DeviceContext& device);

}  // namespace moeblas::impl::cuda
