// route and sort.
#pragma once

#include "backend/calls.hpp"
#include "cpu/runtime/threads.hpp"

namespace moeblas::impl::cpu {

void route(const Router& router, const RouteCall& call, const Team& team);

// On the calling thread: a few nanoseconds a pair is less than a barrier costs at the sizes that matter.
void sort_pairs(const ExpertIds& ids, int64_t tokens, const SortProblem& problem, int32_t* offsets, int32_t* positions);

}  // namespace moeblas::impl::cpu
