#include "cuda/runtime/measure.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "cuda/runtime/graph.hpp"

namespace moeblas::impl::cuda {
namespace {

double median_seconds(const DeviceContext& device, Kernel<Peak> kernel, int blocks, const Peak& peak) {
    std::array<double, 9> seconds{};
    const auto work = [&](Stream stream) {
        device.launch(kernel, {dim3(blocks), kPeakThreads}, peak, static_cast<cudaStream_t>(stream));
    };
    time_replays(device, work, seconds);
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
}

}  // namespace

void time_replays(const DeviceContext& device, const std::function<void(Stream)>& work, std::span<double> seconds) {
    const DeviceGuard current(device.index);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream), "creating a stream");
    const auto owned_stream = device.own(stream, cudaStreamDestroy);
    const CapturedGraph replay(device, stream, cudaStreamCaptureModeThreadLocal, work);

    std::vector<Owned<cudaEvent_t>> ends;
    ends.reserve(seconds.size() + 1);
    for (size_t run = 0; run <= seconds.size(); ++run) {
        cudaEvent_t event = nullptr;
        check(cudaEventCreate(&event), "creating an event");
        ends.push_back(device.own(event, cudaEventDestroy));
    }
    for (const auto& end : ends) {
        replay.launch(stream);
        check(cudaEventRecord(end.get(), stream), "recording an event");
    }
    check(cudaStreamSynchronize(stream), "running a graph");
    for (size_t run = 0; run < seconds.size(); ++run) {
        float milliseconds = 0;
        check(cudaEventElapsedTime(&milliseconds, ends[run].get(), ends[run + 1].get()), "reading a time");
        seconds[run] = milliseconds * 1e-3;
    }
}

Ceilings find_ceilings(const DeviceContext& device) {
    constexpr int64_t kBytes = int64_t{1} << 30;
    constexpr int64_t kChunks = 2000;
    const Memory memory = device.allocate(kBytes);
    const double reading =
        median_seconds(device, read_peak_kernel(), kBytes / (16 * 8 * kPeakThreads), {memory.get(), kBytes / 16});
    const double multiplying = median_seconds(device, device.kernels.peak(), device.sm_count, {memory.get(), kChunks});
    // A warp multiplies 16 channels.
    const double operations = 2.0 * device.sm_count * (kPeakThreads / 2.0) * device.kernels.block_m * kChunkK * kChunks;
    return {kBytes / reading, operations / multiplying};
}

}  // namespace moeblas::impl::cuda
