#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/reference.hpp"

namespace moeblas::impl::reference {
namespace {

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double limit_of(const Gating& gating) {
    if (gating.limit != 0) return gating.limit;
    return gating.activation == MOEBLAS_SWIGLU_OAI ? 7 : kInfinity;
}

// A limit of 0 or infinity is none.
double soft_cap(double value, double limit) {
    return limit == 0 || std::isinf(limit) ? value : limit * std::tanh(value / limit);
}

std::vector<double> project(const StoredTensor& tensor, int64_t expert, std::span<const double> x, const float* bias,
                            const float* scales, const int32_t* order = nullptr) {
    const int64_t columns = tensor.shape.columns;
    std::vector<double> input(x.size());
    for (int64_t i = 0; i < std::ssize(x); ++i) {
        const int64_t k = order != nullptr ? order[expert * columns + i % columns] : i % columns;
        if (k >= 0 && k < columns) input[i] = x[i - i % columns + k] * (scales != nullptr ? scales[expert] : 1.0);
    }
    return product(tensor, expert, input, bias);
}

std::vector<double> feed_forward(const StoredExperts& experts, int64_t expert, std::span<const double> x) {
    const Gating gating{experts.activation, experts.limit, experts.alpha};
    std::vector<double> inner = project(experts.up, expert, x, experts.up_bias, experts.up_scales, experts.up_order);
    if (experts.gate) {
        const std::vector<double> gate =
            project(*experts.gate, expert, x, experts.gate_bias, experts.gate_scales, experts.gate_order);
        for (size_t i = 0; i < inner.size(); ++i) inner[i] = gate_factor(gating, gate[i]) * up_factor(gating, inner[i]);
    } else {
        for (double& value : inner) value = gate_factor(gating, value);
    }
    return project(experts.down, expert, inner, experts.down_bias, experts.down_scales);
}

Routing look_up(const StoredLayer& block, std::span<const int32_t> token_ids, std::span<const double> logits) {
    moeblas_route_desc among_own = block.routing;
    const int32_t top_k = among_own.experts = among_own.top_k;
    among_own.groups = among_own.groups_used = 0;
    std::vector<int32_t> experts;
    std::vector<double> own_logits;
    for (int64_t token = 0; const int32_t id : token_ids) {
        const bool known = id >= 0 && id < block.vocabulary;
        for (const int32_t expert : std::span(block.token_experts + int64_t{known ? id : 0} * top_k, top_k)) {
            experts.push_back(expert);
            own_logits.push_back(known ? logits[token * block.routing.experts + expert] : NAN);
        }
        ++token;
    }
    Routing routing = route(among_own, own_logits, nullptr, nullptr);
    for (int64_t pair = 0; int32_t & id : routing.ids) id = experts[pair++ / top_k * top_k + id];
    return routing;
}

Routing choose(const StoredLayer& block, const moeblas_reference_layer_args& args, std::span<const double> x) {
    if (args.ids == nullptr && block.router) {
        const std::vector<double> logits = product(*block.router, 0, x, block.router_bias);
        if (block.token_experts != nullptr) return look_up(block, std::span(args.token_ids, args.tokens), logits);
        return route(block.routing, logits, block.selection_bias, block.expert_scale);
    }
    const auto pairs = static_cast<size_t>(args.tokens * block.routing.top_k);
    Routing given{{args.ids, args.ids + pairs},
                  std::vector<double>(pairs, 1),
                  std::vector<double>(static_cast<size_t>(args.tokens), kInfinity)};
    if (args.routing_weights != nullptr) std::copy_n(args.routing_weights, pairs, given.weights.begin());
    return given;
}

// An expert at a time, so that each is decoded once.
void add_routed(const StoredLayer& block, const Routing& routing, std::span<const double> x, double* y) {
    const int64_t hidden = block.experts.up.shape.columns;
    std::vector<std::vector<int64_t>> pairs(static_cast<size_t>(block.experts.up.shape.experts));
    for (int64_t pair = 0; const int32_t id : routing.ids) {
        if (id >= 0 && id < block.routing.experts) {
            const int32_t place = block.expert_map != nullptr ? block.expert_map[id] : id;
            if (place >= 0) pairs[place].push_back(pair);
        }
        ++pair;
    }
    for (int64_t expert = 0; expert < std::ssize(pairs); ++expert) {
        if (pairs[expert].empty()) continue;
        std::vector<double> inputs;
        for (const int64_t pair : pairs[expert]) {
            const double weight = block.weight_on_input ? routing.weights[pair] : 1;
            for (const double value : x.subspan(pair / block.routing.top_k * hidden, hidden))
                inputs.push_back(weight * value);
        }
        const std::vector<double> outputs = feed_forward(block.experts, expert, inputs);
        for (const double* output = outputs.data(); const int64_t pair : pairs[expert]) {
            const double weight = block.weight_on_input ? 1 : routing.weights[pair];
            for (int64_t h = 0; h < hidden; ++h) y[pair / block.routing.top_k * hidden + h] += weight * *output++;
        }
    }
}

}  // namespace

double gate_factor(const Gating& gating, double g) {
    const double capped = std::min(g, limit_of(gating));
    const double positive = std::max(g, 0.0);
    switch (gating.activation) {
        case MOEBLAS_SILU:
            return g * sigmoid(g);
        case MOEBLAS_GELU:
            return g / 2 * std::erfc(-g / std::numbers::sqrt2);
        case MOEBLAS_GELU_TANH:
            return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)));
        case MOEBLAS_RELU:
            return positive;
        case MOEBLAS_RELU_SQUARED:
            return positive * positive;
        case MOEBLAS_SILU_CLAMP_BEFORE:
            return capped * sigmoid(capped);
        case MOEBLAS_SILU_CLAMP_AFTER:
            return std::min(g * sigmoid(g), limit_of(gating));
        case MOEBLAS_SWIGLU_OAI:
            return capped * sigmoid((gating.alpha != 0 ? gating.alpha : 1.702) * capped);
        case MOEBLAS_SITU:
            return soft_cap(g, gating.limit) * sigmoid(g);
        default:
            return g;
    }
}

double up_factor(const Gating& gating, double u) {
    const double clamped = std::clamp(u, -limit_of(gating), limit_of(gating));
    switch (gating.activation) {
        case MOEBLAS_SILU_CLAMP_BEFORE:
        case MOEBLAS_SILU_CLAMP_AFTER:
            return clamped;
        case MOEBLAS_SWIGLU_OAI:
            return clamped + 1;
        case MOEBLAS_SITU:
            return soft_cap(u, gating.alpha);
        default:
            return u;
    }
}

void layer(const StoredLayer& block, const moeblas_reference_layer_args& args) {
    const int64_t hidden = block.hidden();
    const std::vector<double> x(args.x, args.x + args.tokens * hidden);
    const Routing routing = choose(block, args, x);
    if (args.margins != nullptr) std::ranges::copy(routing.margins, args.margins);

    std::vector<double> y = block.shared ? feed_forward(*block.shared, 0, x) : std::vector<double>(x.size());
    if (block.shared_gate) {
        const std::vector<double> logits = product(*block.shared_gate, 0, x, nullptr);
        for (int64_t i = 0; i < std::ssize(y); ++i) y[i] *= sigmoid(logits[i / hidden]);
    }
    if (block.latent_down && block.latent_up) {
        const std::vector<double> latent = product(*block.latent_down, 0, x, nullptr);
        std::vector<double> sum(latent.size());
        add_routed(block, routing, latent, sum.data());
        std::ranges::transform(y, product(*block.latent_up, 0, sum, nullptr), y.begin(), std::plus());
    } else {
        add_routed(block, routing, x, y.data());
    }
    std::ranges::transform(y, args.y, [&](double value) { return value * block.output_scale; });
}

}  // namespace moeblas::impl::reference
