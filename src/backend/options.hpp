// What a device is opened with: a moeblas_device_options, with its defaults filled in.
#pragma once

#include <string_view>

namespace moeblas::impl {

struct KernelChoice {
    std::string_view name;    // empty for the best that the device has
    std::string_view source;  // the option or the environment variable that gave the name, for messages
};

struct DeviceOptions {
    int threads;
    KernelChoice kernels;
    bool batch_dependent = false;
};

}  // namespace moeblas::impl
