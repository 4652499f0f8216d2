// The five operations as chains of launches. The GPU must outlive a plan.
#pragma once

#include "backend/device.hpp"
#include "cuda/runtime/context.hpp"

namespace moeblas::impl::cuda {

std::unique_ptr<Plan<GemmCall>> make_plan(const DeviceContext& device, const GemmProblem& problem);
std::unique_ptr<Plan<RouteCall>> make_plan(const DeviceContext& device, const Router& router);
std::unique_ptr<Plan<SortCall>> make_plan(const DeviceContext& device, const SortProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_plan(const DeviceContext& device, const MoeGemmProblem& problem);
std::unique_ptr<Plan<MoeCall>> make_plan(const DeviceContext& device, const MoeProblem& problem);
// Null for a layer that gains nothing over the composed one.
std::unique_ptr<Plan<LayerCall>> make_plan(const DeviceContext& device, const LayerProblem& problem);
std::unique_ptr<Plan<GemmCall>> make_transposed_plan(const DeviceContext& device, const GemmProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_transposed_plan(const DeviceContext& device, const MoeGemmProblem& problem);

}  // namespace moeblas::impl::cuda
