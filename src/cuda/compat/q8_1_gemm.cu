// Q4_0 weights by the caller's Q8_1 planes, on the integer matrix instruction, which gives each block's exact sum.
//
// Tile: 128 channels by 32 tokens, in stages of 8 blocks of 32. A warp has 16 channels.
// Data: a word of eight codes goes straight to the thread that multiplies it. The order within a block is free, so
//   tokens take the weights' order on their way into shared memory, whether that is the planes' or the packed one.
// Bound: by memory for few rows, then by the three float operations that each sum takes for each block.
#include "cuda/compat/params.hpp"
#include "cuda/kernels/dequant/codes.cuh"
#include "cuda/kernels/mainloop/epilogue.cuh"

namespace moeblas::impl::cuda {
namespace {

constexpr int kBlockK = 32, kStageBlocks = kQ81Threads / kQ81BlockM, kGroups = kQ81BlockM / 8;

// Padded against bank conflicts.
struct Tokens {
    alignas(16) uint2 codes[kQ81BlockM][4 * kStageBlocks + 4];  // for each block and lane of a quad
    alignas(16) float2 factors[kStageBlocks][kQ81BlockM + 2];   // the scale, and -8 times the sum
};

// A thread's share of a stage: for each block and each of its two channels.
struct Codes {
    uint32_t words[kStageBlocks][2];
    float scales[kStageBlocks][2];
};

// Lane j of a quad has columns 8j to 8j + 7 of a block.
struct FromPlanes {
    static MOEBLAS_DEVICE uint2 tokens_of(const uint32_t (&x)[8], int j) {
        return {__byte_perm(x[2 * j], x[2 * j + 1], 0x6420), __byte_perm(x[2 * j], x[2 * j + 1], 0x7531)};
    }

    static MOEBLAS_DEVICE void load(const Q81GemmParams& arguments, int expert, int channel, int first, Codes& codes) {
        const int blocks = arguments.params.size_k / kBlockK, size_n = arguments.params.size_n;
        const int64_t line = (int64_t{expert} * blocks + first) * size_n;
        const auto* words =
            reinterpret_cast<const uint32_t*>(arguments.params.weights) + 4 * line + threadIdx.x % 4 * size_n + channel;
        const auto* scales = reinterpret_cast<const __half*>(arguments.scales) + line + channel;
#pragma unroll
        for (int block = 0; block < kStageBlocks; ++block) {
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const bool inside = first + block < blocks && channel + row < size_n;
                codes.words[block][row] = inside ? words[4 * block * size_n + row] : 0;
                codes.scales[block][row] = __half2float(inside ? scales[block * size_n + row] : __half{});
            }
        }
    }
};

constexpr int pair_offset(int pair) {
    const PairBits bits = pair_bits(kUint4Direct, pair);
    return 32 * bits.pieces[0].word + bits.pieces[0].shift + bits.lift;
}

// Lane j has columns 8p + 2j in its word's low half, and the columns after those in the high half. The pairs p = 0 and
// 1 are the low nibbles, and 2 and 3 the high ones.
struct FromPacked {
    static constexpr Layout kLayout = kUint4Direct;
    static_assert(pair_offset(0) == 0 && pair_offset(1) == 8 && pair_offset(2) == 4 && pair_offset(3) == 12);
    static_assert(pair_offset(4) == 32 && pair_offset(5) == 40 && pair_offset(6) == 36 && pair_offset(7) == 44);

    static MOEBLAS_DEVICE uint2 tokens_of(const uint32_t (&x)[8], int j) {
        const uint32_t order = j % 2 == 0 ? 0x5140 : 0x7362;
        return {__byte_perm(x[j / 2], x[2 + j / 2], order), __byte_perm(x[4 + j / 2], x[6 + j / 2], order)};
    }

    static MOEBLAS_DEVICE void load(const Q81GemmParams& arguments, int expert, int channel, int first, Codes& codes) {
        const GemmParams& params = arguments.params;
        const int strip = min(channel / kStripN, params.strips - 1);
        const uint8_t* bytes = find_strip(params, expert, strip / 2, strip % 2);
        const int last = (params.size_k - 1) / kChunkK;
#pragma unroll
        for (int block = 0; block < kStageBlocks; block += 2) {
            const uint8_t* chunk = bytes + Geometry(kLayout).chunk_offset(min((first + block) / 2, last));
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const int slot = channel_slot(channel % kStripN + row);
                Unit<kLayout> unit;
                load_unit(chunk, slot, unit);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const float scale = load_affine<kLayout>(chunk, nullptr, slot, i).scale;
                    codes.words[block + i][row] = unit.words[i];
                    codes.scales[block + i][row] = (first + block + i) * kBlockK < params.size_k ? scale : 0;
                }
            }
        }
    }
};

// A thread brings one block of one row. Blocks past K are zeros.
template <class Weights>
MOEBLAS_DEVICE void stage_tokens(const Q81GemmParams& arguments, int64_t sorted_row, int first, Tokens& tokens) {
    const int row = threadIdx.x / kStageBlocks, block = threadIdx.x % kStageBlocks;
    const int blocks = arguments.params.size_k / kBlockK;
    uint32_t x[8] = {};
    float2 factors{};
    if (sorted_row >= 0 && first + block < blocks) {
        const int64_t index = sorted_row * blocks + first + block;
        const auto* codes = reinterpret_cast<const uint4*>(arguments.in.codes.pointer()) + 2 * index;
        const uint4 both[2] = {codes[0], codes[1]};
        memcpy(x, both, sizeof x);
        factors = {__half2float(reinterpret_cast<const __half*>(arguments.in.scales.pointer())[index]),
                   -8 * __half2float(reinterpret_cast<const __half*>(arguments.in.sums.pointer())[index])};
    }
    __syncthreads();  // the stage before is done with
#pragma unroll
    for (int j = 0; j < 4; ++j) tokens.codes[row][4 * block + j] = Weights::tokens_of(x, j);
    tokens.factors[block][row] = factors;
    __syncthreads();
}

// Sums start at the bits of 1.5 * 2^23, and so end as floats.
MOEBLAS_DEVICE void multiply_group(const Codes& codes, const Tokens& tokens, int group, float* sums) {
    constexpr uint32_t kNibbles = 0x0f0f0f0f;
    const int j = threadIdx.x % 4;
#pragma unroll
    for (int block = 0; block < kStageBlocks; ++block) {
        const uint32_t(&a)[2] = codes.words[block];
        const uint2 b = tokens.codes[8 * group + threadIdx.x % 32 / 4][4 * block + j];
        const auto factors = *reinterpret_cast<const float4*>(&tokens.factors[block][8 * group + 2 * j]);
        uint32_t dots[4];
        asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
            : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
            : "r"(a[0] & kNibbles), "r"(a[1] & kNibbles), "r"(a[0] >> 4 & kNibbles), "r"(a[1] >> 4 & kNibbles),
              "r"(b.x), "r"(b.y), "r"(0x4b400000));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float dot = __uint_as_float(dots[i]) - 0x1.8p23F;
            const float term = i % 2 == 0 ? fmaf(factors.x, dot, factors.y) : fmaf(factors.z, dot, factors.w);
            sums[i] = fmaf(codes.scales[block][i / 2], term, sums[i]);
        }
    }
}

template <class Weights>
__global__ __launch_bounds__(kQ81Threads, kQ81Blocks) void q8_1_gemm(const __grid_constant__ Q81GemmParams arguments) {
    __shared__ FewList unused;
    __shared__ Tokens tokens;
    const GemmParams& params = arguments.params;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const TileScheduler scheduler(params.work, unused, params.schedule);  // an item is a block's channels
    const int warp = threadIdx.x / 32, row = threadIdx.x / kStageBlocks;

    for (int round = 0; round < scheduler.rounds(); ++round) {
        const WorkTile item = scheduler.item(round);
        const MTile& tile = item.tile;
        const int n_tile = item.first_n_tile * kQ81NTiles + warp / 4;
        const OperandChannel place = operand_channel(false, warp % 4, 0);
        const int channel = (2 * n_tile + place.strip) * kStripN + place.channel;
        const int sorted_row = row < tile.m ? arguments.sorted_rows[scheduler.positions()[tile.first + row]] : -1;
        float sums[4 * kGroups] = {};
#pragma unroll 1
        for (int first = 0; first * kBlockK < params.size_k; first += kStageBlocks) {
            Codes codes;
            Weights::load(arguments, tile.expert, channel, first, codes);
            stage_tokens<Weights>(arguments, sorted_row, first, tokens);
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                if (8 * group < tile.m) multiply_group(codes, tokens, group, sums + 4 * group);
            }
        }
        Epilogue(params, tile, scheduler.positions(), n_tile, warp % 4, 1).store(sums);
    }
}

}  // namespace

Kernel<Q81GemmParams> q8_1_kernel(bool packed) { return {packed ? q8_1_gemm<FromPacked> : q8_1_gemm<FromPlanes>}; }

}  // namespace moeblas::impl::cuda
