#pragma once

#include "compute/driver.hpp"
#include "vulkan/features.hpp"
#include "vulkan/queue.hpp"

namespace moeblas::impl::vulkan {

std::unique_ptr<compute::Driver> make_driver(Handles handles, Offer offer);

}  // namespace moeblas::impl::vulkan
