#pragma once

#include <memory>

#include "backend/device.hpp"
#include "cpu/kernels.hpp"

namespace moeblas::impl::cpu {

struct Engine {
    InstructionSet set;
    int threads;  // of OpenMP, for calls that bring no pool
};

std::unique_ptr<Plan<GemmCall>> make_plan(const Engine& engine, const GemmProblem& problem);
std::unique_ptr<Plan<RouteCall>> make_plan(const Engine& engine, const Router& router);
std::unique_ptr<Plan<SortCall>> make_plan(const Engine& engine, const SortProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_plan(const Engine& engine, const MoeGemmProblem& problem);
std::unique_ptr<Plan<MoeCall>> make_plan(const Engine& engine, const MoeProblem& problem);

}  // namespace moeblas::impl::cpu
