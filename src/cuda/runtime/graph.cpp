#include "cuda/runtime/graph.hpp"

namespace moeblas::impl::cuda {

CapturedGraph::CapturedGraph(const DeviceContext& device, cudaStream_t stream, cudaStreamCaptureMode mode,
                             const std::function<void(Stream)>& work)
    : device_index_(device.index) {
    const DeviceGuard current(device_index_);
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream, mode), "starting a capture");
    try {
        work(stream);
    } catch (...) {
        if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
        throw;
    }
    check(cudaStreamEndCapture(stream, &graph), "ending a capture");
    const auto owned_graph = device.own(graph, cudaGraphDestroy);
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, graph), "instantiating a graph");
    replay_ = device.own(replay, cudaGraphExecDestroy);
}

void CapturedGraph::launch(Stream stream) const {
    const DeviceGuard current(device_index_);
    check(cudaGraphLaunch(replay_.get(), static_cast<cudaStream_t>(stream)), "launching a graph");
}

}  // namespace moeblas::impl::cuda
