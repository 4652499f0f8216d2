// The pipelined GEMM for `fp8` precision, on Hopper. Compiled for sm_90a alone.
//
// Tile: as in mainloop/gemm.cuh. A stage is four instructions, each 32 deep.
// Data: E4M3 weights go to the instruction as they are, and 4-bit codes less their zero point are E4M3 numbers exactly.
//   A stage is one group, whose scale cannot go into the operand, and there are no registers for a second set of sums.
//   So the sums are kept in units of the current scale, and are converted between stages.
// Bound: by memory up to about 128 rows an expert, then by L2.
#include "cuda/kernels/sm90/wgmma.cuh"

#define MOEBLAS_TYPES "k32.f32.e4m3.e4m3"
#define MOEBLAS_FLAGS ", 1, 1, 1;"

namespace moeblas::impl::cuda {
namespace {

// Register `Index` of a unit's four. A byte below 17 is that many times 2^-9, and the sign comes out reversed.
template <Layout L, int Index>
MOEBLAS_DEVICE uint32_t fp8_operand(const Unit<L>& unit, uint32_t zeros) {
    if constexpr (L.codes == Codes::kE4m3) {
        return unit.words[Index];
    } else {
        const uint32_t codes = unit.words[Index / 2] >> Index % 2 * 4 & 0x0f0f0f0f;
        return __vabsdiffu4(codes, zeros) | ((codes + (0x80808080 - zeros)) & 0x80808080);
    }
}

// The unit in which one channel's sums are kept.
struct RunningScale {
    float current = 0, largest = 0;

    // A group so faint adds nothing that f32 could hold, and sums in its units might overflow.
    MOEBLAS_DEVICE bool ignores(float scale) const { return fabsf(scale) <= largest * 0x1p-60F; }

    // Returns what to multiply the sums by.
    MOEBLAS_DEVICE float change_to(float scale) {
        if (ignores(scale)) return 1;
        const float ratio = __fdividef(current, scale);
        current = scale;
        largest = fmaxf(largest, fabsf(scale));
        return ratio;
    }
};

struct Fp8 : Warpgroups<1> {
    static constexpr int kNarrowM = 32;

    template <Layout L, int Count>
    static MOEBLAS_DEVICE float multiply_item(const GemmParams& params, const TileScheduler& scheduler,
                                              const MTile& tile, const ThreadChannels& channels, Pipeline& pipeline,
                                              float (&fragments)[1][Count]) {
        float(&sums)[Count] = fragments[0];
        // Lanes fetch the tokens' scales side by side, long before they are needed.
        float token_scales[Count / 16];
#pragma unroll
        for (int i = 0; i < Count / 16; ++i) {
            const int row = min(32 * i + static_cast<int>(threadIdx.x % 32), tile.m - 1);
            const int position = position_of(scheduler.positions(), tile.first + row);
            token_scales[i] = params.size_k > 0 ? params.in_scales[params.pairs_per_input_row.quotient(position)] : 0;
        }
        RunningScale scales[2];
#pragma unroll 1
        for (int k = 0; k < params.size_k; k += kStageK, pipeline.advance()) {
            pipeline.wait_full();
            multiply_stage(Stage<L>(shared_pointer(pipeline.strips()), channels, false), pipeline.tokens(), tile.m,
                           scales, sums);
            pipeline.release();
        }
        constexpr float kGain = L.codes == Codes::kE4m3 ? 1 : -0x1p9F;
        unroll<Count>([&](int i) {
            const float of_token =
                __shfl_sync(kAllLanes, token_scales[i / 16], i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
            sums[i] = sums[i] * (scales[i / 2 % 2].current * kGain) * of_token;
        });
        return 1;
    }

private:
    template <Layout L, int Count>
    static MOEBLAS_DEVICE void multiply_stage(const Stage<L>& stage, uint32_t tokens, int rows,
                                              RunningScale (&scales)[2], float (&sums)[Count]) {
        const Affine affines[2] = {stage.affine(0, 0, 0), stage.affine(1, 0, 0)};
        uint32_t a[4][4];
        unroll<kStageChunks>([&](auto chunk) {
            Unit<L> units[2];
            stage.load(chunk, units);
            unroll<8>([&](auto i) {
                a[2 * chunk + i / 4][i % 4] = fp8_operand<L, i / 2>(units[i % 2], affines[i % 2].zero * 0x01010101);
            });
        });
        const bool ignored[2] = {scales[0].ignores(affines[0].scale), scales[1].ignores(affines[1].scale)};
        if (__builtin_expect(__any_sync(kAllLanes, ignored[0] || ignored[1]), false)) {
            unroll<16>([&](auto i) {
                if (ignored[i % 2]) a[i / 4][i % 4] = 0;
            });
        }
        const float ratios[2] = {scales[0].change_to(affines[0].scale), scales[1].change_to(affines[1].scale)};
        unroll<Count>([&](int i) { sums[i] *= ratios[i / 2 % 2]; });
        uint64_t b = descriptor(tokens);
        int width = (rows - 1 - (2 * Count == kBlockM ? kNarrowM : 0)) >> 3;
        if constexpr (2 * Count == kBlockM) {
            asm volatile(MOEBLAS_CHUNK(MOEBLAS_FROM_40) : MOEBLAS_INPUTS, MOEBLAS_48(0), MOEBLAS_16(48));
        } else {
            asm volatile(MOEBLAS_CHUNK(MOEBLAS_TO_32) : MOEBLAS_INPUTS, MOEBLAS_16(0));
        }
        drain<0>(sums);
    }
};

}  // namespace

Kernel<GemmParams> fp8_kernel(const Layout& layout) {
    if (layout == kE4m3Direct) return {pipelined_gemm<Fp8, layout_index(kE4m3Direct)>};
    if (layout == kUint4ZeroPoint128) return {pipelined_gemm<Fp8, layout_index(kUint4ZeroPoint128)>};
    return {};
}

}  // namespace moeblas::impl::cuda
