// The back ends' entry points. Those of a GPU are defined only if it was built, which MOEBLAS_WITH_<NAME> tells the
// registry in api/devices.cpp.
#pragma once

#include "backend/device.hpp"
#include "backend/options.hpp"
#include "moeblas/interop.h"

namespace moeblas::impl {

struct Backend {
    std::vector<DeviceInfo> (*list)(const DeviceOptions& options);  // empty where there is no driver
    std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
};

Backend cpu_backend();
Backend cuda_backend();
Backend vulkan_backend();
Backend opencl_backend();

std::unique_ptr<Device> adopt_vulkan(const moeblas_vulkan_context& context, const DeviceOptions& options);
std::unique_ptr<Device> adopt_opencl(void* queue, const DeviceOptions& options);

}  // namespace moeblas::impl
