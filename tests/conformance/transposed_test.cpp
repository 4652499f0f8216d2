// gemm and moe_gemm with `transposed`.
#include <algorithm>
#include <cmath>

#include "conformance/harness.hpp"

namespace moeblas::test {
namespace {

class TransposedConformance : public Conformance {
protected:
    void SetUp() override {
        Conformance::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        if (on_cpu() || (on("cuda") && precision() != MOEBLAS_PRECISION_FP8)) return;
        const moeblas_gemm_desc desc{
            .type = type(), .precision = precision(), .rows = 256, .columns = 256, .transposed = 1};
        ASSERT_EQ(status_of([&] { GemmPlan(device(), desc); }), MOEBLAS_UNSUPPORTED);
        GTEST_SKIP() << "the device has no transposed product in this precision";
    }

    // In `auto`, the CPU does not round a gradient.
    static double bar() {
        return gemm_bar(on_cpu() && precision() == MOEBLAS_PRECISION_AUTO ? MOEBLAS_PRECISION_F32 : precision());
    }
};

std::vector<double> times_expert(const Tensor& tensor, int64_t expert, std::span<const float> x) {
    moeblas_tensor one = tensor.get();
    one.experts = 1;
    one.data = tensor.bytes.data() + expert * tensor.rows * tensor.row_bytes();
    const int64_t tokens = std::ssize(x) / tensor.rows;
    std::vector<double> y(tokens * tensor.columns);
    reference::gemm({.tokens = tokens, .weights = &one, .x = x.data(), .y = y.data(), .transposed = 1});
    return y;
}

struct TransposedCase {
    int64_t tokens, rows, columns;  // columns are rounded up to whole blocks
    Placement x, y;
    bool sweep = false, borrow = false;
    float alpha = 1, beta = 0;
    bool input_per_pair = false, combine = false, scales = false, gated = false;  // of moe_gemm
};

struct TransposedGemm : TransposedConformance {
    static void check(const TransposedCase& c) {
        const int64_t columns = whole_blocks(c.columns, type());
        current_case = text(describe_type(type()).name, " T=", c.tokens, " N=", c.rows, " K=", columns, " x ", c.x,
                            " alpha=", c.alpha, " beta=", c.beta, c.borrow ? " borrowed" : "");
        Random random = case_random();
        const Tensor tensor = Tensor(type(), 1, c.rows, columns).randomize(random);
        const std::vector<float> x = inputs(random, c.tokens, c.rows, Inputs::kGaussian, c.x.type);
        const std::vector<float> before = rounded(gaussian(random, c.beta != 0 ? c.tokens * columns : 0), c.y.type);
        const std::vector<double>& expected = remembered([&] {
            std::vector<double> y = times_expert(tensor, 0, x);
            for (size_t i = 0; i < y.size(); ++i)
                y[i] = c.alpha * y[i] + (c.beta != 0 ? double{c.beta} * before[i] : 0);
            return y;
        });

        moeblas_tensor stored = tensor.get();
        const Memory borrowed(c.borrow ? std::ssize(tensor.bytes) : 0);
        if (c.borrow) {
            borrowed.write(tensor.bytes);
            stored.data = borrowed.get().data;
        }
        const Weights weights(device(), stored, {.borrow = c.borrow});
        const GemmPlan plan(device(), {0, type(), precision(), c.rows, columns, c.tokens, 1});
        const Matrix device_x(x, c.rows, c.x);
        const auto last_tokens = [&](int64_t count, const Placement& placement) {
            const Matrix y =
                Matrix::output(count, columns, placement, std::span(before).last(c.beta != 0 ? count * columns : 0));
            run(plan, moeblas_gemm_args{.tokens = count,
                                        .weights = weights.get(),
                                        .x = device_x.view(c.tokens - count),
                                        .y = y.view(),
                                        .alpha = &c.alpha,
                                        .beta = c.beta});
            return y.floats();
        };
        expect_conforms({c.tokens, columns, last_tokens}, expected, bar(), c.y, c.sweep);
    }
};
MOEBLAS_INSTANTIATE(TransposedGemm, kTypesAndPrecisions);

TEST_P(TransposedGemm, HoldsTheBarOnAnyShape) {
    check({.tokens = 17, .rows = 165, .columns = 601, .y = {MOEBLAS_BF16}});
    check({.tokens = 17, .rows = 1, .columns = 77});
    check({.tokens = 70, .rows = 40, .columns = 1});
    if (on("cuda")) check({.tokens = 350, .rows = 700, .columns = 1000, .x = {MOEBLAS_BF16}});
    if (on_cpu()) check({.tokens = 3, .rows = 37, .columns = 601, .borrow = true});
}

struct TransposedGemmKinds : TransposedGemm {};
MOEBLAS_INSTANTIATE(TransposedGemmKinds, kPrecisions);

TEST_P(TransposedGemmKinds, HaveTheSameBitsAtEveryBatchSize) {
    check({.tokens = 140, .rows = 300, .columns = 96, .sweep = true});
}

TEST_P(TransposedGemmKinds, TakeEveryTypeAndPlacement) {
    for (const moeblas_type element : {MOEBLAS_F32, MOEBLAS_F16, MOEBLAS_BF16}) {
        check({20, 67, 160, {element, 3, 1}, {element, 1, 3}, false, false, -0.75F, 0.5F});
    }
    check({.tokens = 20, .rows = 67, .columns = 160, .alpha = 0, .beta = 2});
}

TEST_P(TransposedGemmKinds, RefuseWhatAGradientDoesNotHave) {
    const Weights weights(device(), Tensor(type(), 1, 32, 32).get());
    const Matrix x(std::vector<float>(32), 32);
    const Matrix y = Matrix::output(1, 32);
    const GemmPlan plan(device(), {.type = type(), .rows = 32, .columns = 32, .transposed = 1});
    EXPECT_EQ(status_of([&] {
                  run(plan, moeblas_gemm_args{0, 1, weights.get(), x.view(), y.view(), x.view()});
              }),
              MOEBLAS_INVALID_ARGUMENT);
    moeblas_moe_gemm_desc desc{
        .experts = 1, .top_k = 1, .rows = 33, .columns = 32, .activation = MOEBLAS_SILU, .transposed = 1};
    EXPECT_EQ(status_of([&] { MoeGemmPlan(device(), desc); }), MOEBLAS_INVALID_ARGUMENT);
    desc.activation = MOEBLAS_IDENTITY;
    desc.gated = 1;
    EXPECT_EQ(status_of([&] { MoeGemmPlan(device(), desc); }), MOEBLAS_UNSUPPORTED);
}

struct TransposedMoeGemm : TransposedConformance {
    static constexpr int32_t kStack = 9;
    static constexpr int32_t kSlots = 4;

    static void check(const TransposedCase& c) {
        const int64_t columns = whole_blocks(c.columns, type());
        const int64_t pairs = c.tokens * kSlots;
        const int64_t x_rows = c.input_per_pair ? kSlots : 1;
        current_case =
            text(describe_type(type()).name, " T=", c.tokens, " N=", c.rows, " K=", columns, " x ", c.x,
                 c.input_per_pair ? " per-pair" : "", c.combine ? " combine" : "", c.scales ? " scales" : "");
        Random random = case_random();
        const Tensor tensor = Tensor(type(), kStack, c.rows, columns).randomize(random);
        const Tensor gate = Tensor(type(), c.gated ? kStack : 1, c.rows, columns).randomize(random);
        const int64_t x_columns = c.gated ? 2 * c.rows : c.rows;
        const std::vector<float> x = inputs(random, c.tokens * x_rows, x_columns, Inputs::kGaussian, c.x.type);
        const std::vector<int32_t> ids = skewed_ids(random, c.tokens, kSlots, kStack);
        const std::vector<float> scales = routing_weights(random, c.scales ? kStack : 0);
        const std::vector<float> shares = routing_weights(random, c.combine ? pairs : 0);
        const std::vector<float> addend = rounded(gaussian(random, c.combine ? c.tokens * columns : 0, 0.1F), c.y.type);
        const std::vector<double>& expected = remembered([&] {
            std::vector<double> y(addend.begin(), addend.end());
            if (!c.combine) y.assign(pairs * columns, NAN);
            for (int64_t pair = 0; pair < pairs; ++pair) {
                if (ids[pair] < 0 || ids[pair] >= kStack) continue;
                const std::span row = std::span(x).subspan(pair * x_rows / kSlots * x_columns, x_columns);
                std::vector<double> z = times_expert(tensor, ids[pair], row.last(c.rows));
                if (c.gated)
                    std::ranges::transform(z, times_expert(gate, ids[pair], row.first(c.rows)), z.begin(), std::plus());
                for (int64_t k = 0; k < columns; ++k) {
                    const double value = z[k] * (c.scales ? scales[ids[pair]] : 1);
                    if (c.combine) y[pair / kSlots * columns + k] += shares[pair] * value;
                    if (!c.combine) y[pair * columns + k] = value;
                }
            }
            return y;
        });

        const MoeGemmPlan plan(device(), {.experts = kStack,
                                          .top_k = kSlots,
                                          .rows = c.rows,
                                          .columns = columns,
                                          .max_tokens = c.tokens,
                                          .type = type(),
                                          .gated = c.gated,
                                          .gate_type = c.gated ? type() : 0,
                                          .input_per_pair = c.input_per_pair,
                                          .combine = c.combine,
                                          .precision = precision(),
                                          .transposed = 1});
        const Weights weights(device(), tensor.get());
        const Weights device_gate(device(), gate.get());
        const Matrix device_x(x, x_columns, c.x);
        const Matrix device_ids(ids, kSlots);
        const Matrix device_scales(scales, kStack);
        const Matrix device_shares(shares, kSlots);
        const auto last_tokens = [&](int64_t count, const Placement& placement) {
            const int64_t first = c.tokens - count;
            const Sorted sorted = sort_pairs(kStack, kSlots, count, device_ids.view(first));
            const Matrix y = Matrix::output(c.combine ? count : count * kSlots, columns, placement,
                                            std::span(addend).last(c.combine ? count * columns : 0));
            run(plan, moeblas_moe_gemm_args{.tokens = count,
                                            .weights = weights.get(),
                                            .gate = c.gated ? device_gate.get() : nullptr,
                                            .offsets = sorted.offsets.view(),
                                            .positions = sorted.positions.view(),
                                            .x = device_x.view(first * x_rows),
                                            .routing_weights = device_shares.view(first),
                                            .addend = c.combine ? y.view() : moeblas_view{},
                                            .y = y.view(),
                                            .scales = device_scales.view()});
            return y.floats();
        };
        expect_conforms({c.tokens, columns, last_tokens}, expected, bar(), c.y, c.sweep);
    }
};
MOEBLAS_INSTANTIATE(TransposedMoeGemm, kSomeTypesAndPrecisions);

TEST_P(TransposedMoeGemm, HoldsTheBar) {
    check({.tokens = 80, .rows = 45, .columns = 300, .x = {MOEBLAS_BF16, 3, 1}, .y = {MOEBLAS_F16, 1, 3}});
    check({.tokens = 20, .rows = 140, .columns = 300, .input_per_pair = true, .combine = true, .scales = true});
    if (on("cuda")) check({.tokens = 190, .rows = 328, .columns = 600, .input_per_pair = true, .gated = true});
}

struct TransposedMoeGemmKinds : TransposedMoeGemm {};
MOEBLAS_INSTANTIATE(TransposedMoeGemmKinds, kPrecisions);

TEST_P(TransposedMoeGemmKinds, HaveTheSameBitsAtEveryBatchSize) {
    for (const bool per_pair : {false, true}) {
        for (const bool combine : {false, true}) {
            check({.tokens = 140,
                   .rows = 45,
                   .columns = 64,
                   .sweep = true,
                   .input_per_pair = per_pair,
                   .combine = combine});
        }
    }
}

}  // namespace
}  // namespace moeblas::test
