#pragma once

#include "backend/compat/kernels.hpp"
#include "cpu/plans.hpp"

namespace moeblas::impl::cpu {

std::unique_ptr<CompatKernels> make_compat_kernels(const Context& context);
std::unique_ptr<Plan<StridedGemmCall>> make_plan(const Context& context, const StridedGemmProblem& problem);

}  // namespace moeblas::impl::cpu
