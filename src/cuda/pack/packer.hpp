// Packs on the GPU: the host's threads only copy a file's rows into pinned memory, and a kernel puts the bits in order.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <span>

#include "cuda/pack/params.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

inline int64_t count_strips(const Shape& shape) { return shape.experts * ceil_div(shape.rows, kStripN); }

// The rows of a tensor that one strip holds. What its other channels hold is never stored.
struct StripRows {
    int64_t expert, first, count;

    StripRows(const Shape& shape, int64_t strip)
        : expert(strip / ceil_div(shape.rows, kStripN)),
          first(strip % ceil_div(shape.rows, kStripN) * kStripN),
          count(std::min<int64_t>(kStripN, shape.rows - first)) {}
};

inline constexpr int64_t kBatchBytes = 32 << 20;

// For `strips` strips of the tensor's format and width, whose rows are on the device.
PackStrips describe_strips(const HostTensor& tensor, const WiringTable& wiring, const uint8_t* rows, int64_t strips,
                           uint8_t* to);
void launch_pack(const DeviceContext& device, std::span<const PackStrips> matrices, cudaStream_t stream);

// One for a device. It keeps a batch's memory on each side of the link, and callers take turns.
class Packer {
public:
    Packer(const DeviceContext& device, int threads) : device_(device), threads_(threads) {}

    // False, with nothing done, for a format that has no wiring. `visit` sees each row, on the thread that copies it.
    bool pack(const HostTensor& tensor, uint8_t* to, const std::function<void(const std::byte*, int thread)>& visit);

    // On the device. Its `wires` is null for a format that has none.
    WiringTable wiring_for(const HostTensor& tensor);

private:
    struct Table {
        Memory wires;
        WiringTable wiring;
    };
    void reserve(int64_t bytes);

    const DeviceContext& device_;
    int threads_;
    std::mutex mutex_;
    std::map<decltype(RowCodec::split), Table> tables_;
    Owned<void*> pinned_;
    Memory uploaded_;
    int64_t room_ = 0;
};

}  // namespace moeblas::impl::cuda
