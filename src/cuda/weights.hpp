// Packed weights in a card's memory.
#pragma once

#include "backend/device.hpp"
#include "cuda/card.hpp"

namespace moeblas::impl::cuda {

class PackedWeights final : public Weights {
public:
    PackedWeights(const Card& card, const HostTensor& tensor, int threads);

    int64_t bytes() const override { return strips_ * strip_bytes_; }
    void unpack(const MutableHostTensor& to) const override;
    const uint8_t* data() const { return memory_.get(); }
    bool extreme_scales() const { return extreme_scales_; }

private:
    // Calls body(first strip, strip count, host memory for them) for batches that cover the weights.
    template <class Body>
    void for_batches(const Body& body) const;

    int card_, threads_;
    int64_t strips_, strip_bytes_;
    Memory memory_;
    bool extreme_scales_ = false;
};

}  // namespace moeblas::impl::cuda
