// The five operations, each as a few launches.
#pragma once

#include "shader/runtime/context.hpp"

namespace moeblas::impl::shader {

std::unique_ptr<Plan<GemmCall>> make_plan(Context& context, const GemmProblem& problem);
std::unique_ptr<Plan<RouteCall>> make_plan(Context& context, const Router& router);
std::unique_ptr<Plan<SortCall>> make_plan(Context& context, const SortProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_plan(Context& context, const MoeGemmProblem& problem);
std::unique_ptr<Plan<MoeCall>> make_plan(Context& context, const MoeProblem& problem);

}  // namespace moeblas::impl::shader
