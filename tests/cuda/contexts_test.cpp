// A context costs hundreds of megabytes of a card's memory, so the library makes none that it was not asked for.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <thread>

#include "support/data.hpp"

namespace moeblas::test {
namespace {

template <class Function>
Function* driver(const char* name) {
    return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

int card_count() {
    int cards = 0;
    return cudaGetDeviceCount(&cards) == cudaSuccess ? cards : 0;
}

// Opens the card, computes on it and frees everything, on a thread that has never touched CUDA. Returns its context.
CUcontext use_from_a_new_thread(const std::string& name) {
    CUcontext context = nullptr;
    std::thread([&] {
        {
            const Device device(name);
            const Weights weights(device, Tensor(MOEBLAS_Q4_0, 1, 1, 32).fill(1).get());
            const GemmPlan plan(device, {.type = MOEBLAS_Q4_0, .rows = 1, .columns = 32});
            const Buffer x(device, std::vector<float>(32, 1));
            const Buffer y(device, sizeof(float));
            plan.run({0, 1, weights.get(), x.view(MOEBLAS_F32), y.view(MOEBLAS_F32)},
                     Buffer(device, plan.workspace(1)));
            EXPECT_EQ(y.read<float>(), std::vector<float>{32});
        }
        EXPECT_EQ(driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent")(&context), CUDA_SUCCESS);
    }).join();
    return context;
}

TEST(Contexts, AThreadThatHadNoneIsLeftWithNone) {
    if (card_count() == 0) GTEST_SKIP() << "there is no CUDA device";
    EXPECT_EQ(use_from_a_new_thread("cuda:0"), nullptr);
}

TEST(Contexts, TheSecondCardMakesNoneOnTheFirst) {
    if (card_count() < 2) GTEST_SKIP() << "this needs two CUDA devices";
    const auto first_is_active = [] {
        unsigned flags = 0;
        int active = 0;
        driver<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState")(0, &flags, &active);
        return active != 0;
    };
    if (first_is_active()) GTEST_SKIP() << "this must run before any test that uses the first card";
    use_from_a_new_thread("cuda:1");
    EXPECT_FALSE(first_is_active());
}

}  // namespace
}  // namespace moeblas::test
