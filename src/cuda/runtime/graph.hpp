// Launches that were captured from a stream, ready to be replayed.
#pragma once

#include "backend/interop.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

class CapturedGraph final : public Graph {
public:
    // Nothing that `work` launches runs yet.
    CapturedGraph(const DeviceContext& device, cudaStream_t stream, cudaStreamCaptureMode mode,
                  const std::function<void(Stream)>& work);

    void launch(Stream stream) const override;

private:
    int device_index_;
    Owned<cudaGraphExec_t> replay_;
};

}  // namespace moeblas::impl::cuda
