// What a back end may offer an application that owns the device's memory and streams, as moeblas/interop.h has it.
#pragma once

#include "backend/device.hpp"

namespace moeblas::impl {

class Link;
class TrainingKernels;

class Graph {
public:
    virtual ~Graph() = default;
    virtual void launch(Stream stream) const = 0;
};

class Interop {
public:
    virtual ~Interop() = default;
    virtual int64_t packed_bytes(const Layout& layout, const Shape& shape) const = 0;
    // `memory` has that many bytes, and is aligned to MOEBLAS_WEIGHTS_ALIGNMENT.
    virtual std::unique_ptr<Weights> pack_into(const HostTensor& tensor, Address memory) = 0;
    virtual std::unique_ptr<Graph> capture(Stream stream, const std::function<void(Stream)>& work) = 0;
    // For an expert cache: see link.hpp.
    virtual std::unique_ptr<Link> open_link() = 0;
    // Optional: see training.hpp. It lives as long as the device.
    virtual const TrainingKernels* training() const { return nullptr; }
};

}  // namespace moeblas::impl
