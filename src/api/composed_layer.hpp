#pragma once

#include "backend/device.hpp"

namespace moeblas::impl {

// The layer for a back end that does not fuse it, made of that back end's own operations.
std::unique_ptr<Plan<LayerCall>> compose_layer(Device& device, const LayerProblem& problem,
                                               std::unique_ptr<Plan<MoeCall>> routed);

}  // namespace moeblas::impl
