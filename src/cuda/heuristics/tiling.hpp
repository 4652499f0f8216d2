// Chooses the pipelined GEMM's tile and stages for one launch. No choice here changes a result's bits.
//
// The height of the M tiles follows from the batch. More N tiles in a block share its tokens better, and fewer spread
// the work over more SMs. The host cannot see the routing, so it predicts the time of each choice for uniform routing,
// give or take a deviation, and takes the least.
#pragma once

#include <optional>

#include "cuda/runtime/context.hpp"
#include "gpu/steps.hpp"

namespace moeblas::impl::cuda {

using gpu::MoeShape;

// The widest tile of a call; its GEMMs share it, since they share the work list.
int choose_block_m(const KernelSet& kernels, Precision precision, const MoeShape& shape);

struct Launch {
    Kernel<GemmParams> kernel;
    Grid grid;
    GemmParams params;
};

// Fills in the grid, and the GEMM's schedule and stages.
void configure_pipeline(const DeviceContext& device, Precision precision, const Layout& layout, const MoeShape& shape,
                        Launch& launch);

// For dense GEMMs in bf16 whose `params` are filled in. Empty where the pipelined GEMM is the better, or the only one
// that can run them.
std::optional<Grid> configure_relay(const DeviceContext& device, size_t count, Relay& relay);

// Cuts a configured dense GEMM in bf16 along K, if it would leave most of `sms` SMs idle. Only this changes a result's
// bits.
void split_k(const DeviceContext& device, int sms, Launch& launch);

// Takes stages off a configured GEMM, until an SM has room for two of its blocks.
void leave_half_an_sm(const DeviceContext& device, Launch& launch);

// Lets a configured GEMM for few tokens start on SMs that still have a block of the one in front, if both fit.
void share_sms(const DeviceContext& device, const Launch& in_front, Launch& launch);

// For a layer's first GEMM.
Warming warm_experts(const DeviceContext& device, const MoeShape& shape, const GemmParams& params);

// For the GEMM in front of `next`, which has no gate and the same work list.
Lookahead look_ahead_to(const GemmParams& next);

}  // namespace moeblas::impl::cuda
