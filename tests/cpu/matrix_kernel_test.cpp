// The bf16 kernels, on AMX and on its stand-in, and which experts take them.
#include <gtest/gtest.h>

#include "fixtures.hpp"
#include "plain_tiles.hpp"

namespace moeblas::impl::cpu {
namespace {

std::vector<float> gemm(const Context& context, const Matrices& matrix, std::span<const float> x, Precision precision,
                        bool borrow = false) {
    const auto weights = matrix.pack(context.set, {.borrow = borrow});
    const auto [experts, rows, columns] = matrix.tensor().shape;
    const int64_t tokens = std::ssize(x) / columns;
    const auto plan = make_plan(context, GemmProblem{weights->layout(), rows, columns, precision});
    std::vector<float> y(tokens * rows);
    plan->run({tokens, {weights.get()}, view(x.data(), columns), view(y.data(), rows), 1, 0},
              Workspace(plan->workspace_bytes(tokens)).address(), nullptr);
    return y;
}

// The stand-in, and the real unit where there is one.
class MatrixKernelTest : public testing::TestWithParam<std::tuple<bool, Format>> {
protected:
    void SetUp() override {
        if (is_real_) set_ = choose_instruction_set();
        if (set_.kernels->bf16_pipelines == nullptr) GTEST_SKIP() << "this processor has no matrix unit";
    }

    const bool is_real_ = std::get<bool>(GetParam());
    const Format& format_ = std::get<Format>(GetParam());
    InstructionSet set_ = with_plain_tiles();
};

INSTANTIATE_TEST_SUITE_P(Cpu, MatrixKernelTest, testing::Combine(testing::Bool(), testing::ValuesIn(formats())),
                         [](const auto& info) {
                             return (std::get<bool>(info.param) ? "amx_" : "plain_") +
                                    std::string(std::get<Format>(info.param).name);
                         });

// 17, 33 and 49 tokens take one more register each, and 135 are two batches, or three if borrowed.
TEST_P(MatrixKernelTest, GivesATokenTheSameBitsInAnyBatch) {
    constexpr int64_t kRows = 37, kMostTokens = 135;
    const int64_t columns = 512 + (format_.block_values == kSuperblock ? 1 : 3) * format_.block_values;
    const Matrices matrix(format_, {1, kRows, columns});
    const std::vector<float> x = gaussian(kMostTokens * columns);
    const std::vector<float> all = gemm({set_, 1}, matrix, x, Precision::kBf16);
    EXPECT_LT(relative_error(all, matrix.product(x)), 3.5e-3);

    // As if another library had left its shapes behind.
    const TileConfig others{.palette = 1, .row_bytes = {8}, .rows = {3}};
    for (const auto& [tokens, borrow] :
         {std::pair{1, false}, {16, true}, {17, false}, {33, true}, {49, false}, {128, false}, {135, true}}) {
        SCOPED_TRACE(tokens);
        PlainTiles::config = others;
        const std::vector<float> some =
            gemm({set_, 1}, matrix, std::span(x).first(tokens * columns), Precision::kBf16, borrow);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin()));
        EXPECT_EQ(std::memcmp(&PlainTiles::config, &others, sizeof(others)), 0);
    }
}

// Each token picks one column. A minimum is subtracted in f32, so it may leave a little of the row's largest weight.
TEST_P(MatrixKernelTest, RoundsEachWeightToANeighbourWithoutBias) {
    constexpr int64_t kSize = 256;
    const Matrices matrix(format_, {1, kPanelRows, kSize});
    std::vector<float> x(kSize * kSize);
    for (int64_t token = 0; token < kSize; ++token) x[token * kSize + token] = 1;
    const std::vector<float> rounded = gemm({set_, 1}, matrix, x, Precision::kBf16);
    const std::vector<double> exact = matrix.product(x);
    const double slack = format_.layout.has_minimum() ? 0x1p-14 * std::ranges::max(exact) : 0;
    double along = 0, norm = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
        const auto weight = static_cast<float>(exact[i]);
        const bool fits = bf16_to_float(float_to_bf16(weight)) == weight;
        ASSERT_NEAR(rounded[i], weight, (fits && slack == 0 ? 0 : std::abs(weight) * 0x1p-7) + slack) << i;
        along += rounded[i] * exact[i];
        norm += exact[i] * exact[i];
    }
    EXPECT_NEAR(along / norm, 1, 1e-3);
}

TEST(MatrixUnit, TakesAutoOnlyWhereResultsMayDependOnTheBatch) {
    const std::vector<float> x = gaussian(64 * 256);
    const auto uses_unit = [&](const char* type, bool batch_dependent, Precision precision, int64_t tokens,
                               bool borrow = false) {
        PlainTiles::products = 0;
        const Format& format = *find_format(type);
        gemm({with_plain_tiles(), 1, batch_dependent}, {format, {1, 32, 256}}, std::span(x).first(tokens * 256),
             precision, borrow);
        return PlainTiles::products > 0;
    };
    EXPECT_TRUE(uses_unit("q4_k", true, Precision::kAuto, 64));
    EXPECT_TRUE(uses_unit("q4_k", true, Precision::kAuto, 16));
    EXPECT_TRUE(uses_unit("q4_k", true, Precision::kAuto, 64, true));
    EXPECT_FALSE(uses_unit("q4_k", true, Precision::kAuto, 16, true));
    EXPECT_FALSE(uses_unit("q4_k", true, Precision::kAuto, 1));
    EXPECT_FALSE(uses_unit("q4_k", false, Precision::kAuto, 64));
    EXPECT_FALSE(uses_unit("q4_k", true, Precision::kInt8, 64));
    EXPECT_FALSE(uses_unit("q4_k", true, Precision::kF32, 64));
    EXPECT_FALSE(uses_unit("f16", true, Precision::kAuto, 64));
}

// Gate and up share the rows of sums for up to 64 pairs, and their columns beyond. The output is more than one band.
TEST(MatrixUnit, GivesALayersTokenTheSameBitsInAnyBatch) {
    constexpr int64_t kHidden = 544, kWidth = 160, kMostTokens = 135;
    const auto gate = Matrices(*find_format("q8_0"), {1, kWidth, kHidden}).pack(with_plain_tiles());
    const auto up = Matrices(*find_format("q4_0"), {1, kWidth, kHidden}).pack(with_plain_tiles());
    const auto down = Matrices(*find_format("q4_0"), {1, kHidden, kWidth}).pack(with_plain_tiles());
    const MoeProblem problem{1,
                             1,
                             kHidden,
                             kWidth,
                             gate->layout(),
                             up->layout(),
                             down->layout(),
                             {Activation::kSilu},
                             false,
                             Precision::kBf16};
    const auto plan = make_plan({with_plain_tiles(), 1}, problem);
    const std::vector<float> x = gaussian(kMostTokens * kHidden);
    const auto layer = [&](int64_t tokens) {
        std::vector<float> y(tokens * kHidden);
        plan->run({.tokens = tokens,
                   .gate = {gate.get()},
                   .up = {up.get()},
                   .down = {down.get()},
                   .x = view(x.data(), kHidden),
                   .y = view(y.data(), kHidden)},
                  Workspace(plan->workspace_bytes(tokens)).address(), nullptr);
        return y;
    };
    const std::vector<float> all = layer(kMostTokens);
    for (const int64_t tokens : {1, 64, 65, 128})
        EXPECT_TRUE(std::ranges::equal(layer(tokens), std::span(all).first(tokens * kHidden))) << tokens;
}

// Experts 0 and 2 are busy, 1 and 3 have a few pairs, and -1 is absent. Gate and up differ in their int8 inputs.
TEST(MatrixUnit, IsChosenForEachExpertByItsPairs) {
    constexpr int32_t kExperts = 4, kTopK = 2;
    constexpr int64_t kTokens = 40, kSize = 256;
    const auto stack = [](std::string_view type) {
        return Matrices(*find_format(type), {kExperts, kSize, kSize}).pack(with_plain_tiles());
    };
    const auto gate = stack("q4_k"), up = stack("q4_0"), down = stack("q6_k");
    const std::vector<float> x = gaussian(kTokens * kSize);
    std::vector<int32_t> ids{1, 3, 0, 1, 3, 2, -1, 1, 2, -1, -1, -1};
    while (std::ssize(ids) < kTokens * kTopK) ids.insert(ids.end(), {2, 0});
    std::vector<int32_t> orders(2 * kExperts * kSize);
    for (int64_t i = 0; i < std::ssize(orders); ++i) orders[i] = static_cast<int32_t>((7 * i + i / kSize) % kSize);

    for (const bool reordered : {false, true}) {
        SCOPED_TRACE(reordered);
        const auto order = [&](int64_t first) {
            return reordered ? view(orders.data() + first * kSize, kSize) : View{};
        };
        const auto layer = [&](const std::vector<int32_t>& with, Precision precision) {
            const auto plan = make_plan({with_plain_tiles(), 1, true}, MoeProblem{.experts = kExperts,
                                                                                  .top_k = kTopK,
                                                                                  .hidden = kSize,
                                                                                  .width = kSize,
                                                                                  .gate = gate->layout(),
                                                                                  .up = up->layout(),
                                                                                  .down = down->layout(),
                                                                                  .activation = {Activation::kSilu},
                                                                                  .precision = precision,
                                                                                  .reordered = reordered});
            std::vector<float> y(x.size());
            plan->run({.tokens = kTokens,
                       .gate = {.weights = gate.get(), .order = order(0)},
                       .up = {.weights = up.get(), .order = order(kExperts)},
                       .down = {down.get()},
                       .ids = {view(with.data(), kTopK)},
                       .x = view(x.data(), kSize),
                       .y = view(y.data(), kSize)},
                      Workspace(plan->workspace_bytes(kTokens)).address(), nullptr);
            return y;
        };
        const auto only = [&](int32_t parity) {
            std::vector<int32_t> some = ids;
            std::ranges::replace_if(
                some, [&](int32_t id) { return id % 2 != parity; }, -1);
            return some;
        };
        std::vector<float> expected = layer(only(0), Precision::kBf16);
        std::ranges::transform(expected, layer(only(1), Precision::kInt8), expected.begin(), std::plus());
        EXPECT_EQ(layer(ids, Precision::kAuto), expected);
    }
}

}  // namespace
}  // namespace moeblas::impl::cpu
