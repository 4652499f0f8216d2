// The launch of the transposed product. To the plans it is a GEMM whose N is the weights' columns.
#pragma once

#include "cuda/launch/launchers.hpp"

namespace moeblas::impl::cuda {

class TransposedLauncher {
public:
    // `n` and `k` are the product's outputs and inputs.
    TransposedLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem);

    // As gpu/plans.hpp uses it.
    std::string kernels() const;
    GemmLauncher::Scratch take(WorkspaceAllocator& allocator, const MoeShape& shape, bool input_per_pair) const {
        return inputs_.take(allocator, shape, input_per_pair);
    }
    Work schedule(const MoeShape& shape, const TileList& list) const { return make_work(shape, list, block_m_); }
    void run(const Work& work, const GemmLauncher::Rows& rows, const Projection& projection, const Projection& gate,
             const GemmLauncher::Scratch& scratch, const gpu::Output& output, const Queue& queue) const;

private:
    const DeviceContext& device_;
    gpu::ProjectionProblem problem_;
    GemmLauncher inputs_;  // only converts them
    int block_m_;
    Kernel<GemmParams> kernel_;
};

}  // namespace moeblas::impl::cuda
