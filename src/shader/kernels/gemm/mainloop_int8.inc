// gemm.inc's main loop for int8: one block of a stage, for one warp.
//
// Weights and activations each have a scale for every block, so an integer dot cannot run on along K. Each fragment's
// dots start afresh, and are scaled into f32 sums:
//
//                 a run of X   the next ...
//               +------------+------------+
//     W, n = 0  |  dots      |            |      sums += (dot * x.scale) * w.scale
//     W, n = 1  |            |            |      sums -= (x's sum) * w.minimum, where there are minimums
//               +------------+------------+
//
// W's fragments and scales are loaded once and stay in registers for all runs. Those two multiply-adds for each dot,
// and the loads of their scales, bound the loop well below the rate of the matrix instructions.

#if defined(GIVEN_SUMS)
#define FIRST_DOTS START_DOTS(to_int(kFirstDot))
#elif defined(MATRIX_MMA)
// An integer dot that starts at the bits of 1.5 * 2^23 is, as a float, that number plus the dot. One multiply-add then
// both converts and scales it.
#define FIRST_DOTS START_DOTS(kFusesExactly != 0u ? 0x4b400000 : 0)
FUNCTION float scale_dot(int sum, float scale) {
    return kFusesExactly != 0u ? fused(as_float(to_uint(sum)), scale, -12582912.0f * scale) : to_float(sum) * scale;
}
#else
#define FIRST_DOTS START_DOTS(0)
FUNCTION float scale_dot(int sum, float scale) { return to_float(sum) * scale; }
#endif

VALUE(kPartsW, kFragmentsN * kParts)
VALUE(kScalesW, kFragmentsN * kElements)

// One of the `count` scales of a lane, which start `place` words into `quad`.
FUNCTION float lane_scale(Shared s, uint quad, uint place, uint count, uint index) {
    if (count % 4u != 0u) return load_from_quads(s, quad, place + index);
    float4 four = as_floats(load_quad(s, quad + place / 4u + index / 4u));
    return index % 4u == 0u ? four.x : index % 4u == 1u ? four.y : index % 4u == 2u ? four.z : four.w;
}

// These take the channel or token of a lane's element, counted from the lane's own.
FUNCTION float channel_scale(Shared s, uint quad, uint2 places, uint channel) {
    uint count = kWarpN >> count_bits(to_uint(kLaneChannelBits));
    return lane_scale(s, quad, places.x, count, channel_place(channel));
}
FUNCTION float token_scale(Shared s, uint quad, uint2 places, uint token) {
    uint count = kRunTokens >> count_bits(to_uint(kLaneTokenBits));
    return lane_scale(s, quad, places.y, count, token_place(token));
}

FUNCTION void multiply_run(Shared s, uint block, uint group, uint turn, uint2 places,
                           IN_OUT(FragmentW, ws, kPartsW), IN_OUT(float, scales, kScalesW),
                           IN_OUT(float, minimums, kScalesW), IN_OUT(float, sums, kSums)) {
    uint first = turn * kRoundTokens;
    uint scales_at = kTokenScalesAt + block * kTokenQuads + first / 4u;
    uint sums_at = kTokenSumsAt + (block * kGroups + group) * kTokenQuads + first / 4u;
    UNROLL for (uint m = 0u; m < kRun; ++m) {
        uint at = kXAt + (first + warp_token() + m * kFragmentM) * kStrideX + block * BLOCK_QUADS;
        FragmentX xs[kParts];
        UNROLL for (uint part = 0u; part < kParts; ++part) {
            xs[part] = load_x(s, at + (1u - kPadded) * group * kGroupQuads, kStrideX, part);
        }
        float token_scales[kElements];
        float token_sums[kElements];
        UNROLL for (uint i = 0u; i < kElements; ++i) {
            uint token = m * kFragmentM + element_token(i);
            token_scales[i] = token_scale(s, scales_at, places, token);
            if (kMinimums != 0u) token_sums[i] = token_scale(s, sums_at, places, token);
        }
        UNROLL for (uint n = 0u; n < kFragmentsN; ++n) {
            Dots dots = FIRST_DOTS;
            UNROLL for (uint part = 0u; part < kParts; ++part) {
                dots = multiply(ws[n * kParts + part], xs[part], dots);
            }
            UNROLL for (uint i = 0u; i < kElements; ++i) {
                uint index = ((turn * kRun + m) * kFragmentsN + n) * kElements + i;
                uint own = n * kElements + i;
#ifdef GIVEN_SUMS
                float scaled = fused(dot_value(DOT_AT(dots, i)), token_scales[i], token_sums[i]);
#else
                float scaled = scale_dot(DOT_AT(dots, i), token_scales[i]);
#endif
                sums[index] = fused(scaled, scales[own], sums[index]);
                if (kOwnMinimums != 0u) sums[index] = fused(token_sums[i], minimums[own], sums[index]);
            }
        }
    }
}

// A warp has four runs at most. They are spelled out, since NVIDIA's Vulkan compiler leaves such a loop rolled.
// `runs` has a bit for each that is wanted.
FUNCTION void multiply_group(Shared s, uint block, uint group, uint runs, uint2 places, IN_OUT(float, sums, kSums)) {
    uint quad = (block * kGroups + group) * kChannelQuads;
    FragmentW ws[kPartsW];
    float scales[kScalesW];
    float minimums[kScalesW];
    UNROLL for (uint n = 0u; n < kFragmentsN; ++n) {
        uint at = (warp_channel() + n * kFragmentN) * kStrideW + block * (BLOCK_QUADS + kPadded);
        UNROLL for (uint part = 0u; part < kParts; ++part) {
            ws[n * kParts + part] = load_w(s, at + group * kGroupQuads, kStrideW, part);
        }
        UNROLL for (uint i = 0u; i < kElements; ++i) {
            uint channel = n * kFragmentN + element_channel(i);
            uint own = n * kElements + i;
            scales[own] = channel_scale(s, kChannelScalesAt + quad, places, channel);
            minimums[own] = kOwnMinimums != 0u ? channel_scale(s, kChannelMinimumsAt + quad, places, channel) : 0.0f;
        }
    }
    if ((runs & 1u) != 0u) multiply_run(s, block, group, 0u, places, ws, scales, minimums, sums);
    if (kRuns > 1u && (runs & 2u) != 0u) multiply_run(s, block, group, 1u, places, ws, scales, minimums, sums);
    if (kRuns > 2u && (runs & 4u) != 0u) multiply_run(s, block, group, 2u, places, ws, scales, minimums, sums);
    if (kRuns > 3u && (runs & 8u) != 0u) multiply_run(s, block, group, 3u, places, ws, scales, minimums, sums);
}

FUNCTION void multiply_some(Shared s, uint block, uint runs, uint2 places, IN_OUT(float, sums, kSums)) {
    multiply_group(s, block, 0u, runs, places, sums);
    if (kGroups == 2u) multiply_group(s, block, 1u, runs, places, sums);
}

// It takes the first `runs` runs.
FUNCTION void multiply_block(Shared s, uint block, uint runs, uint2 places, IN_OUT(float, sums, kSums)) {
    multiply_some(s, block, (1u << runs) - 1u, places, sums);
}
