#include "cpu/gemm/macro_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace moeblas::impl::cpu {
namespace {

// Inputs beyond this do not stay in level 2 from one panel to the next, so the panels take turns on each chunk.
constexpr int64_t kResidentInputBytes = 160 << 10;

// How far ahead packed weights are prefetched. Borrowed weights are a whole panel ahead.
constexpr int64_t kLeadChunks = 2;

// Spreads the prefetching of a chunk's worth of memory evenly over `steps` steps.
Prefetch pace(Span span, uint32_t steps) {
    if (span.bytes == 0) return {};
    const uint32_t step_bytes = ceil_div(static_cast<uint32_t>(span.bytes), steps);
    const uint32_t lines = ceil_div(step_bytes, kCacheLine);
    const int64_t advance = ceil_div(step_bytes, lines);
    return {span.data, advance, advance * lines};
}

// Cuts tokens into the fewest tiles, of sizes that differ by one at most.
struct Tiling {
    Tiling(const TileKernels& kernels, int tokens)
        : count(ceil_div(tokens, kernels.tokens)), small(tokens / count), large_count(tokens % count) {
        passes = (count - large_count) * kernels.passes[small - 1];
        if (large_count > 0) passes += large_count * kernels.passes[small];
    }
    int count, small, large_count, passes;
};

// How a product reads its weights: borrowed ones with as little reordering as its kernels allow.
struct ReadPath {
    const ChunkReader& reader;
    const std::optional<Transposition>& transposition;
};

ReadPath choose_path(const GemmParams& params) {
    const Pipeline& pipeline = params.pipeline;
    const CpuWeights& weights = *params.first.weights;
    const auto& [exact, loose, row_major] = weights.transpositions();
    if (weights.borrowed() && row_major && params.batch.tokens <= pipeline.row_major.direct_tokens)
        return {pipeline.row_major, row_major};
    if (weights.borrowed() && loose && pipeline.loose.stage != nullptr) return {pipeline.loose, loose};
    return {pipeline.packed, exact};
}

class MacroKernel {
public:
    // `borrowed` has room for a chunk, if the weights are borrowed.
    MacroKernel(const GemmParams& params, float* sums, std::byte* borrowed)
        : params_(params),
          weights_(*params.first.weights),
          path_(choose_path(params)),
          direct_(params.batch.tokens <= path_.reader.direct_tokens),
          kernels_(direct_ ? path_.reader.direct : params.pipeline.staged),
          tiling_(kernels_, params.batch.tokens),
          sums_(sums),
          borrowed_(borrowed) {}

    void run() {
        const int64_t chunks = weights_.chunks();
        const int64_t input_bytes =
            weights_.first_step(chunks) * step_bytes(params_.pipeline.input) * params_.batch.tokens;
        in_turns_ = input_bytes > kResidentInputBytes && !weights_.borrowed();
        Cursor now{params_.first};
        Cursor ahead = now;
        for (int64_t lead = weights_.borrowed() ? chunks : kLeadChunks; lead > 0; --lead) advance(ahead);
        for (; !now.beyond; advance(now), advance(ahead)) {
            const auto& [weights, expert, panel] = ahead.at;
            run_chunk(now, weights != nullptr ? weights->memory(expert, panel, ahead.chunk) : Span{});
        }
    }

private:
    struct Cursor {
        PanelRef at;
        int64_t chunk = 0;
        bool beyond = false;  // in the next product, whose order is taken to be panel after panel
    };

    void advance(Cursor& cursor) const {
        if (cursor.at.weights == nullptr) return;
        const int64_t end = params_.first.panel + params_.panels;
        if (in_turns_ && !cursor.beyond) {
            if (++cursor.at.panel < end) return;
            cursor.at.panel = params_.first.panel;
            if (++cursor.chunk < weights_.chunks()) return;
        } else {
            if (++cursor.chunk < cursor.at.weights->chunks()) return;
            cursor.chunk = 0;
            ++cursor.at.panel;
            if (cursor.beyond && cursor.at.panel == cursor.at.weights->panels()) cursor.at.weights = nullptr;
            if (cursor.beyond || cursor.at.panel < end) return;
        }
        cursor = {params_.after, 0, true};
    }

    void run_chunk(const Cursor& now, Span ahead) {
        const Pipeline& pipeline = params_.pipeline;
        const int steps = weights_.steps(now.chunk);
        Chunk chunk{nullptr, steps};
        if (weights_.borrowed()) {
            // Each part prefetches in proportion to its time: packing a chunk takes about as long as one token.
            const bool row_major = &path_.reader == &pipeline.row_major;
            const int64_t share = row_major ? 0 : ahead.bytes / (1 + params_.batch.tokens);
            chunk = weights_.pack_chunk(now.at.expert, now.at.panel, now.chunk, path_.transposition, borrowed_,
                                        {ahead.data, share});
            ahead = {ahead.data + share, ahead.bytes - share};
        } else {
            chunk.data = weights_.packed(now.at.expert, now.at.panel, now.chunk);
        }

        const int64_t panel = now.at.panel - params_.first.panel;
        const bool last_chunk = now.chunk + 1 == weights_.chunks();
        Tile tile{chunk};
        tile.prefetch = pace(ahead, steps * (tiling_.passes + (direct_ ? 0 : 1)));
        for (int step = 0; step < steps; step += pipeline.stage_steps) {
            if (!direct_) {
                tile.weights = {stage_, std::min(pipeline.stage_steps, steps - step)};
                Staging staging{chunk, step, tile.weights.steps, stage_, tile.prefetch};
                path_.reader.stage(staging);
                tile.prefetch = staging.prefetch;
            }
            tile.input_offset = (weights_.first_step(now.chunk) + step) * step_bytes(pipeline.input);
            for (int index = 0, token = 0; index < tiling_.count; ++index) {
                const int tokens = tiling_.small + (index < tiling_.large_count ? 1 : 0);
                if (last_chunk && step == 0 && params_.outputs != nullptr) prefetch_outputs(token, tokens, panel);
                tile.inputs = params_.batch.rows + token;
                tile.sums = sums_ + token * kSumsStride + panel * kPanelRows;
                kernels_.run[tokens - 1](tile);
                token += tokens;
            }
        }
        if (params_.batch.with_outliers != 0) add_residuals(tile, weights_.first_step(now.chunk), panel);
    }

    // After a chunk's own steps, in their order: so a token's sum takes the same course in any batch. Quantized inputs
    // meet a whole chunk at a time, and `tile` still describes it.
    void add_residuals(Tile& tile, int64_t first_step, int64_t panel) const {
        const TokenBatch& batch = params_.batch;
        tile.prefetch = {};
        for (uint64_t tokens = batch.with_outliers; tokens != 0; tokens &= tokens - 1) {
            const int token = std::countr_zero(tokens);
            const std::byte* residuals = batch.inputs->residuals(batch.indices[token]);
            tile.inputs = &residuals;
            tile.sums = sums_ + token * kSumsStride + panel * kPanelRows;
            for (int word = 0; word < tile.weights.steps; word += Inputs::kFlagsPerWord) {
                uint64_t steps = batch.inputs->outlier_steps(batch.indices[token], first_step + word);
                for (; steps != 0; steps &= steps - 1) {
                    tile.weights.begin = word + std::countr_zero(steps) / 8;
                    tile.weights.end = tile.weights.begin + 1;
                    kernels_.run[0](tile);
                }
            }
        }
    }

    void prefetch_outputs(int first, int tokens, int64_t panel) const {
        for (int token = first; token < first + tokens; ++token) {
            const std::byte* output = params_.outputs[token] + panel * params_.output_panel_bytes;
            for (int at = 0; at < params_.output_panel_bytes; at += kCacheLine) __builtin_prefetch(output + at, 1, 2);
        }
    }

    const GemmParams& params_;
    const CpuWeights& weights_;
    ReadPath path_;
    bool direct_, in_turns_ = false;
    const TileKernels& kernels_;
    Tiling tiling_;
    float* sums_;
    std::byte* borrowed_;
    alignas(kCacheLine) std::byte stage_[kStageBytes];
};

[[gnu::noinline]] void run_macro_kernel(const GemmParams& params, float* sums, std::byte* borrowed) {
    MacroKernel(params, sums, borrowed).run();
}

// Out of line, so that packed weights do not pay for this stack.
[[gnu::noinline]] void run_on_borrowed(const GemmParams& params, float* sums) {
    alignas(kCacheLine) std::byte chunk[kMaxChunkBytes];
    run_macro_kernel(params, sums, chunk);
}

}  // namespace

void TokenBatch::assign(const Inputs& from, std::span<const int32_t> of_rows) {
    static_assert(kBatchTokens <= 64);
    inputs = &from;
    indices = of_rows.data();
    tokens = static_cast<int>(of_rows.size());
    with_outliers = 0;
    for (int token = 0; token < tokens; ++token) {
        rows[token] = from.row(indices[token]);
        with_outliers |= static_cast<uint64_t>(from.has_outliers(indices[token])) << token;
    }
}

void multiply(const GemmParams& params, float* sums) {
    for (int token = 0; token < params.batch.tokens; ++token) {
        std::memset(sums + token * kSumsStride, 0, params.panels * kPanelRows * sizeof(float));
    }
    if (params.first.weights->borrowed()) return run_on_borrowed(params, sums);
    run_macro_kernel(params, sums, nullptr);
}

}  // namespace moeblas::impl::cpu
