// Chooses the pipelined GEMM's shape for one launch. No choice here changes a result's bits.
#pragma once

#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

// What the host knows of a call's routing.
struct MoeShape {
    int64_t tokens;
    int32_t top_k, experts;

    int64_t pairs() const { return tokens * top_k; }
};

// The widest tile of a call; its GEMMs share it, since they share the work list.
int choose_block_m(const KernelSet& kernels, const MoeShape& shape);

// The most tiles that any routing can make.
int64_t most_tiles(const MoeShape& shape, int block_m);

struct Launch {
    Kernel<GemmParams> kernel;
    Grid grid;
    GemmParams params;
};

// Fills in the grid, and the GEMM's schedule and stages.
void configure_pipeline(const DeviceContext& device, const Layout& layout, const MoeShape& shape, Launch& launch);

// For the GEMM in front of `next`, which has no gate and the same work list.
Lookahead look_ahead_to(const GemmParams& next);

}  // namespace moeblas::impl::cuda
