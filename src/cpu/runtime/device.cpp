#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "backend/registry.hpp"
#include "base/error.hpp"
#include "cpu/compat/compat.hpp"
#include "cpu/gemm/transposed.hpp"
#include "cpu/pack/weights.hpp"
#include "cpu/plans.hpp"
#include "os/processors.hpp"

namespace moeblas::impl {
namespace cpu {
namespace {

template <class Work>
double seconds_of(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The least of many short runs, since a ceiling is what the machine can do when nothing disturbs it.
template <class Work>
double best_seconds_of(double budget, Work work) {
    double best = std::numeric_limits<double>::infinity();
    for (int run = 0; run < 4 || budget > 0; ++run) {
        const double seconds = seconds_of(work);
        best = std::min(best, seconds);
        budget -= seconds;
    }
    return best;
}

class CpuDevice final : public Device {
public:
    explicit CpuDevice(const DeviceOptions& options)
        : context_{choose_instruction_set(options.kernels), options.threads, options.batch_dependent} {}

    DeviceInfo info() const override {
        return {"cpu",
                processor_name(),
                context_.set.name,
                main_memory_bytes(),
                context_.threads,
                Addresses::kHostPointers};
    }

    void* allocate(int64_t bytes) override { return allocate_buffer(bytes); }
    void free(void* base) noexcept override { std::free(base); }
    void write(Address to, const void* from, int64_t bytes) override { std::memcpy(to.pointer(), from, bytes); }
    void read(Address from, void* to, int64_t bytes) override { std::memcpy(to, from.pointer(), bytes); }
    void wait(Stream /*stream*/) override {}

    std::unique_ptr<Weights> pack(const HostTensor& tensor, const PackOptions& options) override {
        return std::make_unique<CpuWeights>(tensor, options, fast_paths(tensor), *context_.set.kernels,
                                            context_.threads);
    }

    std::unique_ptr<Plan<GemmCall>> plan(const GemmProblem& problem) override { return make_plan(context_, problem); }
    std::unique_ptr<Plan<RouteCall>> plan(const Router& router) override { return make_plan(context_, router); }
    std::unique_ptr<Plan<SortCall>> plan(const SortProblem& problem) override { return make_plan(context_, problem); }
    std::unique_ptr<Plan<MoeGemmCall>> plan(const MoeGemmProblem& problem) override {
        return make_plan(context_, problem);
    }
    std::unique_ptr<Plan<MoeCall>> plan(const MoeProblem& problem) override { return make_plan(context_, problem); }
    std::unique_ptr<Plan<GemmCall>> plan_transposed(const GemmProblem& problem) override {
        return make_transposed_plan(context_, problem);
    }
    std::unique_ptr<Plan<MoeGemmCall>> plan_transposed(const MoeGemmProblem& problem) override {
        return make_transposed_plan(context_, problem);
    }
    CompatKernels* compat() override { return compat_.get(); }

    Ceilings measure_ceilings() override {
        constexpr int64_t kPieceBytes = 512 << 10;
        constexpr int64_t kPieces = 1536;
        constexpr int64_t kRounds = 200;
        const Kernels& kernels = *context_.set.kernels;
        const Team team(nullptr, context_.threads);
        const Pages memory(kPieces * kPieceBytes);
        const auto piece = [&](int64_t index) { return memory.data() + index * kPieceBytes; };
        team.for_each(kPieces, 1, [&](int64_t index) { std::memset(piece(index), 0x5a, kPieceBytes); });

        // Pieces are drawn at random from as much memory as `moeblas bench` draws experts from, so a large cache helps
        // both alike. Which number of streams is the fastest depends on the processor.
        std::vector<int64_t> order(kPieces);
        std::iota(order.begin(), order.end(), 0);
        std::minstd_rand random;
        const int64_t drawn = std::clamp<int64_t>(int64_t{32} * team.size(), 128, kPieces);
        double reading = std::numeric_limits<double>::infinity();
        for (const int streams : {1, 2, 4}) {
            reading = std::min(reading, best_seconds_of(0.15, [&] {
                                   for (int64_t index = 0; index < drawn; ++index)
                                       std::swap(order[index], order[index + random() % (kPieces - index)]);
                                   team.for_each(drawn, 1, [&](int64_t index) {
                                       kernels.read_memory(piece(order[index]), kPieceBytes, streams);
                                   });
                               }));
        }
        const int64_t tasks = int64_t{32} * team.size();
        const double multiplying = best_seconds_of(
            0.1, [&] { team.for_each(tasks, 1, [&](int64_t /*index*/) { kernels.repeat_dot(kRounds); }); });
        return {static_cast<double>(drawn * kPieceBytes) / reading,
                static_cast<double>(tasks * kRounds * kernels.dot_operations) / multiplying};
    }

    void measure_time(const std::function<void(Stream)>& work, std::span<double> seconds) override {
        work(nullptr);
        for (double& time : seconds) time = seconds_of([&] { work(nullptr); });
    }

private:
    // Found once for each format, in about a millisecond. The lock is not held meanwhile, since a child that another
    // thread forks would inherit it.
    const FastPaths& fast_paths(const HostTensor& tensor) {
        const std::pair format{layout_index(tensor.layout), reinterpret_cast<uintptr_t>(tensor.codec.split)};
        if (const std::lock_guard lock(mutex_); fast_paths_.contains(format)) return fast_paths_[format];
        FastPaths found = find_fast_paths(tensor.layout, tensor.codec, *context_.set.kernels);
        const std::lock_guard lock(mutex_);
        return fast_paths_.try_emplace(format, std::move(found)).first->second;
    }

    Context context_;
    std::unique_ptr<CompatKernels> compat_ = make_compat_kernels(context_);
    std::mutex mutex_;
    std::map<std::pair<size_t, uintptr_t>, FastPaths> fast_paths_;
};

}  // namespace
}  // namespace cpu

Backend cpu_backend() {
    return {[](const DeviceOptions& options) { return std::vector{cpu::CpuDevice(options).info()}; },
            [](int index, const DeviceOptions& options) -> std::unique_ptr<Device> {
                if (index != 0) fail(MOEBLAS_NO_DEVICE, "there is one CPU device, so there is no cpu:{}", index);
                return std::make_unique<cpu::CpuDevice>(options);
            }};
}

}  // namespace moeblas::impl
