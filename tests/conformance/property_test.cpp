// Cases drawn at random, from a seed that a failure names. The checks of cases.hpp compare each with the oracle, run
// its last tokens alone, and watch the bytes around its output and its workspace.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/cases.hpp"
#include "conformance/packed_experts.hpp"

namespace moeblas::test {
namespace {

// A bar bounds a mean, so a case has at least this many outputs. Smaller batches are compared with it in bits.
constexpr int64_t kFewestOutputs = 2048;

class Draw {
public:
    explicit Draw(uint64_t seed) : random(~seed) {}

    int64_t below(int64_t bound) { return static_cast<int64_t>(random() % bound); }
    bool one_in(int64_t chances) { return below(chances) == 0; }
    // From 1 to `most`: each octave as likely as the next, and half of them beside a multiple of a likely tile.
    int32_t size(int64_t most) {
        int64_t value = std::lround(std::pow(most, std::generate_canonical<double, 32>(random)));
        if (const int64_t tile = int64_t{8} << below(5); value >= tile && one_in(2))
            value = value / tile * tile + below(3) - 1;
        return static_cast<int32_t>(std::min(value, most));
    }
    int64_t tokens(int64_t outputs_each) { return std::max<int64_t>(size(300), 16 + kFewestOutputs / outputs_each); }
    moeblas_type weight_type() { return weight_types().at(below(moeblas_type_count())).type; }
    // Kernels differ in whether neighbours share a layout.
    moeblas_type often(moeblas_type type) { return one_in(3) ? weight_type() : type; }
    moeblas_activation activation() { return static_cast<moeblas_activation>(below(MOEBLAS_SITU + 1)); }
    Placement placement() {
        return {std::array{MOEBLAS_F32, MOEBLAS_F16, MOEBLAS_BF16}.at(below(3)), one_in(2) ? size(70) : 0, below(4)};
    }

    ExpertsCase experts() {
        const moeblas_type up = weight_type();
        return {.gate = one_in(4) ? std::nullopt : std::optional(often(up)),
                .up = up,
                .down = often(up),
                .hidden = 15 + size(400),
                .width = 15 + size(400),
                .biases = one_in(2),
                .scales = one_in(3),
                .orders = one_in(3) ? static_cast<Orders>(below(3)) : Orders::kNone};
    }

    Random random;
};

void for_each_draw(const std::function<void(Draw&)>& check) {
    const uint64_t first = number_option("SEED", 1);
    const uint64_t rounds = number_option("ROUNDS", option("BRIEF") ? 3 : 25);
    for (uint64_t seed = first; seed < first + rounds && !testing::Test::HasFailure(); ++seed) {
        current_seed = seed;
        current_case.clear();
        Draw draw(seed);
        check(draw);
    }
}

template <class T>
std::vector<T> rows_in_order(const std::vector<T>& rows, const std::vector<int64_t>& order) {
    const size_t width = rows.size() / order.size();
    std::vector<T> moved;
    for (const int64_t row : order) moved.insert(moved.end(), &rows[row * width], &rows[row * width] + width);
    return moved;
}

// Inputs are lossless: the bars are for Gaussian inputs on wide shapes, which the chosen cases have.
MOEBLAS_CONFORMANCE_SUITE(Property, kPrecisions);

TEST_P(Property, GemmConforms) {
    for_each_draw([](Draw& draw) {
        const int64_t rows = draw.size(300);
        const GemmShape shape{draw.weight_type(), precision(), draw.tokens(rows), rows, 7 + draw.size(1500)};
        check_gemm(shape, {.inputs = Inputs::kLossless,
                           .x = draw.placement(),
                           .y = draw.placement(),
                           .bias = draw.one_in(2),
                           .alpha = draw.one_in(3) ? -1.25F : 1,
                           .beta = draw.one_in(3) ? 0.5F : 0,
                           .borrow = draw.one_in(3) && on_cpu(),
                           .sweep = draw.one_in(4)});
    });
}

TEST_P(Property, MoeGemmConforms) {
    for_each_draw([](Draw& draw) {
        MoeGemmCase c{.type = draw.weight_type(), .precision = precision(), .rows = draw.size(150)};
        c.tokens = draw.tokens(c.rows);
        c.columns = c.rows + draw.size(400);
        if (draw.one_in(2)) c.gate = draw.often(c.type);
        c.activation = draw.activation();
        for (bool* flag : {&c.bias, &c.input_per_pair, &c.combine, &c.scales}) *flag = draw.one_in(2);
        for (bool* flag : {&c.weighted, &c.addend}) *flag = draw.one_in(2) && c.combine;
        c.x = draw.placement();
        c.y = draw.placement();
        c.sweep = draw.one_in(4);
        check_moe_gemm(c);
    });
}

TEST_P(Property, MoeConforms) {
    for_each_draw([](Draw& draw) {
        const ExpertsCase kind = draw.experts();
        MoeCase c{.precision = precision(),
                  .experts = draw.size(20),
                  .top_k = draw.size(9),
                  .tokens = draw.tokens(kind.hidden),
                  .inputs = Inputs::kLossless,
                  .x = draw.placement(),
                  .y = draw.placement(),
                  .sharing = static_cast<Sharing>(draw.below(5)),
                  .weighted = !draw.one_in(4),
                  .weight_on_input = draw.one_in(4),
                  .mapped = draw.one_in(4),
                  .borrow = draw.one_in(4) && on_cpu(),
                  .sweep = draw.one_in(4),
                  .rms = Rms::kOfToken};
        if (c.sharing == Sharing::kAddendIsY || c.sharing == Sharing::kAllInPlace) c.y.type = c.x.type;
        if (c.experts == 1 && c.top_k == 1) c.mapped = false;  // such a case passes no ids
        check_moe(kind, c);
    });
}

TEST_P(Property, PermutingTokensPermutesTheOutput) {
    for_each_draw([](Draw& draw) {
        ExpertsCase kind = draw.experts();
        kind.activation = draw.activation();
        const int32_t count = draw.size(20);
        const int32_t top_k = draw.size(9);
        const int64_t tokens = 1 + draw.size(300);
        const Experts experts = random_experts(draw.random, count, kind);
        const PackedExperts packed(experts, {.top_k = top_k, .precision = precision()});
        const int64_t hidden = experts.up.columns;
        const std::vector<float> x = gaussian(draw.random, tokens * hidden);
        const std::vector<int32_t> ids = skewed_ids(draw.random, tokens, top_k, count);
        const std::vector<float> weights = routing_weights(draw.random, tokens * top_k);

        std::vector<int64_t> order(tokens);
        const auto run_in_order = [&] {
            const Matrix device_x(rows_in_order(x, order), hidden);
            const Matrix device_ids(rows_in_order(ids, order), top_k);
            const Matrix device_weights(rows_in_order(weights, order), top_k);
            const Matrix y = Matrix::output(tokens, hidden);
            moeblas_moe_args args = packed.args(tokens);
            args.x = device_x.view();
            args.ids = device_ids.view();
            args.routing_weights = device_weights.view();
            args.y = y.view();
            run(packed.plan(), args);
            return y.floats();
        };
        std::iota(order.begin(), order.end(), 0);
        const std::vector<float> y = run_in_order();
        ASSERT_TRUE(std::ranges::all_of(y, [](float value) { return std::isfinite(value); }));
        std::ranges::shuffle(order, draw.random);
        expect_same_bits(run_in_order(), rows_in_order(y, order), hidden);
    });
}

MOEBLAS_CONFORMANCE_SUITE(ExactProperty, kTargets);

TEST_P(ExactProperty, RoutesConform) {
    for_each_draw([](Draw& draw) {
        moeblas_route_desc desc{.scoring = static_cast<moeblas_scoring>(draw.below(MOEBLAS_SIGMOID_LOGIT_BIAS + 1)),
                                .renormalize = draw.one_in(2),
                                .scale = draw.one_in(2) ? 2.5F : 0,
                                .groups = draw.one_in(3) ? draw.size(12) : 1};
        const int32_t per_group = 1 + draw.size(1000 / desc.groups);
        desc.experts = desc.groups * per_group;
        desc.groups_used = draw.size(desc.groups);
        desc.top_k = draw.size(std::min(desc.groups_used * per_group, 40));
        const Placement placement = draw.placement();
        current_case = text("E=", desc.experts, " R=", desc.top_k, " scoring ", desc.scoring, " groups ",
                            desc.groups_used, '/', desc.groups, " logits ", placement);
        expect_routes_as_oracle(desc, {rounded(gaussian(draw.random, draw.size(70) * desc.experts, 2), placement.type),
                                       gaussian(draw.random, draw.one_in(2) ? desc.experts : 0, 0.1F),
                                       routing_weights(draw.random, draw.one_in(3) ? desc.experts : 0), placement});
    });
}

TEST_P(ExactProperty, SortsConform) {
    for_each_draw([](Draw& draw) {
        const int32_t experts = draw.size(MOEBLAS_MAX_EXPERTS);
        const int32_t top_k = draw.size(40);
        const int64_t tokens = draw.size(3000);
        check_sort(experts, top_k, skewed_ids(draw.random, tokens, top_k, experts));
    });
}

TEST_P(ExactProperty, UnpackingUndoesPacking) {
    for_each_draw([](Draw& draw) {
        const moeblas_type type = draw.weight_type();
        Tensor tensor{type, draw.size(5), draw.size(300), whole_blocks(draw.size(3000), type)};
        current_case = text(describe_type(type).name, " E=", tensor.experts, " N=", tensor.rows, " K=", tensor.columns);
        std::vector<uint8_t> bytes(tensor.bytes.size(), 0xa5);
        Weights(device(), tensor.scramble(draw.random).get()).unpack(bytes);
        EXPECT_TRUE(bytes == tensor.bytes);
    });
}

}  // namespace
}  // namespace moeblas::test
