// Cached layers against the same layers on the CPU, on a CUDA card and on a stand-in for one.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "stand_in.hpp"
#include "support/data.hpp"

namespace moeblas::test {
namespace {

using namespace std::chrono_literals;

constexpr int32_t kExperts = 12, kTopK = 3;
constexpr int64_t kHidden = 64, kMostTokens = 40;

// Each differs from the others in its types, its width and its parts.
struct Block {
    Block(int index, Random& random)
        : routed(experts(kExperts, index, random)),
          shared(experts(1, 0, random)),
          router(Tensor(MOEBLAS_F32, 1, kExperts, kHidden).randomize(random)),
          router_tensor(router.get()),
          desc(sized(moeblas_layer_desc{.experts = routed.get(),
                                        .routing = &routing,
                                        .router = &router_tensor,
                                        .shared = index == 1 ? shared.get() : nullptr,
                                        .output_scale = index == 2 ? 0.5 : 1})) {}

    static Experts experts(int32_t count, int index, Random& random) {
        const int64_t width = index == 1 ? 96 : 32;
        const auto tensor = [&](int64_t rows, int64_t columns) {
            return Tensor(index == 0 ? MOEBLAS_Q8_0 : MOEBLAS_Q4_0, count, rows, columns).randomize(random);
        };
        Experts made{tensor(width, kHidden), tensor(width, kHidden), tensor(kHidden, width), MOEBLAS_SILU};
        if (index == 1) made.down_bias = gaussian(random, count * kHidden);
        if (index == 2) made.gate.reset();
        return made;
    }

    Experts routed, shared;
    Tensor router;
    moeblas_tensor router_tensor;
    moeblas_route_desc routing = sized(moeblas_route_desc{.experts = kExperts, .top_k = kTopK, .renormalize = 1});
    moeblas_layer_desc desc;
};

class CachedModel {
public:
    CachedModel(const Device& card, const Device& host, int64_t slots,
                moeblas_precision precision = MOEBLAS_PRECISION_F32)
        : card_(card), tolerance_(precision == MOEBLAS_PRECISION_F32 ? 1e-5 : 2e-2) {
        std::vector<const moeblas_layer_desc*> descs;
        for (int index = 0; index < 3; ++index) {
            descs.push_back(&blocks_.emplace_back(index, random_).desc);
            exact_.emplace_back(cpu_, *descs.back(), moeblas_layer_options{.precision = MOEBLAS_PRECISION_F32});
        }
        moeblas_cache_desc desc{0, host.get(), 3, descs.data(), 0, kMostTokens, precision};
        desc.bytes = slots * Cache(card, desc).statistics().slot_bytes;
        cache_ = std::make_unique<Cache>(card, desc);
    }

    moeblas_cache_statistics statistics() const { return cache_->statistics(); }
    const Cache& cache() const { return *cache_; }

    // All layers are launched before any is waited for. Tokens choose among `favoured` neighbouring experts, or with 0
    // the router chooses.
    std::vector<std::vector<float>> run(int64_t tokens, int32_t first = 0, int32_t favoured = 0) {
        x_ = gaussian(random_, tokens * kHidden);
        ids_.resize(favoured > 0 ? tokens * kTopK : 0);
        for (int32_t& id : ids_)
            id = random_() % 16 == 0 ? -1 : static_cast<int32_t>((first + random_() % favoured) % kExperts);
        weights_ = routing_weights(random_, std::ssize(ids_));
        return run_on(card_, [&](int layer) { return cache_->layer(layer); });
    }

    void check(int64_t tokens, int32_t first = 0, int32_t favoured = 0) {
        const auto outputs = run(tokens, first, favoured);
        const auto expected = run_on(cpu_, [&](int layer) -> const Layer& { return exact_[layer]; });
        for (size_t row = 0; row < outputs.size() * tokens; ++row) {
            double error = 0, norm = 0;
            for (int64_t at = row % tokens * kHidden, end = at + kHidden; at < end; ++at) {
                error = std::hypot(error, outputs[row / tokens][at] - expected[row / tokens][at]);
                norm = std::hypot(norm, expected[row / tokens][at]);
            }
            ASSERT_LT(error, tolerance_ * norm) << "layer " << row / tokens << ", token " << row % tokens;
        }
    }

private:
    // Each layer adds to its own copy of x, in place.
    std::vector<std::vector<float>> run_on(const Device& device, const auto& layer_at) const {
        const Buffer ids(device, ids_), weights(device, weights_);
        const int64_t tokens = std::ssize(x_) / kHidden;
        std::vector<Buffer> states;
        int64_t bytes = 0;
        for (int layer = 0; layer < 3; ++layer) {
            states.emplace_back(device, x_);
            bytes = std::max(bytes, layer_at(layer).workspace(tokens));
        }
        const Buffer workspace(device, bytes);
        for (int layer = 0; layer < 3; ++layer) {
            const moeblas_view x = states[layer].view(MOEBLAS_F32);
            layer_at(layer).run({0, tokens, x, x, ids.view(MOEBLAS_I32), weights.view(MOEBLAS_F32), x}, workspace);
        }
        return {states[0].read<float>(), states[1].read<float>(), states[2].read<float>()};
    }

    Random random_;
    Device card_, cpu_{"cpu", {.threads = 1}};
    double tolerance_;
    std::deque<Block> blocks_;
    std::vector<Layer> exact_;
    std::unique_ptr<Cache> cache_;
    std::vector<float> x_, weights_;
    std::vector<int32_t> ids_;
};

class OnEachCard : public testing::TestWithParam<std::string> {
protected:
    void SetUp() override {
        if (GetParam() == "stand_in") {
            card = stand_in_card(troubles);
        } else if (status_of([&] { card = Device("cuda"); }) != MOEBLAS_OK) {
            GTEST_SKIP() << "there is no CUDA device";
        }
    }
    // The cache believes what it measures as it starts.
    CachedModel with_slow_host(int64_t slots, moeblas_precision precision = MOEBLAS_PRECISION_F32) {
        struct Recover {
            Troubles& troubles;
            ~Recover() { troubles.host_delay = 0ms; }
        } const recover{troubles};
        troubles.host_delay = 30ms;
        return {card, host, slots, precision};
    }

    Troubles troubles;
    Device card, host = stand_in_host(troubles);
};

INSTANTIATE_TEST_SUITE_P(All, OnEachCard, testing::Values("stand_in", "cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(OnEachCard, ResultsHoldThroughThousandsOfEvictions) {
    CachedModel model = with_slow_host(14);
    for (int32_t step = 0; model.statistics().uploads < 2000 && !HasFailure(); ++step) {
        ASSERT_LT(step, 2000);
        model.check(step % 3 == 0 ? 1 + step % 7 : 32 + step % 9, step / 5, step % 4 == 0 ? 0 : 9);
    }
    const moeblas_cache_statistics counts = model.statistics();
    EXPECT_TRUE(0 < counts.host_pairs && counts.host_pairs < counts.missed_pairs && counts.missed_pairs < counts.pairs);
}

TEST_P(OnEachCard, InAutoPrecisionToo) {
    CachedModel model = with_slow_host(7, MOEBLAS_PRECISION_AUTO);
    for (const int64_t tokens : {1, 40, 5, 31, 32, 1, 1}) model.check(tokens);
}

TEST_P(OnEachCard, DecodingLearnsTheBusyExpertsAndFollowsThem) {
    CachedModel model(card, host, 12);
    for (const int32_t first : {0, 6}) {
        int64_t missed = -1;
        for (int quiet = 0, step = 0; quiet < 20 && !HasFailure(); ++step) {
            ASSERT_LT(step, 1000) << "experts from " << first << " on still miss";
            model.check(8, first, 4);
            quiet = std::exchange(missed, model.statistics().missed_pairs) == missed ? quiet + 1 : 0;
        }
    }
}

TEST_P(OnEachCard, WithNoSlotsTheHostTakesAll) {
    CachedModel model(card, host, 0);
    for (const int64_t tokens : {1, 40}) model.check(tokens);
    EXPECT_EQ(model.statistics().host_pairs, 3 * 41 * kTopK);
    EXPECT_EQ(moeblas_layer_weights(model.cache().layer(0).get(), MOEBLAS_PART_UP), nullptr);
    EXPECT_EQ(status_of([&] { model.run(kMostTokens + 1); }), MOEBLAS_INVALID_ARGUMENT);
}

TEST_P(OnEachCard, AHostThatFailsGivesNaNAndThenItsError) {
    CachedModel model(card, host, 0);
    const Buffer x(card, std::vector<float>(kHidden, 1)), workspace(card, model.cache().layer(0).workspace(1));
    const auto run = [&] { model.cache().layer(0).run({0, 1, x.view(MOEBLAS_F32), x.view(MOEBLAS_F32)}, workspace); };
    troubles.host_fails = true;
    run();
    EXPECT_TRUE(std::ranges::all_of(x.read<float>(), [](float value) { return std::isnan(value); }));
    EXPECT_NE(status_of(run), MOEBLAS_OK);
    EXPECT_NE(std::string(moeblas_last_error()).find("the host broke down"), std::string::npos);
}

class OnStandIn : public OnEachCard {};
INSTANTIATE_TEST_SUITE_P(All, OnStandIn, testing::Values("stand_in"), [](const auto& info) { return info.param; });

TEST_P(OnStandIn, ASlowLinkLeavesPromptsToTheHost) {
    troubles.upload_delay = 250ms;
    CachedModel model(card, host, 1);
    model.check(40);
    EXPECT_EQ(model.statistics().host_pairs, model.statistics().pairs);
}

TEST_P(OnStandIn, UploadsThatFailOrStallAreMadeUpForByTheHost) {
    for (std::atomic<bool>* trouble : {&troubles.uploads_fail, &troubles.uploads_stall}) {
        CachedModel model = with_slow_host(20);
        *trouble = true;
        for (const int64_t tokens : {40, 2, 33}) model.check(tokens);
        EXPECT_EQ(model.statistics().host_pairs, model.statistics().pairs);
        *trouble = false;
        for (const int64_t tokens : {40, 2, 33}) model.check(tokens);
    }
}

TEST_P(OnStandIn, ACapturedPromptNeverWaitsForAnUpload) {
    CachedModel model = with_slow_host(20);
    troubles.captures = true;
    for (const int64_t tokens : {40, 33}) model.check(tokens);
    EXPECT_GT(model.statistics().missed_pairs, 0);
    EXPECT_EQ(model.statistics().host_pairs, model.statistics().missed_pairs);
}

TEST(Cache, RefusesWhatItCannotServe) {
    const Device cpu;
    Random random;
    const Block block(0, random);
    const moeblas_layer_desc* layer = &block.desc;
    const auto status = [&](const moeblas_cache_desc& desc) { return status_of([&] { Cache(cpu, desc); }); };
    EXPECT_EQ(status({0, cpu.get(), 1, &layer, 0, 1}), MOEBLAS_UNSUPPORTED);
    EXPECT_EQ(status({0, nullptr, 1, &layer, 0, 1}), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(status({0, cpu.get(), 0, &layer, 0, 1}), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(status({0, cpu.get(), 1, nullptr, 0, 1}), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(status({0, cpu.get(), 1, &layer, -1, 1}), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(status({0, cpu.get(), 1, &layer, 0, 0}), MOEBLAS_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace moeblas::test
