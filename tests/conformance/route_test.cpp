#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/cases.hpp"

namespace moeblas::test {
namespace {

Choice route_on_device(const moeblas_route_desc& desc, const RouteInputs& in, int64_t tokens) {
    const Matrix logits(in.logits, desc.experts, in.placement);
    const Matrix selection_bias(in.selection_bias, desc.experts);
    const Matrix expert_scale(in.expert_scale, desc.experts);
    const Matrix ids = Matrix::output(tokens, desc.top_k, {MOEBLAS_I32, in.placement.gap, in.placement.skew});
    const Matrix weights = Matrix::output(tokens, desc.top_k, {MOEBLAS_F32, 2 * in.placement.gap, in.placement.skew});
    run(RoutePlan(device(), desc),
        moeblas_route_args{0, tokens, logits.view(std::ssize(in.logits) / desc.experts - tokens), selection_bias.view(),
                           expert_scale.view(), ids.view(), weights.view()});
    return {ids.integers(), weights.floats()};
}

struct Verdict {
    std::vector<int32_t> ids;
    std::vector<double> weights;
    double margin;
};

Verdict ask_oracle(moeblas_route_desc desc, const RouteInputs& in, int64_t token, int32_t top_k) {
    desc.top_k = top_k;
    Verdict verdict{std::vector<int32_t>(top_k), std::vector<double>(top_k)};
    reference::route(desc, {0, 1, &in.logits[token * desc.experts], or_null(in.selection_bias),
                            or_null(in.expert_scale), verdict.ids.data(), verdict.weights.data(), &verdict.margin});
    return verdict;
}

}  // namespace

// Ranking by logit is exact. Ranking by a computed score may go either way in a near tie, but not in an exact one.
Choice expect_routes_as_oracle(const moeblas_route_desc& desc, const RouteInputs& in) {
    const int64_t tokens = std::ssize(in.logits) / desc.experts;
    const bool by_logit = in.selection_bias.empty() && desc.groups <= 1;
    Choice choice = route_on_device(desc, in, tokens);
    for (int64_t t = 0; t < tokens && !testing::Test::HasFailure(); ++t) {
        const Verdict expected = ask_oracle(desc, in, t, desc.top_k);
        for (int32_t slot = 0; slot < desc.top_k; ++slot) {
            const int32_t id = choice.ids[t * desc.top_k + slot];
            const float weight = choice.weights[t * desc.top_k + slot];
            const double tolerance = 1e-5 * std::abs(expected.weights[slot]) + 1e-30;
            const bool both_nan = std::isnan(weight) && std::isnan(expected.weights[slot]);
            if (id == expected.ids[slot] && (both_nan || std::abs(weight - expected.weights[slot]) <= tolerance)) {
                continue;
            }
            const double margin = std::min(expected.margin, ask_oracle(desc, in, t, slot + 1).margin);
            if (by_logit || margin == 0 || margin > 1e-6) {
                ADD_FAILURE() << "token " << t << " slot " << slot << " has expert " << id << " at " << weight
                              << ", not " << expected.ids[slot] << " at " << expected.weights[slot];
            }
            break;
        }
    }
    return choice;
}

namespace {

MOEBLAS_CONFORMANCE_SUITE(Route, kTargets);

TEST_P(Route, FollowsEveryRecipe) {
    struct Recipe {
        const char* name;
        moeblas_route_desc desc;
        bool selection_bias, expert_scale;
        Placement placement;
    };
    const std::vector<Recipe> recipes = {
        {"mixtral", {0, 8, 2, MOEBLAS_SOFTMAX, 1}},
        {"qwen1.5", {0, 60, 4, MOEBLAS_SOFTMAX}, false, false, {MOEBLAS_F32, 4}},
        {"qwen3 in bf16", {0, 128, 8, MOEBLAS_SOFTMAX, 1}, false, false, {MOEBLAS_BF16}},
        {"qwen3.5 in f16", {0, 512, 10, MOEBLAS_SOFTMAX, 1}, false, false, {MOEBLAS_F16, 3, 1}},
        {"deepseek-v3", {0, 256, 8, MOEBLAS_SIGMOID, 1, 2.5F, 8, 4}, true},
        {"deepseek-v2", {0, 160, 6, MOEBLAS_SOFTMAX_GROUP_MAX, 0, 16, 8, 3}},
        {"kolibri", {0, 384, 6, MOEBLAS_SIGMOID_LOGIT_BIAS}, true},
        {"deepseek-v4", {0, 256, 6, MOEBLAS_SQRT_SOFTPLUS, 1, 1.5F}, true},
        {"kimi", {0, 384, 8, MOEBLAS_SIGMOID, 1, 2.827F}, true, false, {MOEBLAS_F32, 1, 1}},
        {"llama4", {0, 16, 1, MOEBLAS_SIGMOID}},
        {"gemma4", {0, 128, 8, MOEBLAS_SOFTMAX, 1}, false, true},
        {"biased softmax", {0, 65, 7, MOEBLAS_SOFTMAX}, true, true},
        {"uneven groups", {0, 105, 9, MOEBLAS_SOFTMAX, 0, 16, 7, 3}},
        {"many groups", {0, 200, 6, MOEBLAS_SIGMOID, 1, 0, 100, 3}, true},
        {"one expert", {0, 1, 1, MOEBLAS_SIGMOID}},
        {"every expert", {0, 33, 33, MOEBLAS_SQRT_SOFTPLUS}},
        {"the limits", {0, MOEBLAS_MAX_EXPERTS, MOEBLAS_MAX_TOP_K, MOEBLAS_SOFTMAX, 1}},
    };
    Random random;
    for (const Recipe& recipe : recipes) {
        current_case = recipe.name;
        const moeblas_route_desc& desc = recipe.desc;
        const int64_t tokens = desc.experts > 1000 ? 5 : option("BRIEF") ? 35 : 259;
        const RouteInputs in{rounded(gaussian(random, tokens * desc.experts, 2), recipe.placement.type),
                             gaussian(random, recipe.selection_bias ? desc.experts : 0, 0.1F),
                             routing_weights(random, recipe.expert_scale ? desc.experts : 0), recipe.placement};
        const Choice all = expect_routes_as_oracle(desc, in);
        for (const int64_t count : {0, 1, 3}) {
            current_case = text(recipe.name, "; the last ", count, " tokens alone");
            const Choice few = route_on_device(desc, in, count);
            EXPECT_TRUE(std::ranges::equal(few.ids, std::span(all.ids).last(count * desc.top_k)));
            expect_same_bits(few.weights, std::span(all.weights).last(count * desc.top_k), desc.top_k);
        }
    }
}

TEST_P(Route, SurvivesDegenerateLogits) {
    const std::vector<std::pair<const char*, std::vector<float>>> rows = {
        {"all NaN", std::vector<float>(8, NAN)},
        {"all -inf", std::vector<float>(8, -INFINITY)},
        {"all equal", std::vector<float>(8, 0.5F)},
        {"zeros of both signs", {-0.0F, 0, -0.0F, 0, 0, -0.0F, 0, 0}},
        {"two finite", {NAN, -INFINITY, NAN, NAN, -INFINITY, 1, NAN, 2}},
        {"two above -inf", {-INFINITY, -INFINITY, -INFINITY, -INFINITY, -INFINITY, 1, -INFINITY, 2}},
        {"huge", {1e30F, 0, 3e38F, 1, 2, 3, 4, 5}},
    };
    for (const auto& [name, row] : rows) {
        for (const moeblas_scoring scoring : {MOEBLAS_SOFTMAX, MOEBLAS_SIGMOID, MOEBLAS_SQRT_SOFTPLUS}) {
            for (const int64_t tokens : hazard_batches()) {
                current_case = text(name, ", scoring ", scoring, " T=", tokens);
                expect_routes_as_oracle({0, 8, 4, scoring, 1}, {repeated(row, tokens)});
            }
        }
    }
    for (const float logit : {NAN, 0.5F}) {
        current_case = text("grouped and biased, all ", logit);
        const Choice choice = expect_routes_as_oracle({0, 8, 4, MOEBLAS_SIGMOID, 1, 0, 4, 2},
                                                      {std::vector<float>(8, logit), std::vector<float>(8, -1)});
        EXPECT_EQ(choice.ids, (std::vector<int32_t>{0, 1, 2, 3}));
    }
}

TEST_P(Route, GivesATokenWithANanLogitNanWeightsAndValidIds) {
    constexpr int32_t kExperts = 72;
    constexpr int32_t kTopK = 4;
    constexpr int64_t kTokens = 5;
    Random random;
    const std::vector<float> clean = gaussian(random, kTokens * kExperts);
    for (const moeblas_route_desc& desc : {moeblas_route_desc{0, kExperts, kTopK, MOEBLAS_SOFTMAX, 1},
                                           {0, kExperts, kTopK, MOEBLAS_SQRT_SOFTPLUS},
                                           {0, kExperts, kTopK, MOEBLAS_SIGMOID, 1, 2.5F, 8, 4}}) {
        const Choice before = route_on_device(desc, {clean}, kTokens);
        for (const int32_t expert : {0, 37, kExperts - 1}) {
            current_case = text("scoring ", desc.scoring, ", a NaN for expert ", expert);
            std::vector<float> logits = clean;
            logits[2 * kExperts + expert] = NAN;
            const Choice after = expect_routes_as_oracle(desc, {logits});
            for (int64_t i = 0; i < kTokens * kTopK; ++i) {
                if (i / kTopK == 2) {
                    EXPECT_TRUE(std::isnan(after.weights[i]));
                    EXPECT_TRUE(after.ids[i] >= 0 && after.ids[i] < kExperts && after.ids[i] != expert);
                } else {
                    EXPECT_EQ(after.ids[i], before.ids[i]);
                    EXPECT_EQ(after.weights[i], before.weights[i]);
                }
            }
        }
    }
}

// The last group is the best, and the first the next.
TEST_P(Route, TiesAcrossGroupsGoToTheLowestExpert) {
    const std::vector<float> logits = {1, -1, -5, -5, -5, -5, 1, 0};
    EXPECT_EQ(route_on_device({0, 8, 1, MOEBLAS_SIGMOID, 0, 0, 4, 2}, {logits}, 1).ids, std::vector{0});
}

TEST_P(Route, HasNoHiddenCapOnExperts) {
    std::vector<float> row(896);
    std::iota(row.begin() + 874, row.end(), 1.0F);
    std::vector<int32_t> best(22);
    std::iota(best.rbegin(), best.rend(), 874);
    for (const int64_t tokens : hazard_batches()) {
        current_case = text("T=", tokens);
        EXPECT_TRUE(route_on_device({0, 896, 22}, {repeated(row, tokens)}, tokens).ids == repeated(best, tokens));
    }
}

TEST_P(Route, IgnoresPaddingThatWouldWin) {
    std::vector<float> row(64, 1e9F);
    std::iota(row.begin(), row.begin() + 60, 0.0F);
    for (const int64_t tokens : hazard_batches()) {
        current_case = text("T=", tokens);
        const Matrix padded(repeated(row, tokens), 64);
        const Matrix ids = Matrix::output(tokens, 2, {MOEBLAS_I32});
        const Matrix weights = Matrix::output(tokens, 2);
        moeblas_view logits = padded.view();
        logits.stride = 64;
        run(RoutePlan(device(), {0, 60, 2}),
            moeblas_route_args{.tokens = tokens, .logits = logits, .ids = ids.view(), .weights = weights.view()});
        EXPECT_TRUE(ids.integers() == repeated<int32_t>({59, 58}, tokens));
    }
}

TEST_P(Route, TakesMoreTokensThanALaunchGrid) {
    EXPECT_TRUE(route_on_device({0, 3, 1}, {repeated<float>({0, 2, 1}, 70000)}, 70000).ids ==
                repeated<int32_t>({1}, 70000));
}

}  // namespace
}  // namespace moeblas::test
