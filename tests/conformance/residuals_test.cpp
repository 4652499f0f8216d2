// Blocks of int8 activations with outliers get a residual, which kernels add on a path of its own.
// loud_channels_test.cpp shows that it is accurate. These cases look for blocks that it misses.
#include <algorithm>

#include "conformance/cases.hpp"

namespace moeblas::test {
namespace {

MOEBLAS_CONFORMANCE_SUITE(Residuals, kTargets);

// The loud values have weights of zero, and int8 holds the others exactly, so one lost residual is far past the bar.
// Of the last four tokens, one has no loud value, and one has a loud value in every block.
TEST_P(Residuals, AreAllFoundInRowsOfAnyLength) {
    if (!auto_is_int8()) GTEST_SKIP() << "activations are not int8 here";
    constexpr int64_t kTokens = 20, kRows = 37;
    for (const int64_t blocks : {1, 33, 128, 129, 283}) {
        current_case = text(blocks, " blocks");
        const int64_t columns = 32 * blocks;
        Random random = case_random();
        Tensor tensor = Tensor(MOEBLAS_Q8_0, 1, kRows, columns).randomize(random);
        for (size_t at = 0; at < tensor.bytes.size(); at += 34) tensor.bytes[at + 3] = 0;
        std::vector<float> x = inputs(random, kTokens, columns, Inputs::kLossless, MOEBLAS_F32);
        for (int64_t block = 0; block < kTokens * blocks; ++block) {
            constexpr std::array<uint64_t, 4> kPercentLoud = {0, 100, 30, 3};
            if (random() % 100 < kPercentLoud.at(block / blocks % 4)) x[32 * block + 1] = 127 * 1024;
        }
        const moeblas_tensor stored = tensor.get();
        std::vector<double> expected(kTokens * kRows);
        reference::gemm({.tokens = kTokens, .weights = &stored, .x = x.data(), .y = expected.data()});

        const Weights weights(device(), stored);
        const GemmPlan plan(device(), {.type = tensor.type, .rows = kRows, .columns = columns});
        const Matrix device_x(x, columns);
        const auto last_tokens = [&](int64_t count, const Placement& placement) {
            const Matrix y = Matrix::output(count, kRows, placement);
            run(plan, moeblas_gemm_args{0, count, weights.get(), device_x.view(kTokens - count), y.view()});
            return y.floats();
        };
        expect_conforms({kTokens, kRows, last_tokens}, expected, gemm_bar(MOEBLAS_PRECISION_F32), {}, true);
    }
}

TEST_P(Residuals, ReachGateAndUpAlikeInAnyBatch) {
    check_moe(all_of_type(MOEBLAS_Q4_0),
              {.precision = precision(), .inputs = Inputs::kOutliers, .sweep = true, .rms = Rms::kOfToken});
}

}  // namespace
}  // namespace moeblas::test
