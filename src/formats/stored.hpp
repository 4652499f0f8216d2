// Tensors and whole MoE blocks in host memory, as a file stores them. The interface layer has checked them.
#pragma once

#include <optional>

#include "formats/formats.hpp"
#include "moeblas/ops.h"

namespace moeblas::impl {

struct StoredTensor : HostTensor {
    const Format* format;
};

// As moeblas_experts.
struct StoredExperts {
    std::optional<StoredTensor> gate;
    StoredTensor up, down;
    const float *gate_bias, *up_bias, *down_bias;
    moeblas_activation activation;
    float limit, alpha;
    const float *gate_scales, *up_scales, *down_scales;
    const int32_t *gate_order, *up_order;
};

// As moeblas_layer_desc.
struct StoredLayer {
    StoredExperts experts;
    moeblas_route_desc routing;
    std::optional<StoredTensor> router;
    const float *router_bias, *selection_bias, *expert_scale;
    bool weight_on_input;
    std::optional<StoredExperts> shared;
    std::optional<StoredTensor> shared_gate;
    const int32_t* expert_map;  // of routing.experts entries, or null
    double output_scale;
    std::optional<StoredTensor> latent_down, latent_up;
    const int32_t* token_experts;  // if not null, `router` is a hash router
    int64_t vocabulary;

    int64_t hidden() const { return (latent_down ? *latent_down : experts.up).shape.columns; }
};

}  // namespace moeblas::impl
