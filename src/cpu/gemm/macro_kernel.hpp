// One thread's product of some tokens and a few panels: the loops around the micro-kernels, and their prefetching.
#pragma once

#include "cpu/gemm/inputs.hpp"
#include "cpu/kernels.hpp"
#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {

// The most tokens that meet a panel at once. Their sums live on the stack.
inline constexpr int kBatchTokens = 64;

struct PanelRef {
    const CpuWeights* weights = nullptr;  // null: none
    int64_t expert = 0, panel = 0;
};

// The prepared rows of the tokens that meet a panel at once.
struct TokenBatch {
    void assign(const Inputs& from, std::span<const int32_t> indices);

    const Inputs* inputs;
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

// Writes sums[token * kSumsStride + row].
void multiply(const GemmParams& params, float* sums);

}  // namespace moeblas::impl::cpu
