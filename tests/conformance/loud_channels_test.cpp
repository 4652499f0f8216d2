// Real models have a few channels that are hundreds of times louder than the rest, and whose weights are small.
// Rounding such a channel's block to int8 would lose its neighbours.
#include <algorithm>
#include <cmath>

#include "conformance/cases.hpp"
#include "conformance/packed_experts.hpp"

namespace moeblas::test {
namespace {

// Gaussian weights in Q8_0, with the columns of the loud channels as many times smaller.
Tensor weights_for(Random& random, int64_t experts, int64_t rows, int64_t columns, std::span<const int64_t> channels,
                   float loudness) {
    std::vector<float> values = gaussian(random, experts * rows * columns, 1 / std::sqrt(static_cast<float>(columns)));
    for (int64_t row = 0; row < experts * rows; ++row) {
        for (const int64_t channel : channels) values[row * columns + channel] /= loudness;
    }
    Tensor tensor(MOEBLAS_Q8_0, experts, rows, columns);
    const auto blocks = quantize({0, MOEBLAS_F32, experts, rows, columns, values.data()}, MOEBLAS_Q8_0);
    std::ranges::transform(blocks, tensor.bytes.begin(), std::to_integer<uint8_t>);
    return tensor;
}

std::vector<double> exact_product(const Tensor& tensor, const std::vector<float>& x) {
    const moeblas_tensor stored = tensor.get();
    const int64_t tokens = std::ssize(x) / tensor.columns;
    std::vector<double> y(tokens * tensor.rows);
    reference::gemm({.tokens = tokens, .weights = &stored, .x = x.data(), .y = y.data()});
    return y;
}

// The product of x, less `known`, must be `expected`, with the same bits in any batch.
void check_product(const Tensor& tensor, const std::vector<float>& x, const std::vector<double>& expected, double bar,
                   bool sweep, bool borrow = false, std::span<const double> known = {}) {
    const int64_t tokens = std::ssize(x) / tensor.columns;
    const Weights weights(device(), tensor.get(), {.borrow = borrow});
    const GemmPlan plan(device(), {.type = tensor.type, .rows = tensor.rows, .columns = tensor.columns});
    const Matrix device_x(x, tensor.columns);
    const auto last_tokens = [&](int64_t count, const Placement& placement) {
        const Matrix y = Matrix::output(count, tensor.rows, placement);
        run(plan, moeblas_gemm_args{0, count, weights.get(), device_x.view(tokens - count), y.view()});
        std::vector<float> values = y.floats();
        for (size_t i = 0; i < values.size() && !known.empty(); ++i) {
            values[i] = static_cast<float>(values[i] - known.last(values.size())[i]);
        }
        return values;
    };
    expect_conforms({tokens, tensor.rows, last_tokens, Rms::kOfToken}, expected, bar, {}, sweep);
}

MOEBLAS_CONFORMANCE_SUITE(LoudChannels, kTargets);

TEST_P(LoudChannels, KeepTheirNeighbours) {
    constexpr int64_t kTokens = 48, kRows = 64, kColumns = 256;
    struct Case {
        std::vector<int64_t> channels;
        std::vector<float> loudnesses;
    };
    for (const Case& c : {Case{{5}, {10, 24, 30, 100, 1000, 1e5}}, Case{{64, 95}, {24, 100, 1000}},
                          Case{{224, 225, 226, 227, 240, 241, 242, 255}, {300, 1000}}}) {
        for (const float loudness : c.loudnesses) {
            current_case = text(c.channels.size(), " channels of ", loudness);
            Random random = case_random();
            const Tensor tensor = weights_for(random, 1, kRows, kColumns, c.channels, loudness);
            std::vector<float> x = gaussian(random, kTokens * kColumns);
            for (int64_t token = 0; token < kTokens; ++token) {
                for (size_t i = 0; i < c.channels.size(); ++i) {
                    x[token * kColumns + c.channels[i]] = loudness * (i % 2 == 0 ? 1.0F : -0.7F);
                }
            }
            check_product(tensor, x, exact_product(tensor, x), 2e-2, false);
        }
    }
}

// Up's bias makes one of the activated values loud, in two of the three experts.
TEST_P(LoudChannels, KeepTheirNeighboursInsideAnExpert) {
    constexpr int64_t kTokens = 80, kHidden = 128, kWidth = 288;
    constexpr int32_t kExperts = 3, kTopK = 2;
    constexpr std::array<int64_t, 1> kChannels = {270};
    for (const float loudness : {300.0F, 1e4F}) {
        current_case = text("loudness ", loudness);
        Random random = case_random();
        Experts experts{.gate = weights_for(random, kExperts, kWidth, kHidden, {}, 1),
                        .up = weights_for(random, kExperts, kWidth, kHidden, {}, 1),
                        .down = weights_for(random, kExperts, kHidden, kWidth, kChannels, loudness),
                        .activation = MOEBLAS_SILU,
                        .gate_bias = std::vector<float>(kExperts * kWidth),
                        .up_bias = std::vector<float>(kExperts * kWidth)};
        for (const int64_t expert : {0, 2}) {
            experts.gate_bias[expert * kWidth + kChannels[0]] = 5;
            experts.up_bias[expert * kWidth + kChannels[0]] = loudness / 5;
        }
        const std::vector<float> x = gaussian(random, kTokens * kHidden);
        std::vector<int32_t> ids(kTokens * kTopK);
        for (size_t pair = 0; pair < ids.size(); ++pair) ids[pair] = static_cast<int32_t>(pair % kExperts);
        const auto routing = sized(moeblas_route_desc{.experts = kExperts, .top_k = kTopK});
        std::vector<double> expected(x.size());
        reference::layer({.experts = experts.get(), .routing = &routing},
                         {0, kTokens, x.data(), ids.data(), nullptr, expected.data()});

        const PackedExperts packed(experts, {.top_k = kTopK});
        const Matrix device_x(x, kHidden);
        const Matrix device_ids(ids, kTopK);
        const auto last_tokens = [&](int64_t count, const Placement& placement) {
            const Matrix y = Matrix::output(count, kHidden, placement);
            moeblas_moe_args args = packed.args(count);
            args.x = device_x.view(kTokens - count);
            args.ids = device_ids.view(kTokens - count);
            args.y = y.view();
            run(packed.plan(), args);
            return y.floats();
        };
        expect_conforms({kTokens, kHidden, last_tokens, Rms::kOfToken}, expected, moe_bar(MOEBLAS_PRECISION_AUTO), {},
                        true);
    }
}

// CUDA's int8 instructions cannot take these weights exactly.
bool stays_in_bf16(moeblas_type type) {
    constexpr std::array kTypes = {MOEBLAS_F32, MOEBLAS_F16,     MOEBLAS_BF16,    MOEBLAS_F8_E4M3,
                                   MOEBLAS_FP8, MOEBLAS_FP8_G32, MOEBLAS_INT8_G32};
    return std::ranges::count(kTypes, type) != 0;
}

MOEBLAS_CONFORMANCE_SUITE(LoudChannelsOfEveryType, kTypesAndPrecisions);

// Tokens have from none to three loud channels, anywhere. Their own share of the product is taken off again, so that
// the error is measured against the rest.
TEST_P(LoudChannelsOfEveryType, KeepTheirNeighboursInAnyBatch) {
    if (precision() != MOEBLAS_PRECISION_AUTO || !auto_is_int8() || (on("cuda") && stays_in_bf16(type())))
        GTEST_SKIP() << "activations are not int8 here";
    constexpr int64_t kTokens = 35, kRows = 40;
    const int64_t columns = whole_blocks(800, type());
    Random random = case_random();
    const Tensor tensor = Tensor(type(), 1, kRows, columns).randomize(random);
    std::vector<float> quiet = gaussian(random, kTokens * columns);
    std::vector<float> x = quiet;
    std::vector<float> loud(x.size());
    for (int64_t token = 0; token < kTokens; ++token) {
        for (int64_t count = (token + 1) % 4; count > 0; --count) {
            const auto at = token * columns + static_cast<int64_t>(random() % columns);
            x[at] = loud[at] = 600 + static_cast<float>(random() % 600);
            quiet[at] = 0;
        }
    }
    for (const bool borrow : {false, true}) {
        if (borrow && !on_cpu()) continue;
        current_case = borrow ? "borrowed" : "packed";
        check_product(tensor, x, exact_product(tensor, quiet), gemm_bar(precision(), Inputs::kOutliers), true, borrow,
                      exact_product(tensor, loud));
    }
}

}  // namespace
}  // namespace moeblas::test
