// The main loop: one thread's GEMM of a batch of tokens by a few panels, as loops around the micro-kernels.
//
//     for each panel, and each of its chunks              16 KiB at most, which leaves half of L1 to the tokens
//         if the weights are borrowed, pack the chunk     on the stack, unless it can be read where it lies
//         if the tokens are many, stage it                decode once, to a byte a code
//         for each tile of a few tokens, run a micro-kernel
//         for each step that has outliers, run one more
//
// A matrix unit takes all the tokens in one call, and has a stage of its own.
//
// Few tokens are bound by memory, so they read the packed bytes directly. Many are bound by the multipliers, and share
// the decoding. In between, both take about as long, so every micro-kernel prefetches a little of a later chunk at each
// step. When the tokens would not stay in L2, the two outer loops change places.
#pragma once

#include "cpu/gemm/inputs.hpp"
#include "cpu/kernels.hpp"
#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {

// The most tokens that meet a panel at once. Their sums live on the stack.
inline constexpr int kBatchTokens = 64;
// A matrix unit decodes a panel anew for each batch, which is a large share of its time, so it takes more if they fit.
inline constexpr int kTallBatchTokens = 128;

inline int sums_stride(const Pipeline& pipeline) {
    return pipeline.unit.multiply != nullptr ? kUnitSumsStride : kSumsStride;
}

struct PanelRef {
    const CpuWeights* weights = nullptr;  // null: none
    int64_t expert = 0, panel = 0;
};

// The prepared rows of the tokens that meet a panel at once. For a matrix unit they are neighbours, and it reads
// neither of the last two members.
struct TokenBatch {
    void assign(const Inputs& from, std::span<const int32_t> of_rows);  // which must outlive its use

    const Inputs* inputs;
    const int32_t* indices;
    int tokens;
    uint64_t with_outliers;  // a bit for each token
    const std::byte* rows[kBatchTokens];
};

struct GemmParams {
    const Pipeline& pipeline;
    PanelRef first;
    int panels;  // up to kBatchPanels
    const TokenBatch& batch;
    PanelRef after;  // what this thread will read next
    // Optional: for each token, where its results will be copied. Asking for those lines early hides their misses.
    std::byte* const* outputs;
    int output_panel_bytes;
};

// Writes sums[token * sums_stride + row].
void multiply(const GemmParams& params, float* sums);

}  // namespace moeblas::impl::cpu
