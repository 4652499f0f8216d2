// The launches of a stack of experts, from their ids to each pair's product: all of `moe` but its combine.
#pragma once

#include "cuda/launch/launchers.hpp"

namespace moeblas::impl::cuda {

class ExpertsLauncher {
public:
    ExpertsLauncher(const DeviceContext& device, const MoeProblem& problem);

    // What gate or up reads.
    struct Source {
        View reordered;
        Input spare;
    };
    struct Parts {
        TileList list;
        int32_t* positions;
        Source up, gate;
        View gate_values, activated;
        Input spare;
        View products;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens, Element products) const;
    std::string kernels() const;

    // Sorts the pairs, unless they are so few that each block of a GEMM does that for itself.
    Work list(const Queue& queue, const MoeCall& call, const Parts& parts) const;
    // Fills `parts.products`.
    void multiply(const Queue& queue, const MoeCall& call, Work work, const Parts& parts) const;
    Combine combine(const MoeCall& call, const Parts& parts) const;

private:
    MoeShape shape_of(int64_t tokens) const { return {tokens, problem_.top_k, problem_.experts}; }

    const DeviceContext& device_;
    MoeProblem problem_;
    GemmLauncher up_, down_;
};

}  // namespace moeblas::impl::cuda
