// Whichever allocation fails, a set-up call says so and leaks nothing.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "moeblas/compat.hpp"
#include "moeblas/model.hpp"
#include "support/data.hpp"
#include "unit/allocations.hpp"
#include "unit/tiny_file.hpp"

namespace moeblas::test {
namespace {

// Fails each of the work's allocations in turn: alone, and with all that follow it.
void expect_survives(const std::function<void()>& work) {
    work();  // fills what the library keeps for good
    const int64_t before = allocations();
    work();
    const int64_t count = allocations() - before;
    int64_t refusals = 0;
    for (int64_t index = 0; index < count; ++index) {
        for (const int64_t failures : {1, INT32_MAX}) {
            const int64_t live = live_allocations();
            fail_allocations_after(index, failures);
            const moeblas_status status = status_of(work);
            fail_allocations_after(0, 0);
            const int64_t leaked = live_allocations() - live;
            ASSERT_EQ(leaked, 0) << "at allocation " << index;
            ASSERT_TRUE(status == MOEBLAS_OK || status == MOEBLAS_OUT_OF_MEMORY)
                << "at allocation " << index << ": " << moeblas_last_error();
            refusals += status == MOEBLAS_OUT_OF_MEMORY ? 1 : 0;
        }
    }
    EXPECT_GT(refusals, count);
}

class OutOfMemory : public testing::Test {
protected:
    const Device cpu_{"cpu", {.threads = 2}};
    const Tensor tensor_{MOEBLAS_Q4_K, 2, 40, 256};
};

TEST_F(OutOfMemory, OpeningADevice) {
    expect_survives([] { Device("cpu").info(); });
}

TEST_F(OutOfMemory, PackingAndUnpacking) {
    std::vector<uint8_t> bytes = tensor_.bytes;
    for (const int32_t borrow : {0, 1})
        expect_survives([&] { Weights(cpu_, tensor_.get(), {.borrow = borrow}).unpack(bytes); });
}

TEST_F(OutOfMemory, Quantizing) {
    const Tensor floats(MOEBLAS_BF16, 2, 40, 256);
    expect_survives([&] { quantize(floats.get(), MOEBLAS_Q4_K, {.threads = 2}); });
}

TEST_F(OutOfMemory, Planning) {
    expect_survives([&] {
        const MoeGemmPlan packed(cpu_, {.experts = 2, .top_k = 2, .rows = 8, .columns = 32, .gated = 1, .combine = 1});
        const Q8GemmPlan dense(cpu_, {.n = 8, .k = 32, .transpose_b = 1});
        const GroupedGemmPlan grouped(cpu_, {.experts = 2, .top_k = 2, .n = 8, .k = 32});
        const ScaledGemmPlan scaled(cpu_, {0, MOEBLAS_DOWN, 2, 2, 8, 8, 32});
    });
}

TEST_F(OutOfMemory, ALayerAndItsOracle) {
    Experts experts{tensor_, tensor_, Tensor(MOEBLAS_F16, 2, 256, 40)};
    experts.up_bias.resize(2 * 40);
    Experts shared{.up = Tensor(MOEBLAS_Q8_0, 1, 32, 256), .down = Tensor(MOEBLAS_Q4_0, 1, 256, 32)};
    const Tensor router(MOEBLAS_F32, 1, 2, 256);
    const moeblas_tensor described = router.get();
    const auto routing = sized(moeblas_route_desc{0, 2, 1});
    const moeblas_layer_desc desc{
        .experts = experts.get(), .routing = &routing, .router = &described, .shared = shared.get()};
    const std::vector<float> x(256);
    std::vector<double> y(256);
    expect_survives([&] { const Layer layer(cpu_, desc); });
    expect_survives([&] { reference::layer(desc, {.tokens = 1, .x = x.data(), .y = y.data()}); });
}

TEST_F(OutOfMemory, TheOracleOfWeightsInPlace) {
    const std::vector<float> a(2 * 32);
    const std::vector<float> c(2 * 3);
    const std::vector<uint16_t> b(3 * 17);
    std::vector<double> result(c.size());
    expect_survives([&] {
        reference::q8_gemm({.n = 3, .k = 32},
                           {.tokens = 2, .a = host_buffer(a), .b = host_buffer(b), .c = host_buffer(c)}, result.data());
    });
}

TEST_F(OutOfMemory, ReadingGguf) {
    const TinyFile file("qwen3moe");
    expect_survives([&] { Model(file.path).load(1); });
}

TEST_F(OutOfMemory, ReadingSafetensors) {
    const std::filesystem::path folder = testing::TempDir() + "moeblas-" + std::to_string(getpid());
    std::filesystem::create_directory(folder);
    std::ofstream(folder / "config.json")
        << R"({"model_type": "qwen3_moe", "num_experts_per_tok": 1, "a": {"b": [1]}})";
    std::string header;
    for (int at = 0;
         const std::string name : {"gate", "experts.0.gate_proj", "experts.0.up_proj", "experts.0.down_proj"}) {
        header += (at == 0 ? R"({"model.layers.0.mlp.)" : R"(, "model.layers.0.mlp.)") + name +
                  R"(.weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [)" + std::to_string(at) + ", " +
                  std::to_string(at + 4) + "]}";
        at += 4;
    }
    header += '}';
    const uint64_t length = header.size();
    std::ofstream(folder / "model.safetensors").write(reinterpret_cast<const char*>(&length), sizeof length)
        << header << std::string(16, '\0');
    const std::string path = folder;
    // A folder that has just changed is read anew each time. Once it has settled, its headers are kept.
    expect_survives([&] {
        std::filesystem::last_write_time(folder, std::filesystem::file_time_type::clock::now());
        Model(path).load(0);
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(2100));
    expect_survives([&] { Model(path).load(0); });
    std::filesystem::remove_all(folder);
}

// These come from the system, not from operator new.
TEST_F(OutOfMemory, PagesAndBuffers) {
    constexpr int64_t kBytes = int64_t{1} << 47;
    const moeblas_tensor never_read{0, MOEBLAS_F32, 2, 1 << 24, 1 << 20, tensor_.bytes.data()};
    const Weights warm(cpu_, Tensor(MOEBLAS_F32, 1, 1, 1).get());
    const int64_t live = live_allocations();
    EXPECT_EQ(status_of([&] { const Weights weights(cpu_, never_read); }), MOEBLAS_OUT_OF_MEMORY);
    EXPECT_EQ(status_of([&] { const Buffer buffer(cpu_, kBytes); }), MOEBLAS_OUT_OF_MEMORY);
    EXPECT_EQ(live_allocations(), live);
}

}  // namespace
}  // namespace moeblas::test
