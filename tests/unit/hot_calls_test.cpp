// Hot calls on the CPU: they allocate nothing, and run on whatever threads the caller brings.
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "moeblas/compat.hpp"
#include "support/data.hpp"
#include "unit/allocations.hpp"

namespace moeblas::test {
namespace {

using Task = void (*)(void* data, int32_t index);

void backwards(void* calls, int32_t tasks, Task task, void* data) {
    ++*static_cast<int*>(calls);
    while (tasks > 0) task(data, --tasks);
}

void on_three_threads(void* /*pool*/, int32_t tasks, Task task, void* data) {
    std::atomic<int32_t> next = 0;
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) {
        thread = std::jthread([&] {
            for (int32_t index = next++; index < tasks; index = next++) task(data, index);
        });
    }
}

// A layer that uses gemm, route and moe, and beside it sort and moe_gemm. The parameter is whether weights are
// borrowed.
class HotCalls : public testing::TestWithParam<int32_t> {
protected:
    static constexpr int64_t kTokens = 150, kWidth = 256;
    static constexpr int32_t kExperts = 6, kTopK = 2;

    HotCalls() {
        const moeblas_tensor router = router_.get();
        const auto routing = sized(moeblas_route_desc{0, kExperts, kTopK, MOEBLAS_SIGMOID, 1, 0, 3, 2});
        const auto packing = sized(moeblas_weights_options{.borrow = GetParam()});
        layer_.emplace(cpu_,
                       moeblas_layer_desc{
                           .experts = experts_.get(), .routing = &routing, .router = &router, .shared = shared_.get()},
                       moeblas_layer_options{.weights = &packing});
        workspace_ =
            Buffer(cpu_, std::max({layer_->workspace(kTokens), sort_.workspace(kTokens), product_.workspace(kTokens)}));
    }

    void run_all(int64_t tokens, moeblas_stream stream) {
        layer_->run({0, tokens, view(x_), view(y_)}, workspace_, stream);
        sort_.run({.tokens = tokens, .ids = view(ids_), .offsets = view(offsets_), .positions = view(positions_)},
                  workspace_, stream);
        product_.run({.tokens = tokens,
                      .weights = up_.get(),
                      .offsets = view(offsets_),
                      .positions = view(positions_),
                      .x = view(x_),
                      .addend = view(y_),
                      .y = view(y_)},
                     workspace_, stream);
    }
    std::vector<float> result(moeblas_stream stream) {
        y_.assign(y_.size(), NAN);
        run_all(kTokens, stream);
        return y_;
    }

private:
    Experts random_experts(int32_t count) {
        const auto tensor = [&](moeblas_type type) { return Tensor(type, count, kWidth, kWidth).randomize(random_); };
        return {tensor(MOEBLAS_Q4_0), tensor(MOEBLAS_Q4_K), tensor(MOEBLAS_BF16), MOEBLAS_SILU};
    }

    Random random_;
    Device cpu_{"cpu", {.threads = 2}};
    Experts experts_ = random_experts(kExperts), shared_ = random_experts(1);
    Tensor router_ = Tensor(MOEBLAS_F32, 1, kExperts, kWidth).randomize(random_);
    std::optional<Layer> layer_;
    Weights up_{cpu_, experts_.up.get(), {.borrow = GetParam()}};
    SortPlan sort_{cpu_, {0, kExperts, kTopK}};
    MoeGemmPlan product_{
        cpu_,
        {.experts = kExperts, .top_k = kTopK, .rows = kWidth, .columns = kWidth, .type = MOEBLAS_Q4_K, .combine = 1}};
    std::vector<float> x_ = gaussian(random_, kTokens*kWidth), y_ = x_;
    std::vector<int32_t> ids_ = skewed_ids(random_, kTokens, kTopK, kExperts),
                         offsets_ = std::vector<int32_t>(kExperts + 1), positions_ = ids_;
    Buffer workspace_;
};
INSTANTIATE_TEST_SUITE_P(All, HotCalls, testing::Values(0, 1));

TEST_P(HotCalls, AllocateNothing) {
    const int64_t at_first = allocations();
    const Device seen_inside_the_library;
    ASSERT_GT(allocations(), at_first + 1);

    int calls = 0;
    auto threads = sized(moeblas_threads{0, 4, &calls, backwards});
    const int64_t before = allocations();
    for (const int64_t tokens : {int64_t{0}, int64_t{1}, kTokens}) {
        run_all(tokens, nullptr);
        run_all(tokens, &threads);
    }
    EXPECT_EQ(allocations(), before);
}

TEST_P(HotCalls, GiveTheSameBitsOnAnyThreads) {
    const std::vector<float> expected = result(nullptr);
    int calls = 0;
    for (const int32_t count : {1, 3, 64}) {
        auto serial = sized(moeblas_threads{0, count, &calls, backwards});
        const auto parallel = sized(moeblas_threads{0, count, nullptr, on_three_threads});
        EXPECT_TRUE(result(&serial) == expected) << count;
        EXPECT_TRUE(result(moeblas_threads_stream(&parallel)) == expected) << count;
    }
    EXPECT_GT(calls, 0);
}

TEST(CompatCalls, AllocateNothing) {
    constexpr int64_t kTokens = 40, kSide = 64;
    const Device cpu("cpu", {.threads = 2});
    // Zeros serve as every input.
    std::vector<Buffer> buffers(12);
    for (Buffer& buffer : buffers) buffer = Buffer(cpu, std::vector<char>(1 << 18));
    const auto at = [&](int index) { return buffers[index].get(); };
    const moeblas_view ids = buffers[0].view(MOEBLAS_I32);
    const moeblas_tile_tables tiles{at(1), at(2), at(3)};
    const moeblas_block_tables blocks{at(1), at(4), at(2), at(3)};
    const moeblas_q8_1_planes planes{at(5), at(6), at(7)};
    const moeblas_grouped_gemm_desc grouped{.experts = 2, .top_k = 2, .n = kSide, .k = kSide};
    const Q8GemmPlan usual(cpu, {.n = kSide, .k = kSide, .transpose_b = 1});
    const Q8GemmPlan transposed(cpu, {.n = kSide, .k = kSide, .transpose_a = 1});
    const SortTilesPlan sort_tiles(cpu, {.experts = 2, .top_k = 2});
    const QuantizeQ81Plan quantize(cpu, grouped);
    const GroupedGemmPlan product(cpu, grouped);
    const SortBlocksPlan sort_blocks(cpu, {.experts = 2, .top_k = 2, .block_rows = 8});
    const ScaledGemmPlan down(cpu, {0, MOEBLAS_DOWN, 2, 2, 8, kSide, kSide, 0, {MOEBLAS_ENCODING_INT8, 0, 1}});

    const int64_t before = allocations();
    for (const Q8GemmPlan* dense : {&usual, &transposed})
        dense->run({.tokens = kTokens, .a = at(0), .b = at(8), .c = at(9)}, at(11));
    sort_tiles.run({0, kTokens, ids, tiles}, at(11));
    quantize.run({0, kTokens, tiles, buffers[0].view(MOEBLAS_F32), planes}, at(11));
    product.run({0, kTokens, tiles, planes, at(8), at(10), nullptr, at(9)}, at(11));
    sort_blocks.run({.tokens = kTokens, .ids = ids, .tables = blocks, .clear = at(9)}, at(11));
    down.run({.tokens = kTokens, .tables = blocks, .a = at(0), .a_scales = {at(10)}, .b = at(8), .c = at(9)}, at(11));
    EXPECT_EQ(allocations(), before);
}

TEST(SetUpCalls, StopWhenTheCheckSaysSo) {
    const Tensor floats(MOEBLAS_F32, 4, 256, 256);
    int checks = 0;
    moeblas_set_interrupt_check([](void* count) -> int32_t { return ++*static_cast<int*>(count) == 3 ? 1 : 0; },
                                &checks);
    const auto work = [&] { quantize(floats.get(), MOEBLAS_Q8_0, {.threads = 1}); };
    EXPECT_EQ(status_of(work), MOEBLAS_INTERRUPTED);
    moeblas_set_interrupt_check(nullptr, nullptr);
    EXPECT_EQ(status_of(work), MOEBLAS_OK);
    EXPECT_EQ(checks, 3);
}

TEST(Lifetimes, PlansAndWeightsOutliveTheirDevice) {
    std::optional<Device> cpu(std::in_place);
    const Weights weights(*cpu, Tensor(MOEBLAS_F32, 1, 1, 2).fill(3).get());
    const GemmPlan plan(*cpu, {.type = MOEBLAS_F32, .rows = 1, .columns = 2});
    cpu.reset();
    std::vector<char> workspace(plan.workspace(1));
    const std::vector<float> x = {1, 2};
    float y = 0;
    plan.run({0, 1, weights.get(), view(x), view(&y, MOEBLAS_F32)}, {workspace.data(), 0, std::ssize(workspace)});
    EXPECT_EQ(y, 9);
}

}  // namespace
}  // namespace moeblas::test
