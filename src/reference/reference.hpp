// The f64 oracle of moeblas/reference.h. It states each formula and each default for itself, and must stay clear of
// the row codecs and the back ends: whatever it shared with them, it could not check.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "formats/stored.hpp"
#include "moeblas/reference.h"

namespace moeblas::impl::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Below this many multiply-adds, waking threads costs more than it saves.
inline constexpr double kWorthThreads = 4e6;

void dequantize(const StoredTensor& tensor, float* values);

// Rows of x times one expert's matrix, plus its row of `bias` ([E][N], or null).
std::vector<double> product(const StoredTensor& tensor, int64_t expert, std::span<const double> x, const float* bias);

// Rows of x, with a value for each row of the matrix, times that matrix as it stands.
std::vector<double> transposed_product(const StoredTensor& tensor, std::span<const double> x);

// An activation is a function of the gate times a function of up. Defaults are not filled in.
struct Gating {
    moeblas_activation activation;
    float limit, alpha;
};
double gate_factor(const Gating& gating, double g);
double up_factor(const Gating& gating, double u);

struct Routing {
    std::vector<int32_t> ids;
    std::vector<double> weights, margins;
};
Routing route(const moeblas_route_desc& desc, std::span<const double> logits, const float* selection_bias,
              const float* expert_scale);

void layer(const StoredLayer& block, const moeblas_reference_layer_args& args);

}  // namespace moeblas::impl::reference
