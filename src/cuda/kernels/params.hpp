// The kernels and their arguments. The .cu files hold nothing but device code; launching is the host code's job.
//
// Every kernel may start before the one in front of it has finished (programmatic dependent launch), and waits for it
// before it touches anything that the caller or another kernel writes. The exceptions are marked `settled`: a GEMM
// lets its successor start only after its own wait, so whatever it could read, later kernels may read at once.
#pragma once

#include <bit>
#include <cstdint>

#include "backend/operands.hpp"
#include "cuda/pack/packed.hpp"

namespace moeblas::impl::cuda {

template <class Arguments>
struct Kernel {
    void (*entry)(Arguments);
};

// A build may leave layouts out, as a bit mask over kLayouts.
#ifndef MOEBLAS_CUDA_LAYOUTS
#define MOEBLAS_CUDA_LAYOUTS UINT64_MAX
#endif
constexpr bool is_built(size_t layout) { return (uint64_t{MOEBLAS_CUDA_LAYOUTS} >> layout & 1) != 0; }

// Division of numbers below 2^31 as a multiplication. A real one takes a thread some 150 cycles, which shows when a
// whole layer takes 15 microseconds.
class Divisor {
public:
    constexpr Divisor(int64_t value = 1)  // NOLINT(google-explicit-constructor): it stands for its value
        : value_(static_cast<uint32_t>(value)),
          shift_(31 + std::bit_width(value_ - 1)),
          multiplier_(static_cast<uint32_t>((uint64_t{1} << shift_) / value_ + 1)) {}

    constexpr int32_t value() const { return static_cast<int32_t>(value_); }
    constexpr uint32_t quotient(uint32_t of) const {
        return static_cast<uint32_t>(uint64_t{of} * multiplier_ >> shift_);
    }
    constexpr uint32_t remainder(uint32_t of) const { return of - quotient(of) * value_; }

private:
    uint32_t value_, shift_, multiplier_;
};

// ---- Work lists

// Consecutive sorted pairs of one expert.
struct alignas(16) MTile {
    int32_t expert, first, m;
    int32_t alone;  // the expert's only tile, so its weights are read once
};

// The tiles, widest first.
struct TileList {
    MTile* tiles;
    int32_t* count;
    Divisor block_m;  // a multiple of 8
};

// So few pairs need no sorting kernel: every block of a GEMM sorts them for itself, with a thread for each.
inline constexpr int kFewPairs = 128;

struct Work {
    enum Source : uint8_t { kDense, kFew, kListed };
    Source source;
    bool settled;
    int32_t pairs, experts;
    Divisor top_k;
    ExpertIds ids;             // kFew
    const int32_t* positions;  // kListed
    TileList list;             // kListed; the others use only block_m
};

// ---- Routing

inline constexpr int kRouterParts = 4;

struct Route {
    Router router;
    int32_t tokens;
    View logits, selection_bias, expert_scale, ids, weights;
    TokenExperts lookup;  // only with f32 logits that are not in parts
    Divisor group_size;
    bool in_parts;      // the logits are RouterGemm::parts. Only then are the next two given
    View logit_bias;    // optional
    View gate_weights;  // out, optional: f32 [T][1], the sigmoid of the column after the experts'
};
constexpr int route_shared_words(const Router& router) { return 2 * (router.experts + router.groups) + router.top_k; }

// ---- Rows of int8

inline constexpr int kInt8Block = 32;
inline constexpr int kPlaneBytes = 4 * kStageK / kInt8Block;  // an f32 for each block of a stage

// One stage of one token, as scale * codes. A row is its stages' records, and then as many for their residuals. Those
// are written only for a block with outliers, which says so by a negative scale. It has its sums there too, in full.
struct alignas(16) TokenRecord {
    static constexpr float kSumGain = 1.0F / kInt8Block;  // so that no sum overflows

    int8_t codes[kStageK];
    float scales[4];
    // Of a block's values and of each 16, for weights with a minimum. Outside residuals, they are split_bf16's bits.
    float sums[4], half_sums[2][4];
};

constexpr bool has_int8_levels(const Layout& layout) {
    return !layout.is_float() && layout.codes != Codes::kE4m3 && !layout.has_wide_levels();
}
constexpr int groups_of_block(const Layout& layout) { return ceil_div(kInt8Block, layout.group); }
// What a GEMM needs of a record beside its codes: the scales, and perhaps the sums of its groups.
constexpr int token_planes(const Layout& layout) { return 1 + (layout.has_minimum() ? groups_of_block(layout) : 0); }

// ---- GEMMs

// out[position] = activation(gate, alpha * scale * input weight * sum + bias) + beta * out[position]
struct EpilogueParams {
    View out;
    View bias, gate_bias;
    const float *scales, *gate_scales;  // by expert; may be null
    View input_weights;                 // [T][R]
    View gate_values;                   // f32, by position: the gate, where an earlier pass has computed it
    Activation activation;
    float alpha, beta;
    bool common;  // fits the unrolled epilogue
};

// What a stage of an item takes, in any unit: the first, and the others for each row, N tile, and both.
struct StageTimes {
    float fixed, row, n_tile, n_tile_row;
};

// How a tile's N tiles are dealt out. An N tile is two strips, and one warpgroup's share.
struct TileSchedule {
    int32_t n_tiles;  // an item
    Divisor blocks;   // items a tile
    Divisor grid;
    int32_t dealt_n_tiles;  // all of a tile's, if they are dealt by cost, and otherwise 0
    StageTimes times;
};
inline constexpr int kMostDealtTiles = 32;  // with more, or more than there are blocks, rounds even out by themselves

// What the next GEMM will read first. A block that has issued its last copy asks L2 for it, so that memory stays
// busy while one kernel ends and the next starts.
struct Lookahead {
    const uint8_t* weights;
    int64_t strip_bytes;
    int32_t strips;
    int32_t bytes;  // of each strip; 0 for none
    TileSchedule schedule;
};

// Memory would be idle until the routing is known. So where most experts will be chosen, L2 fetches the start of each
// strip of them all, which shortens every work tile alike.
struct Warming {
    int32_t strips;  // of all experts; 0 for none
    int32_t bytes;   // of each
};

enum class InputForm : uint8_t {
    kReady,
    kF32,      // K is a multiple of 4
    kPending,  // the GEMM in front hands it over; K is a multiple of 8
};

struct GemmParams {
    const uint8_t* weights;
    const uint8_t* gate;  // same layout and shape; may be null
    int64_t strip_bytes;
    int32_t strips, size_n, size_k;
    int32_t layout;           // in kLayouts
    bool extreme;             // see ScaleRange
    const uint8_t* codebook;  // of a grid
    const std::byte* in;      // bf16, or what the kernel says; rows are 16-byte aligned
    uint32_t in_row_bytes;
    const float* in_scales;  // by row, for E4M3
    // For MXFP4 in fp8 precision: ScaleRange::most of the gate or else the weights, and of the weights.
    int32_t top_scales[2];
    Divisor pairs_per_input_row;
    Work work;
    EpilogueParams epilogue;
    TileSchedule schedule;
    // For the pipelined GEMM alone.
    int32_t stages, stage_bytes;
    Lookahead next;
    int32_t part_k;      // of each block along y: see split_k.cuh. With one such block it is size_k
    bool input_settled;  // nothing that it reads needs the kernel in front, so it waits for that only to end
    Warming warm;
    const int64_t* places;  // optional: each expert's offset in bytes, for weights that lie in a cache's slots
    // For bf16 precision and at most kFewTokens.
    InputForm in_form;
    bool hands_over;  // its output: see handover.cuh
    Route route;      // with no tokens unless each block chooses the experts for itself, from logits in parts

    constexpr int32_t total_n_tiles() const { return gate != nullptr ? strips : ceil_div(strips, 2); }
};

inline constexpr int kMaxNTiles = 4;
inline constexpr int kMaxStages = 16;
inline constexpr int kSharedStorageBytes = 4096;  // shared memory beside the stages
inline constexpr int kWgmmaBlockM = 128;
inline constexpr int kWgmmaNarrowM = 96;  // up to here, there are registers to overlap decoding and multiplying
inline constexpr int kFp8BlockM = 192, kFp8NTiles = 3;
inline constexpr int kMmaBlockM = 64;
inline constexpr int kInt8Fragments = 2;  // of 16 channels, for each warp of the int8 kernel for wide tiles
inline constexpr int kSmallM = 16;
inline constexpr int kFewTokens = 8;
inline constexpr int kSharingThreads = 384;     // two such blocks of the kernel for small M fit one SM
inline constexpr int kMostInlineExperts = 256;  // of GemmParams::route
inline constexpr int kTf32BlockM = 32;
inline constexpr int kTf32Threads = 256;

// The wgmma and FP8 ones exist only in builds that define MOEBLAS_WITH_WGMMA.
Kernel<GemmParams> wgmma_kernel(const Layout& layout);
Kernel<GemmParams> mma_kernel(const Layout& layout);
Kernel<GemmParams> wgmma_small_m_kernel(const Layout& layout);
Kernel<GemmParams> mma_small_m_kernel(const Layout& layout);
Kernel<GemmParams> fp8_kernel(const Layout& layout);   // null for most layouts
Kernel<GemmParams> int8_kernel(const Layout& layout);  // these two for a layout that has_int8_levels
Kernel<GemmParams> int8_small_m_kernel(const Layout& layout);
Kernel<GemmParams> split_tf32_kernel();

// See sm80/relay_gemm.cu.
struct RelayGemm {
    GemmParams params;         // `stages` are each warp's, and `stage_bytes` one strip's
    int32_t overlap_bytes;     // of an even stage with the next
    int32_t half_stage_bytes;  // of a last stage with one chunk
    int32_t codebook_bytes;
};
struct Relay {
    static constexpr size_t kMostGemms = 3;
    RelayGemm gemms[kMostGemms];
    int32_t token_bytes;  // of each warp
};
// A sixteenth more than a stage, so that the tokens lie in different banks.
constexpr int relay_token_pitch(InputForm form) { return (form == InputForm::kF32 ? 4 : 2) * (kStageK + kStageK / 16); }
inline constexpr int kRelayWarps = 8;
Kernel<Relay> relay_kernel();

inline constexpr int kDequantizeThreads = 256;

struct Dequantize {
    const uint8_t *weights, *codebook;
    int64_t strip_bytes;
    Divisor strips;  // an expert
    int32_t layout, size_n, size_k;
    View to;
};
Kernel<Dequantize> dequantize_kernel();

// ---- Ceilings

struct Peak {
    void* memory;
    int64_t count;  // 16-byte words to read, or chunks to multiply
};
inline constexpr int kPeakThreads = 512;
Kernel<Peak> read_peak_kernel();
Kernel<Peak> wgmma_peak_kernel();
Kernel<Peak> mma_peak_kernel();

}  // namespace moeblas::impl::cuda
