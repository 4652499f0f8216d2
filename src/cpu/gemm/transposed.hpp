// The transposed product, y = x * W, on the packed W: the backward pass of a GEMM.
//
// It sums over W's rows. Those lie across a panel's lanes, and each has scales of its own, so the integer tiles, which
// apply a scale after a dot product, do not fit. Instead it is an ordinary product with transpose(W) in f32, whose
// chunks are made in level 1 as they are wanted. A panel of transpose(W) is one step of W, and a chunk of it comes from
// four of W's panels:
//
//          W        step 0   step 1 ...                       transpose(W)     chunk 0
//        panel 0  |        |   a    |                            panel 0   |                 |
//        panel 1  |        |   b    |      decode each,          panel 1   | a'  b'  c'  d'  |
//        panel 2  |        |   c    |      and transpose it
//        panel 3  |        |   d    |
//
// So the scheduler, the tiles and the epilogue are the forward product's, and a layout needs no code here. Many tokens
// are bound by the multiply-adds, and a few by the decoding.
#pragma once

#include "cpu/plans.hpp"

namespace moeblas::impl::cpu {

std::unique_ptr<Plan<GemmCall>> make_transposed_plan(const Context& context, const GemmProblem& problem);
std::unique_ptr<Plan<MoeGemmCall>> make_transposed_plan(const Context& context, const MoeGemmProblem& problem);

}  // namespace moeblas::impl::cpu
