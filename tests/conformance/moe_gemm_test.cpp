#include <cmath>

#include "conformance/cases.hpp"

namespace moeblas::test {
namespace {

constexpr int32_t kExperts = 9;
constexpr int32_t kTopK = 4;

// The oracle has no moe_gemm, but a layer whose down is the identity yields each pair's z. Absent pairs get NaN.
std::vector<double> pair_outputs(Experts& experts, const std::vector<float>& x, const std::vector<int32_t>& ids) {
    const int64_t rows = experts.up.rows;
    const int64_t columns = experts.up.columns;
    const int64_t pairs = std::ssize(ids);
    for (int64_t row = 0; row < kExperts * rows; ++row) {
        reinterpret_cast<float*>(experts.down.bytes.data())[(row / rows * columns + row % rows) * rows + row % rows] =
            1;
    }
    std::vector<float> pair_x;
    for (int64_t pair = 0; pair < pairs; ++pair) {
        const auto first = x.begin() + (std::ssize(x) == pairs * columns ? pair : pair / kTopK) * columns;
        pair_x.insert(pair_x.end(), first, first + columns);
    }
    const auto routing = sized(moeblas_route_desc{.experts = kExperts, .top_k = 1});
    std::vector<double> wide(pair_x.size());
    reference::layer({.experts = experts.get(), .routing = &routing},
                     {.tokens = pairs, .x = pair_x.data(), .ids = ids.data(), .y = wide.data()});
    std::vector<double> z(pairs * rows);
    for (int64_t i = 0; i < std::ssize(z); ++i) {
        z[i] = ids[i / rows] >= 0 && ids[i / rows] < kExperts ? wide[i / rows * columns + i % rows] : NAN;
    }
    return z;
}

}  // namespace

void check_moe_gemm(const MoeGemmCase& c) {
    const int64_t columns = whole_blocks(whole_blocks(c.columns, c.type), c.gate.value_or(c.type));
    current_case = text(describe_type(c.type).name, " gate ", c.gate ? describe_type(*c.gate).name : "none",
                        " T=", c.tokens, " N=", c.rows, " K=", columns, " activation ", c.activation, " x ", c.x,
                        c.bias ? " bias" : "", c.input_per_pair ? " per-pair" : "", c.combine ? " combine" : "",
                        c.weighted ? " weighted" : "", c.addend ? " addend" : "", c.scales ? " scales" : "");
    // The bars say nothing of one activation's outputs, whose errors have long tails.
    const bool linear = !c.gate && c.activation == MOEBLAS_IDENTITY;
    const int64_t x_rows = c.input_per_pair ? kTopK : 1;
    Random random = case_random();
    Experts experts{.up = Tensor(c.type, kExperts, c.rows, columns).randomize(random),
                    .down = Tensor(MOEBLAS_F32, kExperts, columns, c.rows),
                    .activation = c.activation,
                    .limit = 1.5F,
                    .gate_bias = gaussian(random, c.bias && c.gate ? kExperts * c.rows : 0, 0.5F),
                    .up_bias = gaussian(random, c.bias ? kExperts * c.rows : 0, 0.5F),
                    .gate_scales = routing_weights(random, c.scales && c.gate ? kExperts : 0),
                    .up_scales = routing_weights(random, c.scales ? kExperts : 0)};
    if (c.gate) experts.gate = Tensor(*c.gate, kExperts, c.rows, columns).randomize(random);
    const std::vector<float> x =
        inputs(random, c.tokens * x_rows, columns, linear ? Inputs::kGaussian : Inputs::kLossless, c.x.type);
    const std::vector<int32_t> ids = skewed_ids(random, c.tokens, kTopK, kExperts);
    const std::vector<float> weights = routing_weights(random, c.weighted ? c.tokens * kTopK : 0);
    const std::vector<float> addend = rounded(gaussian(random, c.addend ? c.tokens * c.rows : 0, 0.5F), c.y.type);

    const std::vector<double>& expected = remembered([&] {
        std::vector<double> z = pair_outputs(experts, x, ids);
        if (!c.combine) return z;
        std::vector<double> y(addend.begin(), addend.end());
        y.resize(c.tokens * c.rows);
        for (int64_t i = 0; i < std::ssize(z); ++i) {
            if (!std::isnan(z[i]))
                y[i / c.rows / kTopK * c.rows + i % c.rows] += (c.weighted ? weights[i / c.rows] : 1) * z[i];
        }
        return y;
    });

    const MoeGemmPlan plan(device(), {.experts = kExperts,
                                      .top_k = kTopK,
                                      .rows = c.rows,
                                      .columns = columns,
                                      .max_tokens = c.tokens,
                                      .type = c.type,
                                      .gated = c.gate.has_value(),
                                      .gate_type = c.gate.value_or(0),
                                      .activation = c.activation,
                                      .limit = experts.limit,
                                      .input_per_pair = c.input_per_pair,
                                      .combine = c.combine,
                                      .precision = c.precision});
    const Weights up(device(), experts.up.get());
    const Weights gate = experts.gate ? Weights(device(), experts.gate->get()) : Weights();
    const Placement table{.gap = c.x.gap, .skew = c.x.skew};
    const Matrix bias(experts.up_bias, c.rows, table);
    const Matrix gate_bias(experts.gate_bias, c.rows, {.gap = 2 * table.gap});
    const Matrix scales(experts.up_scales, kExperts);
    const Matrix gate_scales(experts.gate_scales, kExperts);
    const Matrix device_x(x, columns, c.x);
    const Matrix device_ids(ids, kTopK);
    const Matrix device_weights(weights, kTopK, table);
    const auto last_tokens = [&](int64_t count, const Placement& placement) {
        const int64_t first = c.tokens - count;
        const Sorted sorted = sort_pairs(kExperts, kTopK, count, device_ids.view(first));
        const Matrix y = Matrix::output(c.combine ? count : count * kTopK, c.rows, placement,
                                        std::span(addend).last(c.addend ? count * c.rows : 0));
        run(plan, moeblas_moe_gemm_args{.tokens = count,
                                        .weights = up.get(),
                                        .gate = gate.get(),
                                        .bias = bias.view(),
                                        .gate_bias = gate_bias.view(),
                                        .offsets = sorted.offsets.view(),
                                        .positions = sorted.positions.view(),
                                        .x = device_x.view(first * x_rows),
                                        .routing_weights = device_weights.view(first),
                                        .addend = c.addend ? y.view() : moeblas_view{},
                                        .y = y.view(),
                                        .scales = scales.view(),
                                        .gate_scales = gate_scales.view()});
        return y.floats();
    };
    expect_conforms({c.tokens, c.rows, last_tokens}, expected, linear ? gemm_bar(c.precision) : moe_bar(c.precision),
                    c.y, c.sweep);
}

namespace {

MOEBLAS_CONFORMANCE_SUITE(MoeGemm, kSomeTypesAndPrecisions);

TEST_P(MoeGemm, HoldsTheBar) {
    check_moe_gemm({.type = type(), .precision = precision(), .tokens = 300, .y = {MOEBLAS_F16}});
}

TEST_P(MoeGemm, Gates) {
    check_moe_gemm({.type = type(),
                    .precision = precision(),
                    .rows = 77,
                    .gate = type(),
                    .activation = MOEBLAS_SILU,
                    .y = {MOEBLAS_BF16}});
}

MOEBLAS_CONFORMANCE_SUITE(MoeGemmKinds, kPrecisions);

TEST_P(MoeGemmKinds, HaveTheSameBitsAtEveryBatchSize) {
    for (const bool input_per_pair : {false, true}) {
        for (const bool combine : {false, true}) {
            check_moe_gemm({.type = MOEBLAS_Q4_0,
                            .precision = precision(),
                            .tokens = 300,
                            .input_per_pair = input_per_pair,
                            .combine = combine,
                            .weighted = combine && input_per_pair,
                            .sweep = true});
        }
    }
}

TEST_P(MoeGemmKinds, TakeExpertScales) {
    MoeGemmCase c{.type = MOEBLAS_Q4_0, .precision = precision(), .bias = true, .sweep = true, .scales = true};
    check_moe_gemm(c);
    c.activation = MOEBLAS_SILU;
    c.gate = c.type;
    check_moe_gemm(c);
    c.gate = MOEBLAS_Q8_0;
    c.combine = c.weighted = true;
    check_moe_gemm(c);
}

TEST_P(MoeGemmKinds, TakeEveryActivation) {
    for (moeblas_activation activation = MOEBLAS_IDENTITY; activation <= MOEBLAS_SITU; ++activation) {
        MoeGemmCase c{
            .type = MOEBLAS_Q8_0, .precision = precision(), .tokens = 20, .activation = activation, .bias = true};
        check_moe_gemm(c);
        c.gate = activation % 2 == 0 ? MOEBLAS_Q8_0 : MOEBLAS_Q5_K;
        check_moe_gemm(c);
    }
}

TEST_P(MoeGemmKinds, TakeEveryTypeAndPlacement) {
    for (const moeblas_type element : {MOEBLAS_F32, MOEBLAS_F16, MOEBLAS_BF16}) {
        MoeGemmCase c{.type = MOEBLAS_Q6_K,
                      .precision = precision(),
                      .rows = 64,
                      .bias = true,
                      .x = {element, 3, 1},
                      .y = {element, 1, 3}};
        check_moe_gemm(c);
        c.input_per_pair = c.combine = c.weighted = c.addend = true;
        check_moe_gemm(c);
        c.gate = MOEBLAS_F16;
        c.activation = MOEBLAS_GELU;
        check_moe_gemm(c);
    }
}

}  // namespace
}  // namespace moeblas::test
