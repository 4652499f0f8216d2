// Inputs that have broken other MoE kernels, with results worked out by hand. Those about routing are in
// route_test.cpp, and those about reusing a plan in reuse_test.cpp.
#include <algorithm>
#include <cmath>

#include "conformance/harness.hpp"
#include "conformance/packed_experts.hpp"

namespace moeblas::test {
namespace {

constexpr int64_t kWidth = 32;

moeblas_precision test_precision() { return Conformance::GetParam().precision.value_or(MOEBLAS_PRECISION_AUTO); }

// y must be `pattern` over and over. A zero must be exact.
void expect_repeats(const std::vector<float>& y, const std::vector<double>& pattern) {
    const bool floats_in_int8 =
        test_precision() == MOEBLAS_PRECISION_INT8 && Conformance::GetParam().type == MOEBLAS_BF16;
    const bool bf16_operands = test_precision() == MOEBLAS_PRECISION_BF16 ||
                               (!on_cpu() && (test_precision() == MOEBLAS_PRECISION_AUTO || floats_in_int8));
    const double tolerance = bf16_operands ? 8e-3 : 1e-3;
    ASSERT_FALSE(y.empty());
    for (size_t i = 0; i < y.size(); ++i) {
        const double expected = pattern[i % pattern.size()];
        if (!(std::abs(y[i] - expected) <= tolerance * std::abs(expected)))
            FAIL() << "element " << i << " = " << y[i] << ", not " << expected;
    }
}

// Runs `check(tokens)` at each batch size, since such faults tend to live on one dispatch path.
void at_each_batch_size(const std::string& name, const std::function<void(int64_t)>& check) {
    for (const int64_t tokens : hazard_batches()) {
        current_case = text(name, " T=", tokens);
        check(tokens);
    }
}

class Product {
public:
    explicit Product(const Tensor& tensor)
        : rows_(tensor.rows),
          columns_(tensor.columns),
          weights_(device(), tensor.get()),
          plan_(device(), {0, tensor.type, test_precision(), rows_, columns_}) {}

    std::vector<float> operator()(const std::vector<float>& values) const {
        const int64_t tokens = std::ssize(values) / columns_;
        const Matrix x(values, columns_);
        const Matrix y = Matrix::output(tokens, rows_);
        run(plan_, moeblas_gemm_args{0, tokens, weights_.get(), x.view(), y.view()});
        return y.floats();
    }
    void expect(const std::string& name, float x, const std::vector<double>& row) const {
        at_each_batch_size(
            name, [&](int64_t tokens) { expect_repeats((*this)(std::vector<float>(tokens * columns_, x)), row); });
    }

private:
    int64_t rows_, columns_;
    Weights weights_;
    GemmPlan plan_;
};

// Ungated experts whose down passes on the mean of its inputs. With x all ones, expert e yields `yields(e)`.
Experts yielding(int32_t count, const std::function<float(int64_t)>& yields, moeblas_type type = MOEBLAS_Q4_0) {
    return {.up = Tensor(type, count, kWidth, kWidth).fill([&](int64_t expert, int64_t) {
                return yields(expert) / kWidth;
            }),
            .down = Tensor(type, count, kWidth, kWidth).fill([&](int64_t expert, int64_t) {
                return std::isnan(yields(expert)) ? NAN : 1.0F / kWidth;
            })};
}

// Every weight of expert e is e + 1.
Experts ramp(int32_t count) {
    return yielding(count, [](int64_t expert) { return static_cast<float>(kWidth * (expert + 1)); });
}

struct Slots {
    std::vector<int32_t> ids;
    std::vector<float> weights;
    float x = 1;
    moeblas_type output = MOEBLAS_F32;
    uint8_t stale = 0xff;

    Slots times(int64_t count) const { return {repeated(ids, count), repeated(weights, count), x, output, stale}; }
};

// The same sum by two roads: moeblas_moe, and moeblas_moe_gemm on up alone.
class Mixer {
public:
    Mixer(const Experts& experts, int32_t top_k)
        : experts_(static_cast<int32_t>(experts.up.experts)),
          top_k_(top_k),
          packed_(experts, {.top_k = top_k, .precision = test_precision()}),
          combine_(device(), {.experts = experts_,
                              .top_k = top_k,
                              .rows = kWidth,
                              .columns = kWidth,
                              .type = experts.up.type,
                              .combine = 1,
                              .precision = test_precision()}) {}

    // The output of the first, then that of the second.
    std::vector<float> operator()(const Slots& slots) const {
        const int64_t tokens = std::ssize(slots.ids) / top_k_;
        const Matrix x(std::vector<float>(tokens * kWidth, slots.x), kWidth);
        const Matrix ids(slots.ids, top_k_);
        const Matrix weights(slots.weights, top_k_);
        const Matrix y = Matrix::output(2 * tokens, kWidth, {slots.output});
        moeblas_moe_args args = packed_.args(tokens);
        args.x = x.view();
        args.ids = ids.view();
        args.routing_weights = weights.view();
        args.y = y.view();
        run(packed_.plan(), args, slots.stale);
        const Sorted sorted = sort_pairs(experts_, top_k_, tokens, ids.view());
        run(combine_,
            moeblas_moe_gemm_args{.tokens = tokens,
                                  .weights = args.up,
                                  .offsets = sorted.offsets.view(),
                                  .positions = sorted.positions.view(),
                                  .x = x.view(),
                                  .routing_weights = weights.view(),
                                  .y = y.view(tokens)},
            slots.stale);
        return y.floats();
    }
    void expect(const std::string& name, const Slots& token, double value) const {
        at_each_batch_size(name, [&](int64_t tokens) { expect_repeats((*this)(token.times(tokens)), {value}); });
    }
    // For a ramp and unweighted slots.
    void expect_ramp(const std::vector<int32_t>& ids) const {
        current_case = text("R=", top_k_, " T=", ids.size() / top_k_);
        std::vector<double> expected;
        for (auto slot = ids.begin(); slot != ids.end();) {
            double sum = 0;
            for (int32_t s = 0; s < top_k_; ++s) sum += kWidth * (*slot++ + 1);
            expected.insert(expected.end(), kWidth, sum);
        }
        expect_repeats((*this)({ids}), expected);
    }

private:
    int32_t experts_, top_k_;
    PackedExperts packed_;
    MoeGemmPlan combine_;
};

// Every pair goes to expert 0 of one.
void expect_glu(const moeblas_tensor& gate, const moeblas_tensor& up, moeblas_activation activation, float limit,
                const std::vector<double>& row) {
    const Weights gate_weights(device(), gate);
    const Weights up_weights(device(), up);
    const MoeGemmPlan plan(device(), {.experts = 1,
                                      .top_k = 1,
                                      .rows = up.rows,
                                      .columns = kWidth,
                                      .type = up.type,
                                      .gated = 1,
                                      .gate_type = gate.type,
                                      .activation = activation,
                                      .limit = limit,
                                      .precision = test_precision()});
    at_each_batch_size(text("activation ", activation, " giving ", row[0]), [&](int64_t tokens) {
        const Matrix x(std::vector<float>(tokens * kWidth, 1), kWidth);
        const Sorted sorted = sort_pairs(1, 1, tokens, Matrix(std::vector<int32_t>(tokens), 1).view());
        const Matrix y = Matrix::output(tokens, up.rows);
        run(plan, moeblas_moe_gemm_args{.tokens = tokens,
                                        .weights = up_weights.get(),
                                        .gate = gate_weights.get(),
                                        .offsets = sorted.offsets.view(),
                                        .positions = sorted.positions.view(),
                                        .x = x.view(),
                                        .y = y.view()});
        expect_repeats(y.floats(), row);
    });
}

// For a layer with a router that gives every expert the same logit.
void expect_layer(moeblas_layer_desc desc, moeblas_route_desc routing, double value) {
    const Tensor zeros(MOEBLAS_F32, 1, routing.experts, kWidth);
    const moeblas_tensor router = zeros.get();
    routing = sized(routing);
    desc.router = &router;
    desc.routing = &routing;
    const Layer layer(device(), desc, {.precision = test_precision()});
    at_each_batch_size("layer", [&](int64_t tokens) {
        const Matrix x(std::vector<float>(tokens * kWidth, 1), kWidth);
        const Matrix y = Matrix::output(tokens, kWidth);
        run(layer, moeblas_layer_args{0, tokens, x.view(), y.view()});
        expect_repeats(y.floats(), {value});
    });
}

// moeblas_moe on one expert, with the same x for every token.
void expect_expert(const Experts& experts, const std::vector<float>& token, double value,
                   moeblas_type output = MOEBLAS_F32) {
    const PackedExperts packed(experts, {.top_k = 1, .precision = test_precision()});
    at_each_batch_size(text("giving ", value), [&](int64_t tokens) {
        const Matrix x(repeated(token, tokens), std::ssize(token));
        const Matrix y = Matrix::output(tokens, std::ssize(token), {output});
        moeblas_moe_args args = packed.args(tokens);
        args.x = x.view();
        args.y = y.view();
        run(packed.plan(), args);
        expect_repeats(y.floats(), {value});
    });
}

// One ungated expert, whose down passes on the mean of its inputs.
Experts with_up(Tensor up) {
    const int64_t hidden = up.columns;
    return {.up = std::move(up), .down = Tensor(MOEBLAS_Q8_0, 1, hidden, kWidth).fill(1.0F / kWidth)};
}

// Every value is 6, under the scale byte of its row.
Tensor nvfp4_sixes(const std::vector<uint8_t>& scales) {
    Tensor tensor(MOEBLAS_NVFP4, 1, std::ssize(scales), 64);
    std::ranges::fill(tensor.bytes, 0x77);
    for (size_t row = 0; row < scales.size(); ++row) std::fill_n(&tensor.bytes[36 * row], 4, scales[row]);
    return tensor;
}

MOEBLAS_CONFORMANCE_SUITE(RangeHazard, kTypesAndPrecisions);

TEST_P(RangeHazard, NoIntermediateOverflowsOrVanishes) {
    const int64_t columns = whole_blocks(kWidth, type());
    const Product ones(Tensor(type(), 1, 3, columns).fill(1));
    for (const float x : {4096.0F, 1e30F, 1e-6F, 0.0F}) ones.expect(text("x=", x), x, {double{x} * columns});
    at_each_batch_size("x=1e-37", [&](int64_t tokens) {
        for (const float y : ones(std::vector<float>(tokens * columns, 1e-37F))) ASSERT_TRUE(y >= 0 && y < 1e-34F) << y;
    });
}

// A type whose scale is no f16 gets the far ends of its own range.
TEST_P(RangeHazard, SubnormalScalesCount) {
    std::vector<int> exponents = {-24, -20, -15, -14, 15};
    if (type() == MOEBLAS_MXFP4) exponents.insert(exponents.end(), {-110, -64, 64, 110});
    if (has_f32_scales(type())) exponents.insert(exponents.end(), {-64, 64});
    if (type() == MOEBLAS_NVFP4 || type() == MOEBLAS_F8_E4M3) exponents = {-9, -8, -7, -6, 8};
    if (type() == MOEBLAS_IQ1_S || type() == MOEBLAS_IQ1_M) exponents = {-27, -23, -18, -17, 12};
    const int64_t columns = whole_blocks(kWidth, type());
    std::vector<double> row;
    row.reserve(exponents.size());
    for (const int exponent : exponents) row.push_back(std::ldexp(columns, exponent));
    const auto power_of_two = [&](int64_t, int64_t n) { return std::ldexp(1.0F, exponents[n]); };
    Product(Tensor(type(), 1, std::ssize(row), columns).fill(power_of_two)).expect("", 1, row);
}

// `fp8` precision takes scales that span 27 binades, and must not round those that span more.
TEST_P(RangeHazard, EveryMxfp4CodeCountsUnderScalesFarApart) {
    if (type() != MOEBLAS_MXFP4) return;
    constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    for (const int binades : {27, 28, 40}) {
        Tensor tensor(MOEBLAS_MXFP4, 1, 16 * binades, 64);  // the second block of each row is zeros, with a scale of 0
        std::vector<double> row;
        for (int n = 0; n < tensor.rows; ++n) {
            uint8_t* block = &tensor.bytes[n * tensor.row_bytes()];
            block[0] = static_cast<uint8_t>(127 + 5 - n / 16);
            std::fill_n(block + 1, 16, n % 16 * 0x11);
            row.push_back(std::ldexp((n % 16 < 8 ? 32 : -32) * kMagnitudes[n % 8], 5 - n / 16));
        }
        Product(tensor).expect(text(binades, " binades"), 1, row);
    }
}

MOEBLAS_CONFORMANCE_SUITE(Hazard, kPrecisions);

TEST_P(Hazard, TheInputOfDownMayBeHugeOrTiny) {
    const Mixer mixer(ramp(4), 1);
    for (const float x : {4096.0F, 1e-9F, 0.0F}) mixer.expect(text("x=", x), {.ids = {3}, .x = x}, 128.0 * x);
}

TEST_P(Hazard, TheExtremeCode) {
    Tensor tensor = Tensor(MOEBLAS_Q8_0, 1, 1, kWidth).fill(1);
    std::fill(tensor.bytes.begin() + 2, tensor.bytes.end(), 0x80);
    Product(tensor).expect("", -127, {520192});
}

TEST_P(Hazard, TheOffsetCancels) {
    Tensor tensor = Tensor(MOEBLAS_Q4_0, 1, 1, kWidth).fill(1);
    std::fill(tensor.bytes.begin() + 2, tensor.bytes.end(), 0x88);
    const Product zeros(tensor);
    Random random;
    at_each_batch_size("",
                       [&](int64_t tokens) { expect_repeats(zeros(gaussian(random, tokens * kWidth, 1000)), {0}); });
}

// 64 * 6 * 448 is beyond f16.
TEST_P(Hazard, NothingNarrowsBeforeTheLastScale) {
    Experts experts = with_up(nvfp4_sixes(std::vector<uint8_t>(kWidth, 0x7e)));
    experts.up_scales = {0x1p-10F};
    expect_expert(experts, std::vector<float>(64, 1), 168, MOEBLAS_F16);
    std::swap(experts.up_scales, experts.down_scales);
    expect_expert(experts, std::vector<float>(64, 1), 168, MOEBLAS_F16);
}

TEST_P(Hazard, EveryFiniteNvfp4ScaleCounts) {
    std::vector<uint8_t> scales;
    std::vector<double> row;
    for (uint8_t byte = 0; byte < 0x7f; ++byte) {
        scales.push_back(byte);
        row.push_back(64 * 6 * (byte < 8 ? byte / 512.0 : std::ldexp(8 + byte % 8, byte / 8 - 10)));
    }
    Product(nvfp4_sixes(scales)).expect("", 1, row);
}

TEST_P(Hazard, GateAndUpKeepTheirOwnScales) {
    Experts experts = yielding(1, [](int64_t) { return 1.0F; });
    experts.gate = experts.up;
    experts.activation = MOEBLAS_SILU;
    experts.gate_scales = {1};
    experts.up_scales = {2};
    expect_expert(experts, std::vector<float>(kWidth, 1), 1.4621);
}

// GPTQ's g_idx[k] = k % 2, with scales 1 and 2.
TEST_P(Hazard, ColumnsFollowTheirOrder) {
    Experts experts = with_up(Tensor(MOEBLAS_INT4_G32, 1, kWidth, 64).fill(1));
    for (int64_t row = 0; row < kWidth; ++row) experts.up.bytes[38 * row + 20] = 0x40;
    for (int32_t k = 0; k < 64; ++k) experts.up_order.push_back(k % 32 * 2 + k / 32);
    std::vector<float> x(32, 1);
    x.resize(64);
    expect_expert(experts, x, 48);
}

TEST_P(Hazard, EveryZeroPointCounts) {
    for (const moeblas_type type : {MOEBLAS_INT4_G32, MOEBLAS_INT4_G128}) {
        const moeblas_type_info info = describe_type(type);
        Tensor nines = Tensor(type, 1, 17, info.block_values).fill(1);
        std::vector<double> row;
        for (int zero = 0; zero <= 16; ++zero) {
            nines.bytes[(zero + 1) * info.block_bytes - info.block_values / 2 - 1] = zero;
            row.push_back((9.0 - zero) * info.block_values);
        }
        Product(nines).expect(info.name, 1, row);
    }
}

TEST_P(Hazard, MoreRowsThanALaunchGrid) {
    for (const auto& [tokens, top_k] : {std::pair{8192, 8}, {70000, 1}}) {
        std::vector<int32_t> ids(tokens * top_k);
        for (int32_t pair = 0; int32_t & id : ids) id = pair++ % 11;
        Mixer(ramp(11), top_k).expect_ramp(ids);
    }
    expect_repeats(Product(Tensor(MOEBLAS_Q4_0, 1, 3, kWidth).fill(2))(std::vector<float>(70000 * kWidth, 1)), {64});
}

TEST_P(Hazard, RepeatedAndSkippedSlots) {
    const Mixer mixer(ramp(4), 2);
    mixer.expect("an expert twice", {{2, 2}, {0.25F, 0.75F}}, 96);
    mixer.expect("one skipped", {{1, -1}, {0.5F, 0.5F}}, 32);
    mixer.expect("both skipped", {{-1, -1}, {0.5F, 0.5F}}, 0);
    mixer.expect("an id of E", {{1, 4}, {0.5F, 0.5F}}, 32);
    mixer.expect("a skipped slot's weight is NaN", {{-1, 1}, {NAN, 0.5F}}, 32);
}

TEST_P(Hazard, StaleMemoryChangesNothing) {
    const Mixer mixer(ramp(4), 2);
    at_each_batch_size("", [&](int64_t tokens) {
        Slots slots = Slots{{1, -1, -1, -1, 4, 3}, {0.5F, 0.5F, 1, 1, 1, 0.3F}}.times(tokens);
        const std::vector<float> poisoned = mixer(slots);
        slots.stale = 0;
        expect_same_bits(poisoned, mixer(slots), kWidth);
    });
}

TEST_P(Hazard, UnusedExpertsAreNotRead) {
    const Mixer mixer(yielding(512, [](int64_t expert) { return expert == 0 ? 32 : expert == 511 ? 64 : NAN; }), 2);
    mixer.expect("", {{0, 511}}, 96);
    current_case = "T=0";
    EXPECT_TRUE(mixer({}).empty());
}

TEST_P(Hazard, Skew) {
    Mixer(ramp(384), 8).expect_ramp(std::vector<int32_t>(4096 * 8, 200));
    std::vector<int32_t> ids;
    for (int32_t expert = 0; const int count : {0, 1, 31, 32, 33}) ids.insert(ids.end(), count, expert++);
    std::ranges::shuffle(ids, Random());
    Mixer(ramp(384), 1).expect_ramp(ids);
}

// Kernels for one token share out K in rounds, which reuse their memory. This is small enough for a race detector.
TEST_P(Hazard, OneLongRowIsSummedWhole) {
    constexpr int64_t kColumns = 33 * 32;
    expect_repeats(Product(Tensor(MOEBLAS_Q4_0, 1, 1, kColumns).fill(1))(std::vector<float>(kColumns, 1)), {kColumns});
}

// Inputs always end at a guard page here, and outputs at guard bytes.
TEST_P(Hazard, TheLastTileStaysInBounds) {
    constexpr int32_t kTokens = 9;
    constexpr int32_t kTopK = 6;
    const Tensor tensor = Tensor(MOEBLAS_Q4_0, 7, 33, 96).fill([](int64_t expert, int64_t) { return expert + 1.0F; });
    const Weights weights(device(), tensor.get());
    const Matrix x(std::vector<float>(kTokens * 96, 1), 96);
    const Sorted sorted =
        sort_pairs(7, kTopK, kTokens, Matrix(repeated<int32_t>({6, 5, 4, 3, 2, 1}, kTokens), kTopK).view());
    const Matrix offsets(sorted.offsets.integers(), 8);
    const Matrix positions(sorted.positions.integers(), kTokens * kTopK);
    const Matrix y(std::vector<float>(kTokens * kTopK * 33, NAN), 33);
    run(MoeGemmPlan(
            device(),
            {.experts = 7, .top_k = kTopK, .rows = 33, .columns = 96, .type = tensor.type, .precision = precision()}),
        moeblas_moe_gemm_args{.tokens = kTokens,
                              .weights = weights.get(),
                              .offsets = offsets.view(),
                              .positions = positions.view(),
                              .x = x.view(),
                              .y = y.view()});
    std::vector<double> expected;
    for (int expert = 6; expert >= 1; --expert) expected.insert(expected.end(), 33, 96 * (expert + 1));
    expect_repeats(y.floats(), expected);
}

TEST_P(Hazard, TheCombineIsInF32AndInSlotOrder) {
    const std::vector<float> yields = {256, 1, -256};
    const Mixer mixer(yielding(3, [&](int64_t expert) { return yields[expert]; }), 3);
    const auto expect_all = [&](const Slots& slots, float value) {
        const std::vector<float> y = mixer(slots);
        return expect_same_bits(y, std::vector<float>(y.size(), value), kWidth);
    };
    at_each_batch_size("", [&](int64_t tokens) {
        const Slots slots = Slots{.ids = {0, 1, 2}, .output = MOEBLAS_BF16}.times(tokens);
        const int runs = option("BRIEF") ? 2 : 20;
        for (int repeat = 0; repeat < runs && expect_all(slots, 1);) ++repeat;
        // The 1 survives only where it is added after the large terms have cancelled.
        expect_all(Slots{{0, 2, 1}, {0x1p20F, 0x1p20F, 1}, 1, MOEBLAS_BF16}.times(tokens), 1);
    });
}

TEST_P(Hazard, GateAndUpInOneTensor) {
    const Tensor both =
        Tensor(MOEBLAS_Q8_0, 1, 4, kWidth).fill([](int64_t, int64_t row) { return (row + 1.0F) / kWidth; });
    const auto two_rows = [&](int64_t first, int64_t step) {
        return moeblas_tensor{
            0, both.type, 1, 2, kWidth, &both.bytes[first * both.row_bytes()], step * both.row_bytes()};
    };
    expect_glu(two_rows(0, 2), two_rows(1, 2), MOEBLAS_SILU, 0, {1.4621, 11.4309});
    expect_glu(two_rows(0, 1), two_rows(2, 1), MOEBLAS_SILU, 0, {2.1932, 7.0464});
}

TEST_P(Hazard, ClampsAreKeptApart) {
    const auto constant = [](float product) { return Tensor(MOEBLAS_Q4_0, 1, 1, kWidth).fill(product / kWidth); };
    expect_glu(constant(12).get(), constant(-12).get(), MOEBLAS_SILU, 0, {-143.999});
    expect_glu(constant(12).get(), constant(-12).get(), MOEBLAS_SWIGLU_OAI, 0, {-42});
    expect_glu(constant(3).get(), constant(1).get(), MOEBLAS_SILU_CLAMP_BEFORE, 2, {1.7616});
    expect_glu(constant(3).get(), constant(1).get(), MOEBLAS_SILU_CLAMP_AFTER, 2, {2});
}

// A minimum or a maximum would hide it, and with it the fault upstream.
TEST_P(Hazard, NoActivationHidesANan) {
    Experts experts = yielding(1, [](int64_t) { return 1.0F; });
    experts.up_bias.assign(kWidth, NAN);
    experts.limit = 2;
    const Matrix x(std::vector<float>(kWidth, 1), kWidth);
    for (; experts.activation <= MOEBLAS_SITU; ++experts.activation) {
        current_case = text("activation ", experts.activation);
        const PackedExperts packed(experts, {.top_k = 1, .precision = test_precision()});
        const Matrix y = Matrix::output(1, kWidth, {}, std::vector<float>(kWidth));
        moeblas_moe_args args = packed.args(1);
        args.x = x.view();
        args.y = y.view();
        run(packed.plan(), args);
        expect_same_bits(y.floats(), std::vector<float>(kWidth, NAN), kWidth);
    }
}

// A zero logit's sigmoid is the weight of 0.5.
TEST_P(Hazard, TheWeightGoesOnTheInput) {
    Experts experts = yielding(1, [](int64_t) { return 2.0F; });
    experts.gate = experts.up;
    experts.activation = MOEBLAS_SILU;
    expect_layer({.experts = experts.get(), .weight_on_input = 1}, {0, 1, 1, MOEBLAS_SIGMOID}, 0.7311);
}

TEST_P(Hazard, TheRoutedScaleAppliesOnce) {
    Experts experts = ramp(3);
    Experts shared = yielding(1, [](int64_t) { return 128.0F; });
    expect_layer({.experts = experts.get(), .shared = shared.get()}, {0, 3, 2, MOEBLAS_SOFTMAX, 1, 2.5F}, 248);
}

TEST_P(Hazard, AnotherDevicesWeightsAreRefused) {
    const Device other("cpu");
    const Weights foreign(other, Tensor(MOEBLAS_Q4_0, 1, 1, kWidth).get());
    const Matrix x(std::vector<float>(kWidth), kWidth);
    const Matrix y = Matrix::output(1, 1);
    try {
        run(GemmPlan(device(), {0, MOEBLAS_Q4_0, precision(), 1, kWidth}),
            moeblas_gemm_args{0, 1, foreign.get(), x.view(), y.view()});
        ADD_FAILURE() << "the call went ahead";
    } catch (const Error& error) {
        for (const moeblas_device_info& info : {device().info(), other.info()}) {
            EXPECT_NE(std::string(error.what()).find(text(info.name, " (", info.kernels, ")")), std::string::npos)
                << error.what();
        }
    }
}

// ---- Offsets past 32 bits

class HugeHazard : public Conformance {
    void SetUp() override {
        if (!option("HUGE")) GTEST_SKIP() << "these need about 12 GB: set MOEBLAS_TEST_HUGE=1";
        Conformance::SetUp();
    }
};
MOEBLAS_INSTANTIATE(HugeHazard, kTargets);

// The last token's rows of an unweighted moe_gemm on ones.
std::vector<float> last_rows(const Tensor& tensor, const std::vector<int32_t>& token, int64_t tokens, bool combine) {
    const auto top_k = static_cast<int32_t>(token.size());
    const auto experts = static_cast<int32_t>(tensor.experts);
    const Weights weights(device(), tensor.get());
    const MoeGemmPlan plan(device(), {.experts = experts,
                                      .top_k = top_k,
                                      .rows = tensor.rows,
                                      .columns = tensor.columns,
                                      .type = tensor.type,
                                      .combine = combine});
    const Matrix x(std::vector<float>(tokens * tensor.columns, 1), tensor.columns);
    const Sorted sorted = sort_pairs(experts, top_k, tokens, Matrix(repeated(token, tokens), top_k).view());
    std::vector<float> last((combine ? 1 : top_k) * tensor.rows, NAN);
    const int64_t last_bytes = std::ssize(last) * 4;
    const Buffer y(device(), tokens * last_bytes);
    y.write(last, y.bytes() - last_bytes);
    plan.run({.tokens = tokens,
              .weights = weights.get(),
              .offsets = sorted.offsets.view(),
              .positions = sorted.positions.view(),
              .x = x.view(),
              .y = y.view(MOEBLAS_F32)},
             Buffer(device(), plan.workspace(tokens)));
    y.read(last, y.bytes() - last_bytes);
    return last;
}

TEST_P(HugeHazard, WeightOffsets) {
    Tensor tensor(MOEBLAS_Q8_0, 128, 8192, 5120);
    tensor.fill([](int64_t expert, int64_t) { return expert == 127 ? 1.0F : 0.0F; });
    std::vector<double> expected(8192, 5120);
    expected.resize(4 * 8192);
    expect_repeats(last_rows(tensor, {127, 0, 24, 30}, 2, false), expected);
}

TEST_P(HugeHazard, RowOffsets) {
    if (on("vulkan")) GTEST_SKIP() << "a buffer holds about 4 GiB at most";
    const Tensor tensor =
        Tensor(MOEBLAS_Q4_0, 8, 7168, kWidth).fill([](int64_t expert, int64_t) { return expert + 1.0F; });
    const std::vector<int32_t> token = {0, 1, 2, 3, 4, 5, 6, 7};
    std::vector<double> expected;
    for (const int32_t expert : token) expected.insert(expected.end(), 7168, kWidth * (expert + 1));
    expect_repeats(last_rows(tensor, token, 40000, false), expected);
    expect_repeats(last_rows(tensor, token, 40000, true), {kWidth * 36});
}

}  // namespace
}  // namespace moeblas::test
