// What the C interface's opaque pointers point to, and what all of its hot calls have in common.
#pragma once

#include <memory>
#include <string>

#include "api/operands.hpp"
#include "backend/device.hpp"
#include "formats/stored.hpp"
#include "moeblas/measure.h"

namespace moeblas::impl {

struct OpenDevice {
    std::unique_ptr<Device> backend;
    DeviceInfo info;
    AddressSpace memory = info.addresses == Addresses::kHandles ? AddressSpace::handles() : AddressSpace::pointers();

    // It can read host memory, and its streams are moeblas_threads.
    bool is_host() const { return info.addresses == Addresses::kHostPointers; }
};

// Comes first in whatever holds it, so that the device is destroyed last.
using DeviceRef = std::shared_ptr<const OpenDevice>;

const DeviceRef& checked_device(const moeblas_device* device);
// Throws for a device that has none.
Interop& interop_of(const OpenDevice& device);

std::unique_ptr<Weights> pack_weights(const OpenDevice& device, const StoredTensor& tensor,
                                      const moeblas_weights_options* options);

// Throws whatever the caller's work fails with.
std::function<void(Stream)> checked_work(moeblas_work work, void* data);

// A caller's stream, with a thread pool's struct brought up to this version.
class CheckedStream {
public:
    CheckedStream(const OpenDevice& device, moeblas_stream stream);
    Stream get() { return threads_.parallel_for != nullptr ? &threads_ : stream_; }

private:
    Stream stream_;
    moeblas_threads threads_{};
};

}  // namespace moeblas::impl

struct moeblas_device {
    moeblas::impl::DeviceRef open;
};

struct moeblas_weights {
    moeblas::impl::DeviceRef device;
    const moeblas::impl::Format* format;
    moeblas::impl::Shape shape;
    std::unique_ptr<moeblas::impl::Weights> packed;
};
