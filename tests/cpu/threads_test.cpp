// What many cores need: the same bits from any team, few barriers, and pages where they were asked for.
// `make test-sanitizers` runs this under ThreadSanitizer.
#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "base/error.hpp"
#include "fixtures.hpp"

namespace moeblas::impl::cpu {
namespace {

// A thread for each task, so that every task runs, however few cores there are.
struct Pool {
    explicit Pool(int32_t count, bool in_turn = false) : threads{sizeof(threads), count, this, run}, in_turn(in_turn) {}

    static void run(void* self, int32_t tasks, void (*task)(void*, int32_t), void* data) {
        Pool& pool = *static_cast<Pool*>(self);
        ++pool.parallel_fors;
        pool.fewest_tasks = std::min(pool.fewest_tasks, tasks);
        std::vector<std::jthread> running;
        for (int32_t index = tasks - 1; index >= 0; --index) {
            running.emplace_back(task, data, index);
            if (pool.in_turn) running.back().join();
        }
    }

    moeblas_threads threads;
    bool in_turn;
    int32_t parallel_fors = 0, fewest_tasks = INT32_MAX;
};

// Gate and up differ in layout, up is borrowed, and the last band of down is partial.
class Layer {
public:
    static constexpr int32_t kExperts = 12, kTopK = 8;
    static constexpr int64_t kHidden = 608, kWidth = 256;

    std::vector<float> run(int64_t tokens, Pool& pool) const {
        // Skewed, with some slots empty and some experts named twice.
        std::minstd_rand random;
        std::vector<int32_t> ids(tokens * kTopK);
        for (size_t pair = 0; pair < ids.size(); ++pair) {
            const auto bound = static_cast<int32_t>(1 + random() % (kExperts + 1));
            ids[pair] = static_cast<int32_t>(pair < kTopK ? pair : random() % bound) - (pair < kTopK ? 0 : 1);
        }
        const std::vector<float> weights = gaussian(tokens * kTopK, 2);
        std::vector<float> state = gaussian(tokens * kHidden);
        const View x = view(state.data(), kHidden);
        plan_->run({tokens,
                    {gate_.get()},
                    {up_.get()},
                    {down_.get()},
                    {view(ids.data(), kTopK)},
                    x,
                    view(weights.data(), kTopK),
                    x,
                    x},
                   Workspace(plan_->workspace_bytes(tokens)).address(), &pool.threads);
        return state;
    }

private:
    InstructionSet set_ = choose_instruction_set();
    Matrices gates_{*find_format("q4_0"), {kExperts, kWidth, kHidden}};
    Matrices ups_{*find_format("q8_0"), {kExperts, kWidth, kHidden}};
    Matrices downs_{*find_format("q4_k"), {kExperts, kHidden, kWidth}};
    std::unique_ptr<CpuWeights> gate_ = gates_.pack(set_), up_ = ups_.pack(set_, {.borrow = true}),
                                down_ = downs_.pack(set_);
    std::unique_ptr<Plan<MoeCall>> plan_ = make_plan({set_, 1}, MoeProblem{kExperts,
                                                                           kTopK,
                                                                           kHidden,
                                                                           kWidth,
                                                                           kUint4Direct,
                                                                           kUint8Direct,
                                                                           kUint4TwoLevel,
                                                                           {Activation::kSilu},
                                                                           false,
                                                                           Precision::kAuto});
};

TEST(Threads, AnyTeamGivesTheSameBitsInTwoParallelFors) {
    const Layer layer;
    for (const int64_t tokens : {1, 7, 70}) {
        Pool alone(1);
        const std::vector<float> expected = layer.run(tokens, alone);
        for (const int32_t count : {2, 3, 16, 192}) {
            Pool pool(count, count == 3);
            EXPECT_EQ(layer.run(tokens, pool), expected) << tokens << " tokens on " << count << " threads";
            EXPECT_LE(pool.parallel_fors, 2);
        }
    }
}

TEST(Threads, OneTokenOccupies64) {
    Pool pool(64);
    Layer().run(1, pool);
    EXPECT_EQ(pool.parallel_fors, 1);
    EXPECT_EQ(pool.fewest_tasks, 64);
}

TEST(Threads, CallsMayShareAPlan) {
    const Layer layer;
    std::array<std::vector<float>, 3> results;
    {
        std::vector<std::jthread> callers;
        callers.reserve(results.size());
        for (std::vector<float>& result : results) {
            callers.emplace_back([&] {
                Pool pool(4);
                result = layer.run(9, pool);
            });
        }
    }
    EXPECT_EQ(results[0], results[1]);
    EXPECT_EQ(results[0], results[2]);
}

// The memory policy of the page at `address`, or -1 where the system has no NUMA calls.
int policy_at(const void* address) {
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, nullptr, 0, address, MPOL_F_ADDR);
    return policy;
}

TEST(Numa, EachExpertGetsItsOwnPolicy) {
    const InstructionSet set = choose_instruction_set();
    const Matrices matrices(*find_format("q4_0"), {3, 70, 96});
    if (policy_at(matrices.bytes().data()) != MPOL_DEFAULT) GTEST_SKIP() << "no NUMA calls, or a policy is in force";

    const auto weights = matrices.pack(set, {.expert_nodes = std::array{0, -1, 0}});
    for (const int64_t panel : {0, 2}) {
        EXPECT_EQ(policy_at(weights->packed(0, panel, 0)), MPOL_PREFERRED);
        EXPECT_EQ(policy_at(weights->packed(1, panel, 0)), MPOL_DEFAULT);
        EXPECT_EQ(policy_at(weights->packed(2, panel, 0)), MPOL_PREFERRED);
    }
    Matrices unpacked(*find_format("q4_0"), matrices.tensor().shape);
    unpacked.randomize_bits();
    weights->unpack(unpacked.mutable_tensor());
    EXPECT_EQ(unpacked.bytes(), matrices.bytes());

    EXPECT_THROW(matrices.pack(set, {.expert_nodes = std::array{0, 1023, 0}}), Error);
    EXPECT_THROW(matrices.pack(set, {.borrow = true, .expert_nodes = std::array{0, 0, 0}}), Error);
}

}  // namespace
}  // namespace moeblas::impl::cpu
