// The oracle against values worked out by hand.
#include <gtest/gtest.h>

#include <cmath>

#include "support/data.hpp"

namespace moeblas::test {
namespace {

Tensor scalar(float value) { return Tensor(MOEBLAS_F32, 1, 1, 1).fill(value); }

double through_layer(moeblas_layer_desc desc, float weight = 1) {
    const auto routing = sized(moeblas_route_desc{.experts = 1, .top_k = 1});
    desc.routing = &routing;
    const float x = 1;
    const int32_t id = 0;
    double y = NAN;
    reference::layer(desc, {0, 1, &x, &id, &weight, &y});
    return y;
}

double activated(moeblas_activation activation, std::optional<float> gate, float up, float limit = 0, float alpha = 0) {
    Experts experts{
        gate ? std::optional(scalar(*gate)) : std::nullopt, scalar(up), scalar(1), activation, limit, alpha};
    return through_layer({.experts = experts.get()});
}

TEST(Reference, Activations) {
    EXPECT_EQ(activated(MOEBLAS_IDENTITY, 3, -2), -6);
    EXPECT_NEAR(activated(MOEBLAS_SILU, 1, 2), 1.4621172, 1e-7);
    EXPECT_NEAR(activated(MOEBLAS_GELU, 1, 2), 1.6826895, 1e-7);
    EXPECT_NEAR(activated(MOEBLAS_GELU_TANH, 1, 2), 1.6823840, 1e-7);
    EXPECT_EQ(activated(MOEBLAS_RELU, -1, 2), 0);
    EXPECT_EQ(activated(MOEBLAS_RELU_SQUARED, 3, 2), 18);
    EXPECT_NEAR(activated(MOEBLAS_SILU_CLAMP_BEFORE, 3, -5, 2), -3.5231883, 1e-7);
    EXPECT_EQ(activated(MOEBLAS_SILU_CLAMP_AFTER, 3, 1, 2), 2);
    EXPECT_NEAR(activated(MOEBLAS_SWIGLU_OAI, 12, -12), -41.999719, 1e-6);
    EXPECT_NEAR(activated(MOEBLAS_SWIGLU_OAI, 1, 1, 0, 1), 1.4621172, 1e-7);
    EXPECT_NEAR(activated(MOEBLAS_SWIGLU_OAI, std::nullopt, 1, 0, 1), 0.7310586, 1e-7);
    EXPECT_NEAR(activated(MOEBLAS_SITU, 2, -4, 2, 4), -4.0870792, 1e-6);
    EXPECT_NEAR(activated(MOEBLAS_SITU, 1, 2), 1.4621172, 1e-7);
}

TEST(Reference, BiasesWeightsAndTheSharedExpert) {
    Experts routed{scalar(2), scalar(3), scalar(5), MOEBLAS_IDENTITY, 0, 0, {1}, {2}, {4}};
    EXPECT_EQ(through_layer({.experts = routed.get()}, 0.5F), 0.5 * (3 * 5 * 5 + 4));
    EXPECT_EQ(through_layer({.experts = routed.get(), .weight_on_input = 1}, 0.5F), 2 * 3.5 * 5 + 4);
    Experts shared{.up = scalar(10), .down = scalar(100)};
    const Tensor zero = scalar(0);
    const moeblas_tensor gate = zero.get();
    EXPECT_EQ(through_layer({.experts = routed.get(), .shared = shared.get(), .shared_gate = &gate}), 79 + 500);
    EXPECT_EQ(through_layer({.experts = routed.get(), .shared = shared.get(), .output_scale = 0.5}), (79 + 1000) / 2.0);
    const int32_t elsewhere = -1;
    EXPECT_EQ(through_layer({.experts = routed.get(), .shared = shared.get(), .expert_map = &elsewhere}), 1000);
}

TEST(Reference, Routers) {
    std::vector<int32_t> ids(2);
    std::vector<double> weights(2);
    double margin = 0;
    const auto expect = [&](moeblas_route_desc desc, std::vector<float> logits, const std::vector<float>& bias,
                            const std::vector<int32_t>& best, double first, double second) {
        desc.experts = static_cast<int32_t>(logits.size());
        desc.top_k = 2;
        reference::route(desc, {0, 1, logits.data(), or_null(bias), nullptr, ids.data(), weights.data(), &margin});
        EXPECT_EQ(ids, best);
        EXPECT_NEAR(weights[0], first, 1e-6);
        EXPECT_NEAR(weights[1], second, 1e-6);
    };
    const float ln3 = std::log(3.0F);
    expect({}, {0, ln3, 0, -INFINITY}, {}, {1, 0}, 0.6, 0.2);
    EXPECT_EQ(margin, 0);
    expect({.renormalize = 1, .scale = 2}, {-1, 0, ln3}, {}, {2, 1}, 1.5, 0.5);
    EXPECT_EQ(margin, 1);
    expect({.scoring = MOEBLAS_SIGMOID}, {ln3, 0, -ln3}, {0, 0, 1}, {2, 0}, 0.25, 0.75);
    expect({.scoring = MOEBLAS_SQRT_SOFTPLUS}, {0, 100}, {}, {1, 0}, 10, 0.8325546);
    // The best expert loses with its group.
    expect({.scoring = MOEBLAS_SIGMOID, .groups = 2, .groups_used = 1}, {30, -30, 0, ln3}, {}, {3, 2}, 0.75, 0.5);
    EXPECT_NEAR(margin, 0.25, 1e-6);
    expect({.scoring = MOEBLAS_SOFTMAX_GROUP_MAX, .groups = 2, .groups_used = 1},
           {std::log(5.0F), 0, ln3, std::log(4.0F)}, {}, {0, 1}, 5.0 / 13, 1.0 / 13);
    // On the score, this bias would put the last expert first.
    expect({.scoring = MOEBLAS_SIGMOID_LOGIT_BIAS}, {ln3, 0, -ln3}, {0, 0, 1}, {0, 1}, 0.75, 0.5);
}

TEST(Reference, GemmFollowsStrides) {
    const std::vector<float> stored = {1, 2, NAN, 3, 4};
    const auto tensor =
        sized(moeblas_tensor{.type = MOEBLAS_F32, .rows = 2, .columns = 2, .data = stored.data(), .row_stride = 12});
    EXPECT_EQ(reference::dequantize(tensor), (std::vector<float>{1, 2, 3, 4}));
    const std::vector<float> x = {1, 10, 100, 1000};
    const std::vector<float> bias = {0.5F, -0.5F};
    std::vector<double> y(4);
    reference::gemm({0, 2, &tensor, x.data(), bias.data(), y.data()});
    EXPECT_EQ(y, (std::vector<double>{21.5, 42.5, 2100.5, 4299.5}));
}

}  // namespace
}  // namespace moeblas::test
