// The five operations as chains of launches. The card must outlive a plan.
#pragma once

#include "backend/device.hpp"
#include "cuda/card.hpp"

namespace moeblas::impl::cuda {

std::unique_ptr<Plan<GemmCall>> make_plan(const Card& card, const GemmProblem& problem);
std::unique_ptr<Plan<RouteCall>> make_plan(const Card& card, const Router& router);
std::unique_ptr<Plan<SortCall>> make_plan(const Card& card, const SortProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_plan(const Card& card, const MoeGemmProblem& problem);
std::unique_ptr<Plan<MoeCall>> make_plan(const Card& card, const MoeProblem& problem);

}  // namespace moeblas::impl::cuda
