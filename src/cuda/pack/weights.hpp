// Packed weights in a GPU's memory.
#pragma once

#include "backend/device.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

class PackedWeights final : public Weights {
public:
    PackedWeights(const DeviceContext& device, const HostTensor& tensor, int threads);

    int64_t bytes() const override { return strips_ * strip_bytes_; }
    void unpack(const MutableHostTensor& to) const override;
    void dequantize(int64_t first, int64_t count, const View& to, Stream stream) const override;
    const uint8_t* data() const { return memory_.get(); }
    bool extreme() const { return extreme_; }

private:
    // Calls body(first strip, strip count, host memory for them) for batches that cover the weights.
    template <class Body>
    void for_batches(const Body& body) const;

    const DeviceContext& device_;
    int threads_;
    int32_t layout_;
    Shape shape_;
    int64_t strips_, strip_bytes_;
    Memory memory_;
    bool extreme_ = false;
};

}  // namespace moeblas::impl::cuda
