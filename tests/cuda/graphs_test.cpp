// The caller's own streams and graphs. A capture in global mode fails on any allocation or wait, so these also show
// that hot calls have neither.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/data.hpp"

namespace moeblas::test {
namespace {

constexpr int32_t kExperts = 24;
constexpr int32_t kTopK = 4;
constexpr int64_t kHidden = 512;
constexpr int64_t kWidth = 256;

void succeed(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<cudaStream_t> new_stream() {
    cudaStream_t stream = nullptr;
    succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {stream, cudaStreamDestroy};
}

Owned<cudaGraphExec_t> capture(cudaStream_t stream, const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    succeed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    succeed(cudaStreamEndCapture(stream, &graph));
    succeed(cudaGraphInstantiate(&replay, graph));
    succeed(cudaGraphDestroy(graph));
    return {replay, cudaGraphExecDestroy};
}

// Layers that update x in place and share one workspace, each routed by the result of the one before. A kernel that
// started too early would see another layer's routing or rows.
class Chain {
public:
    Chain(const Device& device, const Layer& layer, int64_t tokens)
        : device_(device),
          layer_(layer),
          tokens_(tokens),
          x_(device, tokens * kHidden * 2),
          workspace_(device, layer.workspace(tokens)) {}

    void start_from(uint64_t seed) const {
        Random random(seed);
        std::vector<uint16_t> values(tokens_ * kHidden);
        for (uint16_t& value : values) value = (random() & 0x80ff) | 0x3e00;  // bf16, of size 1/8 to 1/2
        x_.write(values);
    }

    void run(cudaStream_t stream, bool one_at_a_time = false) const {
        const moeblas_view x = x_.view(MOEBLAS_BF16);
        for (int repeat = 0; repeat < 4; ++repeat) {
            layer_.run({.tokens = tokens_, .x = x, .y = x, .addend = x}, workspace_.get(), stream);
            if (one_at_a_time) device_.wait(stream);
        }
    }

    std::vector<uint16_t> result(cudaStream_t stream) const {
        device_.wait(stream);
        return x_.read<uint16_t>();
    }

    std::vector<uint16_t> expected(uint64_t seed) const {
        start_from(seed);
        run(nullptr, true);
        std::vector<uint16_t> values = result(nullptr);
        EXPECT_TRUE(std::ranges::all_of(values, [](uint16_t value) { return (value & 0x7f80) != 0x7f80; }));
        return values;
    }

private:
    const Device& device_;
    const Layer& layer_;
    int64_t tokens_;
    Buffer x_, workspace_;
};

class Graphs : public testing::Test {
protected:
    void SetUp() override {
        int cards = 0;
        if (cudaGetDeviceCount(&cards) != cudaSuccess || cards == 0) GTEST_SKIP() << "there is no CUDA device";
        device = std::make_unique<Device>("cuda");
        Random random;
        const auto experts = [&](int32_t count, moeblas_type gate) {
            return Experts{Tensor(gate, count, kWidth, kHidden).randomize(random),
                           Tensor(MOEBLAS_Q4_K, count, kWidth, kHidden).randomize(random),
                           Tensor(MOEBLAS_Q6_K, count, kHidden, kWidth).randomize(random), MOEBLAS_SILU};
        };
        Experts routed = experts(kExperts, MOEBLAS_Q4_K);
        Experts shared = experts(1, MOEBLAS_Q8_0);
        const Tensor router = Tensor(MOEBLAS_F32, 1, kExperts, kHidden).randomize(random);
        const moeblas_tensor router_tensor = router.get();
        const auto routing = sized(moeblas_route_desc{.experts = kExperts, .top_k = kTopK, .renormalize = 1});
        const moeblas_layer_desc desc{
            .experts = routed.get(), .routing = &routing, .router = &router_tensor, .shared = shared.get()};
        layer = std::make_unique<Layer>(*device, desc);
        int8_layer = std::make_unique<Layer>(*device, desc, moeblas_layer_options{.precision = MOEBLAS_PRECISION_INT8});
    }

    std::unique_ptr<Device> device;
    std::unique_ptr<Layer> layer, int8_layer;
};

void expect_replays_with_any_routing(const Device& device, const Layer& layer) {
    const auto stream = new_stream();
    const Chain large(device, layer, 4096);
    for (const int64_t tokens : {1, 9, 33, 700}) {
        const Chain chain(device, layer, tokens);
        const auto graph = capture(stream.get(), [&] { chain.run(stream.get()); });
        large.expected(0);  // another size in between must leave no trace
        for (uint64_t seed = 1; seed <= 8; ++seed) {
            const std::vector<uint16_t> expected = chain.expected(seed);
            chain.start_from(seed);
            succeed(cudaGraphLaunch(graph.get(), stream.get()));
            ASSERT_EQ(chain.result(stream.get()), expected) << tokens << " tokens, seed " << seed;
        }
    }
}

TEST_F(Graphs, OneCaptureReplaysWithAnyRouting) { expect_replays_with_any_routing(*device, *layer); }

TEST_F(Graphs, SoDoesOneInInt8) { expect_replays_with_any_routing(*device, *int8_layer); }

TEST_F(Graphs, TheLibrarysOwnCaptureRunsNothingUntilItIsLaunched) {
    const auto stream = new_stream();
    const Chain chain(*device, *layer, 9);
    const std::vector<uint16_t> expected = chain.expected(1);
    const auto fail = [](moeblas_stream) { throw std::logic_error("the stream must be usable after this"); };
    EXPECT_THROW(CapturedGraph(*device, stream.get(), fail), std::logic_error);
    chain.start_from(1);
    const CapturedGraph graph(*device, stream.get(), [&](moeblas_stream) { chain.run(stream.get()); });
    graph.launch(stream.get());
    EXPECT_EQ(chain.result(stream.get()), expected);
}

// Q4_0's tensor takes two batches. Any bits are packed, so some scales are extreme.
TEST_F(Graphs, WeightsInTheCallersMemoryAreThoseOfTheLibrarysOwn) {
    constexpr int64_t kGuard = MOEBLAS_WEIGHTS_ALIGNMENT;
    Random random;
    for (const moeblas_type_info& type : weight_types()) {
        SCOPED_TRACE(type.name);
        const int64_t columns = 512 + type.columns_multiple, rows = type.type == MOEBLAS_Q4_0 ? 120001 : 70;
        const Tensor tensor = Tensor(type.type, 1, rows, columns).scramble(random);
        const int64_t bytes = Weights::size(*device, tensor.get());
        const Buffer memory(*device, std::vector<uint8_t>(bytes + 2 * kGuard, 7));
        EXPECT_EQ(status_of([&] {
                      Weights::in(*device, tensor.get(), {memory.get().data, kGuard, bytes - 1});
                  }),
                  MOEBLAS_INVALID_ARGUMENT);
        const Weights placed = Weights::in(*device, tensor.get(), {memory.get().data, kGuard, bytes});
        std::vector<uint8_t> unpacked(tensor.bytes.size());
        placed.unpack(unpacked);
        EXPECT_TRUE(unpacked == tensor.bytes);
        const std::vector<uint8_t> all = memory.read<uint8_t>();
        EXPECT_EQ(std::count(all.begin(), all.begin() + kGuard, 7) + std::count(all.end() - kGuard, all.end(), 7),
                  2 * kGuard);

        const GemmPlan plan(*device, {.type = type.type, .rows = rows, .columns = columns});
        const Buffer x(*device, gaussian(random, columns)), y(*device, 4 * rows), workspace(*device, plan.workspace(1));
        const auto product = [&](const Weights& weights) {
            plan.run({.tokens = 1, .weights = weights.get(), .x = x.view(MOEBLAS_F32), .y = y.view(MOEBLAS_F32)},
                     workspace);
            return y.read<uint32_t>();
        };
        EXPECT_TRUE(product(placed) == product(Weights(*device, tensor.get())));
    }
}

// Rounding to int8 alone gives an error of 5e-3, so the two must have rounded nearly every value alike.
TEST_F(Graphs, Int8RoundsAsTheCpuDoes) {
    constexpr int64_t kTokens = 70;
    Random random;
    const std::vector<float> values = inputs(random, kTokens, kHidden, Inputs::kOutliers, MOEBLAS_F32);
    for (const moeblas_type type : {MOEBLAS_Q4_0, MOEBLAS_Q4_K, MOEBLAS_Q6_K}) {
        const Tensor tensor = Tensor(type, 1, kWidth, kHidden).randomize(random);
        const auto product = [&](const Device& on) {
            const GemmPlan plan(on, {0, type, MOEBLAS_PRECISION_INT8, kWidth, kHidden});
            const Weights weights(on, tensor.get());
            const Buffer x(on, values), y(on, 4 * kTokens * kWidth), workspace(on, plan.workspace(kTokens));
            plan.run({0, kTokens, weights.get(), x.view(MOEBLAS_F32), y.view(MOEBLAS_F32)}, workspace);
            return y.read<float>();
        };
        const std::vector<float> ours = product(*device), theirs = product(Device("cpu"));
        double differences = 0, squares = 0;
        for (size_t i = 0; i < ours.size(); ++i) {
            differences += std::pow(ours[i] - theirs[i], 2);
            squares += std::pow(theirs[i], 2);
        }
        EXPECT_LT(std::sqrt(differences / squares), 5e-4) << describe_type(type).name;
    }
}

TEST_F(Graphs, TwoStreamsShareALayer) {
    const std::array streams = {new_stream(), new_stream()};
    const std::array<Chain, 2> chains = {Chain(*device, *layer, 3), Chain(*device, *layer, 300)};
    for (uint64_t seed = 1; seed <= 8; ++seed) {
        const std::array expected = {chains[0].expected(seed), chains[1].expected(seed)};
        for (const Chain& chain : chains) chain.start_from(seed);
        for (const size_t i : {1, 0}) chains[i].run(streams[i].get());
        for (const size_t i : {1, 0}) ASSERT_EQ(chains[i].result(streams[i].get()), expected[i]) << "stream " << i;
    }
}

}  // namespace
}  // namespace moeblas::test
