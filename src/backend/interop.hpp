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

// The matrix is f32 or bf16, and its rows are aligned to 16 bytes.
struct RouterCall {
    int64_t tokens;
    View x, matrix, bias, selection_bias, expert_scale, ids, weights;
};

class Interop {
public:
    virtual ~Interop() = default;
    virtual int64_t packed_bytes(const Layout& layout, const Shape& shape) const = 0;
    // `memory` has that many bytes, and is aligned to MOEBLAS_WEIGHTS_ALIGNMENT.
    virtual std::unique_ptr<Weights> pack_into(const HostTensor& tensor, Address memory) = 0;
    virtual std::unique_ptr<Graph> capture(Stream stream, const std::function<void(Stream)>& work) = 0;
    // Optional. `hidden` is a multiple of 8.
    virtual std::unique_ptr<Plan<RouterCall>> plan_router(const Router& /*router*/, int64_t /*hidden*/) {
        return nullptr;
    }
    // For an expert cache: see link.hpp.
    virtual std::unique_ptr<Link> open_link() = 0;
    // Optional: see training.hpp. It lives as long as the device.
    virtual const TrainingKernels* training() const { return nullptr; }
};

}  // namespace moeblas::impl
