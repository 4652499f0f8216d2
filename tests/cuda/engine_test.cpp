// What only CUDA offers an engine: a router on its own matrix, and sums that may depend on the batch.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>

#include "support/data.hpp"

namespace moeblas::test {
namespace {

class Engine : public testing::Test {
protected:
    void SetUp() override {
        const moeblas_status status = status_of([&] { card = Device("cuda"); });
        if (status == MOEBLAS_NO_DEVICE) GTEST_SKIP() << moeblas_last_error();
        ASSERT_EQ(status, MOEBLAS_OK);
    }

    Device card;
    Random random;
};

double largest_difference(const std::vector<float>& actual, const std::vector<float>& expected) {
    double largest = 0;
    for (size_t at = 0; at < expected.size(); ++at) {
        const double difference = std::abs(actual.at(at) - expected[at]);
        if (!(difference <= largest)) largest = difference;
        if (std::isnan(largest)) break;
    }
    return largest;
}

std::vector<float> multiply_on(const Device& device, const Tensor& matrix, const std::vector<float>& x,
                               moeblas_precision precision) {
    const int64_t tokens = std::ssize(x) / matrix.columns;
    const GemmPlan plan(device,
                        {.type = matrix.type, .precision = precision, .rows = matrix.rows, .columns = matrix.columns});
    const Weights weights(device, matrix.get());
    const Buffer in(device, x), out(device, std::vector<float>(tokens * matrix.rows, NAN));
    const Buffer workspace(device, plan.workspace(tokens));
    plan.run({0, tokens, weights.get(), in.view(MOEBLAS_F32), out.view(MOEBLAS_F32)}, workspace);
    return out.read<float>();
}

// Few tokens take the relay, whose rings these rows go round several times. The last stage of most types is half empty.
TEST_F(Engine, ANarrowAndDeepGemmHasTheBitsOfALargeBatch) {
    constexpr int64_t kRows = 70, kTokens = 100;
    for (const moeblas_type_info& type : weight_types()) {
        const int64_t columns = 39936 + type.columns_multiple * (type.columns_multiple < 8 ? 8 : 1);
        const Tensor matrix = Tensor(type.type, 1, kRows, columns).randomize(random);
        const std::vector<float> x = gaussian(random, kTokens * columns);
        const std::vector<float> all = multiply_on(card, matrix, x, MOEBLAS_PRECISION_BF16);
        for (const int64_t tokens : {1, 13}) {
            EXPECT_EQ(multiply_on(card, matrix, {x.begin(), x.begin() + tokens * columns}, MOEBLAS_PRECISION_BF16),
                      std::vector(all.begin(), all.begin() + tokens * kRows))
                << type.name << ", " << tokens << " tokens";
        }
    }
}

// Only the order of the f32 sums differs, and the results are about unit Gaussians.
TEST_F(Engine, ABatchDependentDeviceDiffersOnlyInTheLastBits) {
    const Device splitting("cuda", {.batch_dependent = 1});
    for (const auto& [type, rows, columns] :
         std::vector<std::tuple<moeblas_type, int64_t, int64_t>>{{MOEBLAS_Q4_K, 2048, 4096},
                                                                 {MOEBLAS_Q6_K, 67, 1792},
                                                                 {MOEBLAS_MXFP4, 2880, 2880},
                                                                 {MOEBLAS_Q8_0, 4096, 1056},
                                                                 {MOEBLAS_IQ2_XXS, 300, 2304},
                                                                 {MOEBLAS_BF16, 130, 2051}}) {
        const Tensor matrix = Tensor(type, 1, rows, columns).randomize(random);
        for (const int64_t tokens : {1, 4, 7, 16, 50, 100, 128, 200}) {
            SCOPED_TRACE(testing::Message() << describe_type(type).name << ", " << tokens << " tokens");
            const std::vector<float> x = gaussian(random, tokens * columns);
            const std::vector<float> split = multiply_on(splitting, matrix, x, MOEBLAS_PRECISION_BF16);
            EXPECT_LT(largest_difference(split, multiply_on(card, matrix, x, MOEBLAS_PRECISION_BF16)), 2e-4);
            EXPECT_EQ(split, multiply_on(splitting, matrix, x, MOEBLAS_PRECISION_BF16));
        }
    }
}

TEST_F(Engine, GemmsOfOneInputMaySplitToo) {
    constexpr int64_t kColumns = 2048;
    const Device splitting("cuda", {.batch_dependent = 1});
    const std::array matrices = {Tensor(MOEBLAS_Q4_K, 1, 4096, kColumns).randomize(random),
                                 Tensor(MOEBLAS_Q4_K, 1, 512, kColumns).randomize(random),
                                 Tensor(MOEBLAS_Q6_K, 1, 500, kColumns).randomize(random)};
    for (const int64_t tokens : {1, 9, 64}) {
        const std::vector<float> x = gaussian(random, tokens * kColumns);
        const Buffer in(splitting, x);
        std::deque<GemmPlan> plans;
        std::deque<Weights> weights;
        std::deque<Buffer> outputs;
        std::vector<Gemm> gemms;
        for (const Tensor& matrix : matrices) {
            const moeblas_gemm_desc desc{0, matrix.type, MOEBLAS_PRECISION_BF16, matrix.rows, kColumns};
            const Buffer& y = outputs.emplace_back(splitting, std::vector<float>(tokens * matrix.rows, NAN));
            gemms.push_back({&plans.emplace_back(splitting, desc),
                             {0, tokens, weights.emplace_back(splitting, matrix.get()).get(), in.view(MOEBLAS_F32),
                              y.view(MOEBLAS_F32)}});
        }
        const Buffer workspace(splitting, plans[0].workspace(tokens));
        run_gemms(gemms, workspace.get());
        for (size_t at = 0; at < matrices.size(); ++at)
            EXPECT_LT(largest_difference(outputs[at].read<float>(),
                                         multiply_on(card, matrices.at(at), x, MOEBLAS_PRECISION_BF16)),
                      2e-4);
    }
}

TEST_F(Engine, ARouterIsAGemmAndARoute) {
    constexpr int32_t kExperts = 40, kTopK = 6;
    constexpr int64_t kHidden = 520;
    const auto routing =
        sized(moeblas_route_desc{.experts = kExperts, .top_k = kTopK, .scoring = MOEBLAS_SIGMOID, .renormalize = 1});
    const RouterPlan router(card, {.routing = &routing, .hidden = kHidden});
    const Device cpu;
    const RoutePlan route(cpu, routing);
    for (const auto& [type, tokens] : {std::pair<moeblas_type, int64_t>{MOEBLAS_F32, 1}, {MOEBLAS_BF16, 70}}) {
        const Tensor matrix = Tensor(type, 1, kExperts, kHidden).randomize(random);
        const std::vector<float> x = gaussian(random, tokens * kHidden), selection = gaussian(random, kExperts, 0.1F);
        const std::vector<float> logits = multiply_on(cpu, matrix, x, MOEBLAS_PRECISION_F32);
        std::vector<int32_t> ids(tokens * kTopK);
        std::vector<float> weights(ids.size());
        route.run({0, tokens, view(logits), view(selection), {}, view(ids), view(weights)},
                  Buffer(cpu, route.workspace(tokens)));

        const Buffer card_x(card, x), card_matrix(card, matrix.bytes), card_selection(card, selection);
        const Buffer card_ids(card, 4 * std::ssize(ids)), card_weights(card, 4 * std::ssize(ids));
        const Buffer workspace(card, router.workspace(tokens));
        moeblas_router_args args{.tokens = tokens,
                                 .x = card_x.view(MOEBLAS_F32),
                                 .matrix = card_matrix.view(type),
                                 .selection_bias = card_selection.view(MOEBLAS_F32),
                                 .ids = card_ids.view(MOEBLAS_I32),
                                 .weights = card_weights.view(MOEBLAS_F32)};
        router.run(args, workspace);
        EXPECT_EQ(card_ids.read<int32_t>(), ids);
        EXPECT_LT(largest_difference(card_weights.read<float>(), weights), 1e-5);
        args.matrix.offset = 8;
        EXPECT_EQ(status_of([&] { router.run(args, workspace); }), MOEBLAS_INVALID_ARGUMENT);
    }
    EXPECT_EQ(status_of([&] { RouterPlan(cpu, {.routing = &routing, .hidden = kHidden}); }), MOEBLAS_UNSUPPORTED);
}

}  // namespace
}  // namespace moeblas::test
