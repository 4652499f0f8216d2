#pragma once

#include <memory>

#include "backend/device.hpp"
#include "cpu/kernels.hpp"
#include "cpu/runtime/threads.hpp"

namespace moeblas::impl::cpu {

struct Context {
    InstructionSet set;
    int threads;  // for calls that bring no pool
    bool batch_dependent = false;
};

// About five microseconds of preparing: less is not worth another thread.
inline int64_t tokens_per_task(int64_t values_per_token) { return ceil_div(int64_t{16384}, values_per_token); }

// A gemm at alpha = 0: y = bias + beta * y.
void scale_output(const Kernels& isa, const GemmCall& call, int64_t rows, const Team& team);

std::unique_ptr<Plan<GemmCall>> make_plan(const Context& context, const GemmProblem& problem);
std::unique_ptr<Plan<RouteCall>> make_plan(const Context& context, const Router& router);
std::unique_ptr<Plan<SortCall>> make_plan(const Context& context, const SortProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_plan(const Context& context, const MoeGemmProblem& problem);
std::unique_ptr<Plan<MoeCall>> make_plan(const Context& context, const MoeProblem& problem);

}  // namespace moeblas::impl::cpu
