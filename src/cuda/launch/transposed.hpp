// The launches of a backward pass. To the plans, the transposed product is a GEMM whose N is the weights' columns.
#pragma once

#include "cuda/launch/launchers.hpp"

namespace moeblas::impl::cuda {

class TransposedLauncher {
public:
    // `n` is the product's outputs, and `k` its inputs for each matrix.
    TransposedLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem);

    // As gpu/plans.hpp uses it.
    std::string kernels() const;
    GemmLauncher::Scratch take(WorkspaceAllocator& allocator, const MoeShape& shape, bool input_per_pair) const {
        return inputs_.take(allocator, shape, input_per_pair);
    }
    Work schedule(const MoeShape& shape, const TileList& list) const;
    void run(const Work& work, const GemmLauncher::Rows& rows, const Projection& projection, const Projection& gate,
             const GemmLauncher::Scratch& scratch, const gpu::Output& output, const Queue& queue) const;

private:
    int share_out_memory();

    const DeviceContext& device_;
    GemmLauncher inputs_;  // only converts them
    bool exact_;
    TransposedKernel kernel_;
    TransposedParams fixed_;  // what all calls have in common
    int shared_bytes_;
};

class TrainingLauncher final : public TrainingKernels {
public:
    explicit TrainingLauncher(const DeviceContext& device) : device_(device) {}
    void run(const ActivationCall& call, void* stream) const override;
    void run(const ActivationBackwardCall& call, void* stream) const override;

private:
    const DeviceContext& device_;
};

}  // namespace moeblas::impl::cuda
