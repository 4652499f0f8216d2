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
    // The products are of the operands' type unless they must be `wide`.
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens, bool wide = false) const;
    std::string kernels() const;

    // Sorts the pairs, unless they are so few that each block of a GEMM does that for itself.
    Work list(const Queue& queue, const MoeCall& call, const Parts& parts) const;
    // Fills `parts.products`.
    void multiply(const Queue& queue, const MoeCall& call, Work work, const Parts& parts) const;
    void run(const MoeCall& call, const Parts& parts, const Queue& queue) const {
        multiply(queue, call, list(queue, call, parts), parts);
    }

private:
    MoeShape shape_of(int64_t tokens) const { return {tokens, problem_.top_k, problem_.experts}; }

    MoeProblem problem_;
    GemmLauncher up_, down_;
};

}  // namespace moeblas::impl::cuda
