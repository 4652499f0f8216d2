// musl gives a thread 128 KiB of stack, and so do some thread pools.
#include <gtest/gtest.h>
#include <pthread.h>

#include <functional>

#include "cpu/gemm/transposed.hpp"
#include "fixtures.hpp"
#include "moeblas/ops.h"
#include "plain_tiles.hpp"

namespace moeblas::impl::cpu {
namespace {

// Leaves an eighth of those 128 KiB to the caller. Whatever goes deeper meets the guard, and ends the test program.
void on_a_small_stack(std::function<void()> work) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setguardsize(&attributes, 1 << 20);
    if (pthread_attr_setstacksize(&attributes, 112 << 10) != 0) pthread_attr_setstacksize(&attributes, 128 << 10);
    pthread_t thread{};
    const auto start = [](void* function) -> void* {
        (*static_cast<std::function<void()>*>(function))();
        return nullptr;
    };
    ASSERT_EQ(pthread_create(&thread, &attributes, start, &work), 0);
    pthread_join(thread, nullptr);
    pthread_attr_destroy(&attributes);
}

std::vector<InstructionSet> sets_and_stand_in() {
    std::vector<InstructionSet> sets = instruction_sets();
    sets.push_back(with_plain_tiles());
    return sets;
}

struct SmallStack : testing::TestWithParam<InstructionSet> {
    void SetUp() override {
        if (!GetParam().make_ready()) GTEST_SKIP() << "this processor lacks the instruction set";
    }
};
INSTANTIATE_TEST_SUITE_P(All, SmallStack, testing::ValuesIn(sets_and_stand_in()),
                         [](const auto& info) { return test_name(info.param); });

TEST_P(SmallStack, HoldsALayerOfEveryType) {
    constexpr int64_t kSize = 256;
    for (const Format& format : formats()) {
        const Matrices matrices(format, {1, kSize, kSize});
        const std::array both = {matrices.pack(GetParam()), matrices.pack(GetParam(), {.borrow = true})};
        for (const auto& [tokens, precision] :
             {std::pair{1, Precision::kAuto}, {13, Precision::kAuto}, {1, Precision::kF32}, {2, Precision::kBf16}}) {
            if (precision == Precision::kBf16 && GetParam().kernels->bf16_pipelines == nullptr) continue;
            const MoeProblem problem{
                1, 1, kSize, kSize, format.layout, format.layout, format.layout, {Activation::kSilu}, false, precision};
            const auto plan = make_plan({GetParam(), 1}, problem);
            const Workspace workspace(plan->workspace_bytes(tokens));
            const std::vector<float> x = gaussian(tokens * kSize);
            const auto run = [&, tokens = tokens](const Weights* weights, std::vector<float>& y) {
                y.resize(x.size());
                const Projection projection{weights};
                plan->run({tokens,
                           projection,
                           projection,
                           projection,
                           {},
                           view(x.data(), kSize),
                           {},
                           {},
                           view(y.data(), kSize)},
                          workspace.address(), nullptr);
            };
            std::vector<float> expected, actual;
            run(both[0].get(), expected);
            for (const auto& weights : both) {
                on_a_small_stack([&] { run(weights.get(), actual); });
                EXPECT_EQ(actual, expected) << format.name;
            }
        }
    }
}

TEST_P(SmallStack, HoldsATransposedProductOfEveryType) {
    constexpr int64_t kSize = 256;
    const std::vector<float> x = gaussian(kSize);
    for (const Format& format : formats()) {
        const Matrices matrices(format, {1, kSize, kSize});
        const auto plan =
            make_transposed_plan({GetParam(), 1}, GemmProblem{format.layout, kSize, kSize, Precision::kAuto});
        const Workspace workspace(plan->workspace_bytes(1));
        std::vector<float> y[2];
        for (const bool borrow : {false, true}) {
            const auto weights = matrices.pack(GetParam(), {.borrow = borrow});
            y[borrow].resize(kSize);
            const GemmCall call{1, {weights.get()}, view(x.data(), kSize), view(y[borrow].data(), kSize), 1, 0};
            on_a_small_stack([&] { plan->run(call, workspace.address(), nullptr); });
        }
        EXPECT_EQ(y[0], y[1]) << format.name;
    }
}

TEST_P(SmallStack, HoldsTheRouter) {
    const std::vector<float> logits = gaussian(MOEBLAS_MAX_EXPERTS);
    int32_t id = -1;
    float weight = 0;
    const auto plan = make_plan({GetParam(), 1}, Router{.experts = MOEBLAS_MAX_EXPERTS,
                                                        .top_k = 1,
                                                        .scoring = Router::kSoftmax,
                                                        .renormalize = true,
                                                        .scale = 1,
                                                        .groups = 1,
                                                        .groups_used = 1});
    on_a_small_stack([&] {
        plan->run({1, view(logits.data(), MOEBLAS_MAX_EXPERTS), {}, {}, view(&id, 1), view(&weight, 1)}, {}, nullptr);
    });
    EXPECT_EQ(id, std::ranges::max_element(logits) - logits.begin());
}

}  // namespace
}  // namespace moeblas::impl::cpu
