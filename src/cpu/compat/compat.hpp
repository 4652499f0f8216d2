#pragma once

#include "backend/compat.hpp"
#include "cpu/plans.hpp"

namespace moeblas::impl::cpu {

std::unique_ptr<CompatKernels> make_compat_kernels(const Context& context);
std::unique_ptr<Plan<InPlaceCall>> make_plan(const Context& context, const InPlaceProblem& problem);

}  // namespace moeblas::impl::cpu
