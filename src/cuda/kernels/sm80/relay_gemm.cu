// Dense GEMMs in `bf16` precision that have few tokens, and too few N tiles to fill the card. Up to three that share an
// input run in one launch, whatever their layouts.
//
// Splitting K would use more SMs, but it would change the order of the sums, and with it a token's bits. So only the
// loading and the dequantizing are split. A block's warps take the stages in turn, and hand the sums on like a baton:
//
//     warp 0    | dequantize 0 | MMA |                 | dequantize 3 | MMA |
//     warp 1    | dequantize 1 |     | MMA |                 | dequantize 4 | MMA |
//     warp 2    | dequantize 2 |           | MMA |                 | dequantize 5 | MMA |
//
// Tile: a strip of 32 channels by 8 tokens. A warp multiplies both of its halves, as two chains that interleave.
// Data: each warp copies its stages into a ring of its own, from before the kernel in front has ended, and their tokens
//   into a buffer, a turn ahead. The baton passes through shared memory, by a barrier for each warp.
// Bound: by the latency of the MMAs, which follow one another along K, and of one handover for every eight.
#include "cuda/kernels/sm80/mma.cuh"

namespace moeblas::impl::cuda {
namespace {

constexpr int kFragments = kStripN / 16;
using Operands = uint32_t[kFragments][kStageChunks][4][4];
using Tokens = uint32_t[kStageK / 8];
using Sums = float[kFragments][4];

MOEBLAS_DEVICE int lane() { return threadIdx.x % 32; }

// One warp's stages of one strip.
class Ring {
public:
    MOEBLAS_DEVICE Ring(const RelayGemm& gemm, int strip, int warp, uint64_t* barriers)
        : gemm_(gemm),
          weights_(gemm.params.weights + strip * gemm.params.strip_bytes),
          first_slot_(shared_address(stage_memory) + warp * gemm.params.stages * gemm.params.stage_bytes),
          barriers_(shared_address(barriers)) {
        if (lane() < gemm.params.stages) barrier_init(barriers_ + 8 * lane(), kArrivals);
        fence_async_proxy();
        __syncwarp();
    }

    MOEBLAS_DEVICE void fill(int slot, int stage) const {
        const GemmParams& params = gemm_.params;
        if (stage * kStageK >= params.size_k) return;
        const uint8_t* from = weights_ + int64_t{stage} * params.stage_bytes - (stage + 1) / 2 * gemm_.overlap_bytes;
        const int bytes = stage * kStageK + kChunkK < params.size_k ? params.stage_bytes : gemm_.half_stage_bytes;
#if __CUDA_ARCH__ >= 900
        if (lane() == 0) TmaCopy::copy_strip(address(slot), from, bytes, gridDim.y == 1, barriers_ + 8 * slot);
#else
        for (int at = 16 * lane(); at < bytes; at += 16 * 32) copy_async(address(slot) + at, from + at);
        barrier_arrive_after_copies(barriers_ + 8 * slot);
#endif
    }

    MOEBLAS_DEVICE const uint8_t* wait() const {
        barrier_wait(barriers_ + 8 * slot_, parity_);
        return shared_pointer(address(slot_));
    }

    // Gives the current slot, which all lanes must have read, to a later stage.
    MOEBLAS_DEVICE void advance(int stage) {
        fill(slot_, stage);
        if (++slot_ == gemm_.params.stages) slot_ = 0, parity_ ^= 1;
    }

private:
#if __CUDA_ARCH__ >= 900
    static constexpr int kArrivals = 1;
#else
    static constexpr int kArrivals = 32;
#endif

    MOEBLAS_DEVICE uint32_t address(int slot) const { return first_slot_ + slot * gemm_.params.stage_bytes; }

    const RelayGemm& gemm_;
    const uint8_t* weights_;
    uint32_t first_slot_, barriers_;
    int slot_ = 0;
    uint32_t parity_ = 0;
};

template <Layout L>
MOEBLAS_DEVICE void prepare(LayoutTag<L>, const GemmParams& params, uint32_t codebook, float& gain) {
    constexpr float kGain = sum_gain(L), kExtremeGain = sum_gain(L, true);
    gain = can_be_extreme(L) && params.extreme ? kExtremeGain : kGain;
    if constexpr (L.codes == Codes::kGrid)
        copy_codebook<L, has_wide_codebook(L)>(params.codebook, codebook, 0), __syncthreads();
}

template <Layout L>
MOEBLAS_DEVICE void dequantize_stage(LayoutTag<L>, const GemmParams& params, const uint8_t* stage, int k,
                                     const uint8_t* codebook, Operands& operands) {
    unroll<kFragments>([&](int fragment) {
        ThreadChannels channels{.extreme = can_be_extreme(L) && params.extreme, .codebook = codebook};
        unroll<2>([&](int row) { channels.slot[row] = channel_slot(operand_channel(false, fragment, row).channel); });
        if constexpr (has_wide_codebook(L)) find_lookups(channels);
        const Bf16Decoder<L> decoder(stage, channels, k & kStageK, k + kChunkK < params.size_k);
        unroll<kStageChunks>([&](auto chunk) {
            Unit<L> units[2];
            decoder.load(chunk, units);
            decoder.template dequantize<chunk>(units, operands[fragment][chunk]);
        });
    });
}

// One stage of the tile's tokens, as the caller has them, in a warp's own shared memory. K is a multiple of 8, and past
// it tokens are zeros: a NaN would survive the padding's weights.
class TokenBuffer {
public:
    MOEBLAS_DEVICE TokenBuffer(const GemmParams& params, const MTile& tile, uint32_t address)
        : params_(params), tile_(tile), address_(address) {}

    MOEBLAS_DEVICE void fill(int k) const {
        const int column = k + lane() * (is_f32() ? 4 : 8);
        if (k >= params_.size_k || column >= k + kStageK) return;
        const std::byte* from = params_.in + int64_t{tile_.first} * params_.in_row_bytes + k * (is_f32() ? 4 : 2);
#pragma unroll 1
        for (int row = 0; row < tile_.m; ++row, from += params_.in_row_bytes)
            copy_async(address_ + row * pitch() + 16 * lane(), from + 16 * lane(), column < params_.size_k ? 16 : 0);
    }

    // A quad has one token. Those past the tile's end repeat its last, and are never stored.
    MOEBLAS_DEVICE void read(Tokens& to) const {
        wait_for_copies();
        __syncwarp();
        const uint8_t* row = shared_pointer(address_ + min(lane() / 4, tile_.m - 1) * pitch());
        if (is_f32()) {
            unroll<kStageK / 8>([&](int i) {
                const float2 pair = reinterpret_cast<const float2*>(row)[4 * i + lane() % 4];
                to[i] = narrow_pair(Element::kBf16, pair.x, pair.y);
            });
        } else {
            unroll<kStageK / 8>([&](int i) { to[i] = reinterpret_cast<const uint32_t*>(row)[4 * i + lane() % 4]; });
        }
        // Or the compiler would put this work off until the baton is here.
        unroll<kStageK / 8>([&](int i) { asm volatile("" : "+r"(to[i])); });
        __syncwarp();
    }

private:
    MOEBLAS_DEVICE bool is_f32() const { return params_.in_form == InputForm::kF32; }
    MOEBLAS_DEVICE int pitch() const { return relay_token_pitch(params_.in_form); }

    const GemmParams& params_;
    MTile tile_;
    uint32_t address_;
};

struct Baton {
    float4 sums[kFragments][32];

    MOEBLAS_DEVICE void give(int warp, const Sums& from) {
        unroll<kFragments>([&](int fragment) { sums[fragment][lane()] = bits_as<float4>(from[fragment]); });
        asm volatile("bar.arrive %0, 64;" ::"r"(1 + warp) : "memory");
    }
    MOEBLAS_DEVICE void take(int warp, Sums& to) const {
        asm volatile("bar.sync %0, 64;" ::"r"(1 + warp) : "memory");
        unroll<kFragments>([&](int fragment) { memcpy(to[fragment], &sums[fragment][lane()], sizeof(float4)); });
    }
};

__global__ __launch_bounds__(32 * kRelayWarps, 2) void relay_gemm(const __grid_constant__ Relay relay) {
    __shared__ uint64_t barriers[kRelayWarps][kMaxStages];
    __shared__ Baton baton;
    int index = 0, strip = blockIdx.x;
    while (strip >= relay.gemms[index].params.strips) strip -= relay.gemms[index++].params.strips;
    const RelayGemm& gemm = relay.gemms[index];
    const GemmParams& params = gemm.params;
    const GemmParams& common = relay.gemms[0].params;  // at a fixed place, which saves a load for each use
    const int warp = uniform(threadIdx.x / 32);

    Ring ring(gemm, strip, warp, barriers[warp]);
    for (int slot = 0; slot < params.stages; ++slot) ring.fill(slot, warp + slot * kRelayWarps);
    const uint32_t codebook = shared_address(stage_memory) + kRelayWarps * params.stages * params.stage_bytes;
    float gain = 0;
    with_layout(params.layout, [&](auto layout) { prepare(layout, params, codebook, gain); });

    const int first_token = blockIdx.y * kFewTokens;
    const MTile tile{0, first_token, min(common.work.pairs - first_token, kFewTokens)};
    const TokenBuffer buffer(common, tile, codebook + gemm.codebook_bytes + warp * relay.token_bytes);
    const int stages = ceil_div(common.size_k, kStageK);
    const auto pass_kernel_in_front = [] {
        wait_for_previous_kernel();
        let_next_kernel_start();
    };
    Sums sums = {};
    int stage = warp;
#pragma unroll 1
    for (; stage < stages; stage += kRelayWarps) {
        const int k = stage * kStageK;
        const uint8_t* weights = ring.wait();
        Operands operands;
        with_layout(params.layout, [&](auto layout) {
            dequantize_stage(layout, params, weights, k, shared_pointer(codebook), operands);
        });
        if (stage == warp) pass_kernel_in_front(), buffer.fill(k);
        Tokens tokens;
        buffer.read(tokens);
        if (stage > 0) baton.take(warp, sums);
        unroll<kStageK / 16>([&](int step) {
            unroll<kFragments>([&](int fragment) {
                mma(sums[fragment], operands[fragment][step / 4][step % 4], tokens[2 * step], tokens[2 * step + 1]);
            });
        });
        baton.give((warp + 1) % kRelayWarps, sums);
        buffer.fill(k + kRelayWarps * kStageK);
        ring.advance(stage + params.stages * kRelayWarps);
    }
    // The next in turn stores the result, so that it can get ready meanwhile.
    if (stage != stages) return;
    if (stage == warp) pass_kernel_in_front();
    const auto epilogue = [&](int fragment) {
        Epilogue made(params, tile, nullptr, strip / 2, strip % 2 * kFragments + fragment, gain);
        made.pin();
        return made;
    };
    const Epilogue epilogues[kFragments] = {epilogue(0), epilogue(1)};
    baton.take(warp, sums);
    unroll<kFragments>([&](int fragment) { epilogues[fragment].store(sums[fragment]); });
}

}  // namespace

Kernel<Relay> relay_kernel() { return {relay_gemm}; }

}  // namespace moeblas::impl::cuda
