// One layer's routed experts, as they lie in host memory.
#pragma once

#include <vector>

#include "backend/device.hpp"

namespace moeblas::impl::offload {

struct HostExperts {
    std::vector<HostTensor> tensors;  // up, down, and the gate if there is one
    std::vector<int64_t> offsets;     // of each in a slot
    int32_t top_k;
    const Plan<LayerCall>* on_host;  // borrows the tensors, and takes each call's ids
    int32_t first_entry;
    bool can_upload;

    int32_t count() const { return static_cast<int32_t>(tensors[0].shape.experts); }
    int32_t hidden() const { return static_cast<int32_t>(tensors[0].shape.columns); }
    // Of one expert.
    double weights() const { return static_cast<double>(std::ssize(tensors) * tensors[0].shape.rows * hidden()); }
    double bytes() const {
        int64_t sum = 0;
        for (const HostTensor& tensor : tensors) sum += tensor.shape.rows * tensor.codec.bytes(tensor.shape.columns);
        return static_cast<double>(sum);
    }
};

inline int32_t count_entries(std::span<const HostExperts> layers) {
    return layers.back().first_entry + layers.back().count();
}

}  // namespace moeblas::impl::offload
