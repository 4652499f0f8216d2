// A layer's router in two launches: the logits, then the choice. A shared expert's gate is one more row of its matrix.
#pragma once

#include "backend/layer.hpp"
#include "cuda/launch/launchers.hpp"

namespace moeblas::impl::cuda {

void launch_route(const Queue& queue, Route route);

class RouterLauncher {
public:
    static bool takes(const RouterStage& router) { return router.gemm.k % 8 == 0; }

    // Makes a plain copy of the weights: in bf16 if that loses nothing, and otherwise in f32.
    RouterLauncher(const DeviceContext& device, const RouterStage& router, const std::optional<RouterStage>& gate);

    struct Parts {
        View aligned, x_bf16, logits, ids, weights, gate_weights;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const;
    std::string kernels() const;

    // With `wants_bf16`, returns x in bf16 and as GEMMs can read it, which takes no launch of its own. Otherwise x.
    View run(const Queue& queue, int64_t tokens, const View& x, bool wants_bf16, const Parts& parts) const;

private:
    void copy_weights(const std::optional<RouterStage>& gate, Element element);
    bool bf16_holds_weights() const;

    const DeviceContext& device_;
    RouterStage stage_;
    int32_t size_n_, size_k_;
    Memory memory_;
    View weights_;
};

}  // namespace moeblas::impl::cuda
