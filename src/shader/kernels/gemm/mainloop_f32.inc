// gemm.inc's main loop for f32: one block of a stage, for one warp. It takes the first `runs` runs, or one more.
//
//     for each quad of the block:   dots[token][channel] += W's quad . X's quad      a lane has its own channels
//     then:                         sums += dots
//
// A whole block would be too much code and too many registers, so it is taken a quad at a time. The block's dots are
// kept apart from the sums since gemv.inc has them so. It is bound by the multiply-adds.

FUNCTION void multiply_block(Shared s, uint block, uint runs, uint2 places, IN_OUT(float, sums, kSums)) {
    float dots[kSums];
    UNROLL for (uint i = 0u; i < kSums; ++i) dots[i] = 0.0f;
    ROLLED for (uint part = block * BLOCK_QUADS; part < (block + 1u) * BLOCK_QUADS; ++part) {
        FragmentW ws[kFragmentsN];
        UNROLL for (uint n = 0u; n < kFragmentsN; ++n) {
            ws[n] = load_w(s, (warp_channel() + n * kFragmentN) * kStrideW, kStrideW, part);
        }
        // Two runs between branches, so that there are loads to overlap.
        UNROLL for (uint pair = 0u; pair < kRuns; pair += 2u) {
            if (pair == 0u || pair < runs) {
                UNROLL for (uint i = 0u; i < least(2u, kRuns) * kRun; ++i) {
                    uint token = (pair + i / kRun) * kRoundTokens + warp_token() + i % kRun;
                    FragmentX x = load_x(s, kXAt + token * kStrideX, kStrideX, part);
                    UNROLL for (uint n = 0u; n < kFragmentsN; ++n) {
                        uint index = (pair * kRun + i) * kFragmentsN + n;
                        dots[index] = multiply(ws[n], x, dots[index]);
                    }
                }
            }
        }
    }
    UNROLL for (uint i = 0u; i < kSums; ++i) sums[i] = fused(dots[i], 1.0f, sums[i]);
}
