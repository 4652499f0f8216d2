#pragma once

#include "shader/runtime/driver.hpp"
#include "shader/vulkan/features.hpp"
#include "shader/vulkan/queue.hpp"

namespace moeblas::impl::vulkan {

std::unique_ptr<shader::Driver> make_driver(Handles handles, Offer offer);

}  // namespace moeblas::impl::vulkan
