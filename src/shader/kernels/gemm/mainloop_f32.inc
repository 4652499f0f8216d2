// gemm.inc's inner loop for f32. It takes the first `runs` runs, or one more.
// A block would be too much code, and too many registers, so it is taken a quad at a time.

FUNCTION void multiply_block(Shared s, uint block, uint runs, uint2 places, IN_OUT(float, sums, kSums)) {
    float dots[kSums];
    UNROLL for (uint i = 0u; i < kSums; ++i) dots[i] = 0.0f;
    ROLLED for (uint part = block * BLOCK_QUADS; part < (block + 1u) * BLOCK_QUADS; ++part) {
        Left lefts[kLefts];
        UNROLL for (uint left = 0u; left < kLefts; ++left) {
            lefts[left] = load_left(s, (team_channel() + left * kFragmentChannels) * kLeftStride, kLeftStride, part);
        }
        // Two runs between branches, so that there are loads to overlap.
        UNROLL for (uint pair = 0u; pair < kRuns; pair += 2u) {
            if (pair == 0u || pair < runs) {
                UNROLL for (uint i = 0u; i < least(2u, kRuns) * kRun; ++i) {
                    uint token = (pair + i / kRun) * kRoundTokens + team_token() + i % kRun;
                    Right right = load_right(s, kRightsAt + token * kRightStride, kRightStride, part);
                    UNROLL for (uint left = 0u; left < kLefts; ++left) {
                        uint index = (pair * kRun + i) * kLefts + left;
                        dots[index] = multiply(lefts[left], right, dots[index]);
                    }
                }
            }
        }
    }
    UNROLL for (uint i = 0u; i < kSums; ++i) sums[i] = fused(dots[i], 1.0f, sums[i]);
}
