// What a back end implements. Failures are thrown as Error.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/layer.hpp"
#include "base/error.hpp"
#include "layout/planes.hpp"

namespace moeblas::impl {

// A moeblas_stream.
using Stream = void*;

class Weights {
public:
    virtual ~Weights() = default;
    virtual int64_t bytes() const = 0;
    virtual void unpack(const MutableHostTensor& to) const = 0;
    // A hot call: decodes `count` experts from `first` on into `to`, which is [count * rows][columns] of any float.
    virtual void dequantize(int64_t first, int64_t count, const View& to, Stream stream) const = 0;
};

template <class Call>
class Plan {
public:
    virtual ~Plan() = default;
    // Never falls as `tokens` rises, and grows no faster than linearly.
    virtual int64_t workspace_bytes(int64_t tokens) const = 0;
    virtual std::string kernels() const = 0;
    // Neither allocates nor waits for the device. The workspace is aligned as a WorkspaceAllocator's parts, and holds
    // anything.
    virtual void run(const Call& call, Address workspace, Stream stream) const = 0;
};

// What the base of an Address is. On the host, a Stream is a moeblas_threads, and weights can be borrowed.
enum class Addresses : uint8_t { kHostPointers, kDevicePointers, kHandles };

struct DeviceInfo {
    std::string name, description, kernels;
    int64_t memory_bytes;
    int threads;
    Addresses addresses;
    std::string problem;  // why a listed device cannot be opened. Only its name is known then
};

struct PackOptions {
    bool borrow = false;
    std::span<const int32_t> expert_nodes;
};

struct Ceilings {
    double bytes_per_second, operations_per_second;
};

class CompatKernels;
class Interop;

// Outlives its weights and plans.
class Device {
public:
    virtual ~Device() = default;
    virtual DeviceInfo info() const = 0;

    virtual void* allocate(int64_t bytes) = 0;
    virtual void free(void* base) noexcept = 0;
    virtual void write(Address to, const void* from, int64_t bytes) = 0;
    virtual void read(Address from, void* to, int64_t bytes) = 0;
    virtual void wait(Stream stream) = 0;

    virtual std::unique_ptr<Weights> pack(const HostTensor& tensor, const PackOptions& options) = 0;

    virtual std::unique_ptr<Plan<GemmCall>> plan(const GemmProblem& problem) = 0;
    virtual std::unique_ptr<Plan<RouteCall>> plan(const Router& router) = 0;
    virtual std::unique_ptr<Plan<SortCall>> plan(const SortProblem& problem) = 0;
    virtual std::unique_ptr<Plan<MoeGemmCall>> plan(const MoeGemmProblem& problem) = 0;
    virtual std::unique_ptr<Plan<MoeCall>> plan(const MoeProblem& problem) = 0;
    // A whole layer in fewer steps than those above would take. Null leaves it to be composed from them.
    virtual std::unique_ptr<Plan<LayerCall>> fuse(const LayerProblem& /*problem*/) { return nullptr; }
    // Optional: x * weights, from `n` columns to `k`, with no bias, gate or activation. Null if it cannot.
    virtual std::unique_ptr<Plan<GemmCall>> plan_transposed(const GemmProblem& /*problem*/) { return nullptr; }
    virtual std::unique_ptr<Plan<MoeGemmCall>> plan_transposed(const MoeGemmProblem& /*problem*/) { return nullptr; }
    // Optional: see compat/kernels.hpp. Asked for only while planning, by any number of threads; it lives as long as
    // the device.
    virtual CompatKernels* compat() { return nullptr; }
    // Optional: see interop.hpp.
    virtual Interop* interop() { return nullptr; }

    // As moeblas/measure.h describes them.
    virtual Ceilings measure_ceilings() = 0;
    virtual void measure_time(const std::function<void(Stream)>& work, std::span<double> seconds) = 0;
};

}  // namespace moeblas::impl
