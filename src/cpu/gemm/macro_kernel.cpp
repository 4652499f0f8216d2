#include "cpu/gemm/macro_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "cpu/gemm/rounds.hpp"

namespace moeblas::impl::cpu {
namespace {

// Inputs beyond this do not stay in level 2 from one panel to the next, so the panels take turns on each chunk. The
// processors with a matrix unit have a larger one.
constexpr int64_t kResidentInputBytes = 160 << 10, kResidentUnitInputBytes = 600 << 10;

// How far ahead one stream of packed weights is prefetched. Borrowed weights are a whole panel ahead.
constexpr int64_t kLeadChunks = 2;

// Cuts tokens into the fewest tiles, of sizes that differ by one at most.
struct Tiling {
    Tiling(const TileKernels& kernels, int tokens)
        : count(ceil_div(tokens, kernels.tokens)), small(tokens / count), large_count(tokens % count) {
        passes = (count - large_count) * kernels.passes[small - 1];
        if (large_count > 0) passes += large_count * kernels.passes[small];
    }
    // A matrix unit takes them all at once.
    explicit Tiling(int tokens) : count(1), small(tokens), large_count(0), passes(ceil_div(tokens, 2 * kUnitTokens)) {}

    int count, small, large_count, passes;
};

// Null if the product needs packed chunks.
const ChunkReader* file_reader(const GemmParams& params) {
    return params.pipeline.input.group != 0 ? params.first.weights->file_reader() : nullptr;
}

class MacroKernel {
public:
    // `borrowed` has room for a chunk, if those must be packed.
    MacroKernel(const GemmParams& params, float* sums, std::byte* borrowed)
        : params_(params),
          weights_(*params.first.weights),
          reader_(file_reader(params) != nullptr ? *file_reader(params) : params.pipeline.packed),
          unit_(params.pipeline.unit.multiply != nullptr ? &params.pipeline.unit : nullptr),
          direct_(unit_ != nullptr || params.batch.tokens <= reader_.direct_tokens),
          kernels_(direct_ ? reader_.direct : params.pipeline.staged),
          streams_(unit_ != nullptr                   ? kStreams
                   : weights_.prefetches_to_level_1() ? 1
                                                      : kernels_.streams),
          tiling_(unit_ != nullptr ? Tiling(params.batch.tokens) : Tiling(kernels_, params.batch.tokens)),
          sums_(sums),
          borrowed_(borrowed) {}

    [[gnu::noinline]] void run() {
        const int64_t chunks = weights_.chunks();
        const int64_t input_bytes =
            weights_.first_step(chunks) * step_bytes(params_.pipeline.input) * params_.batch.tokens;
        in_turns_ =
            input_bytes > (unit_ != nullptr ? kResidentUnitInputBytes : kResidentInputBytes) && !weights_.borrowed();
        Cursor now{params_.first};
        Cursor ahead = now;
        if (streams_ > 1 && !in_turns_ && !packs_chunks()) rounds_.emplace(weights_, params_.panels);
        const int64_t lead = rounds_ ? rounds_->lead() : weights_.borrowed() ? chunks : kLeadChunks;
        for (int64_t chunk = 0; chunk < lead; ++chunk) advance(ahead);
        TileConfig saved;
        if (unit_ != nullptr) unit_->enter(params_.batch.tokens, saved);
        for (; !now.beyond; advance(now), advance(ahead)) run_chunk(now, ahead);
        if (unit_ != nullptr) unit_->leave(saved);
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

    bool packs_chunks() const { return weights_.borrowed() && &reader_ == &params_.pipeline.packed; }

    // Takes from `ahead` what it has prefetched.
    void read_chunk(const Cursor& now, Span& ahead, Chunk& to) const {
        const auto& [weights, expert, panel] = now.at;
        to.begin = 0;
        to.steps = to.end = weights->steps(now.chunk);
        if (!weights->borrowed()) {
            to.data = weights->packed(expert, panel, now.chunk);
            return;
        }
        if (!packs_chunks()) {
            to.rows = weights->file_rows(expert, panel, now.chunk);
            return;
        }
        // Each part prefetches in proportion to its time: packing a chunk takes about as long as one token.
        const Span share{ahead.data, ahead.bytes / (1 + params_.batch.tokens)};
        ahead = {ahead.data + share.bytes, ahead.bytes - share.bytes};
        to.data = weights->pack_chunk(expert, panel, now.chunk, borrowed_, share).data;
    }

    // Of `ahead`, which is memory of the chunk `later`, during this many steps.
    Prefetch plan_prefetch(Span ahead, const Cursor& later, int steps) {
        if (ahead.bytes == 0) return {};
        // Pacing takes divisions, and most chunks are like the one before.
        if (ahead.bytes != paced_bytes_ || steps != paced_steps_) {
            paced_ = weights_.pace(
                {ahead.data, ceil_div(ahead.bytes, streams_)},
                steps * (tiling_.passes + (direct_ ? 0 : reader_.stage_passes) + (reader_.pack != nullptr ? 1 : 0)));
            paced_bytes_ = ahead.bytes;
            paced_steps_ = steps;
        }
        const Prefetch stream{ahead.data, paced_.advance, paced_.step_bytes, 0, paced_.to_level_1};
        if (rounds_) return rounds_->spread(stream, *later.at.weights, later.at.expert, later.at.panel, later.chunk);
        return streams_ == 1 ? stream : Rounds::in_one_run(stream);
    }

    void run_chunk(const Cursor& now, const Cursor& later) {
        const PanelRef& next = later.at;
        Span ahead = next.weights != nullptr ? next.weights->memory(next.expert, next.panel, later.chunk) : Span{};
        // Made in place. A copy would wait for its stores, and so for the whole of the chunk before.
        Tile& tile = tile_;
        read_chunk(now, ahead, tile.weights);
        const int64_t panel = now.at.panel - params_.first.panel;
        tile.prefetch = plan_prefetch(ahead, later, tile.weights.steps);
        if (unit_ != nullptr) return run_on_unit(tile, now.chunk, panel);
        if (reader_.pack != nullptr) {
            tile.weights.data = borrowed_;
            reader_.pack(tile.weights, borrowed_, tile.prefetch);
        }
        direct_ ? run_tiles(tile, now.chunk, panel, nullptr) : run_with_stage(tile, now.chunk, panel);
    }

    // Out of line, so that neither direct kernels nor packers pay for this stack.
    [[gnu::noinline]] void run_with_stage(Tile& tile, int64_t chunk, int64_t panel) {
        alignas(kCacheLine) std::byte stage[kStageBytes];
        chunk_ = tile.weights;
        run_tiles(tile, chunk, panel, stage);
        tile.weights.data = nullptr;
    }

    [[gnu::always_inline]] void run_tiles(Tile& tile, int64_t chunk, int64_t panel, std::byte* stage) const {
        const Pipeline& pipeline = params_.pipeline;
        const int steps = tile.weights.steps;
        const bool last_chunk = chunk + 1 == weights_.chunks();
        for (int step = 0; step < steps; step += pipeline.stage_steps) {
            if (stage != nullptr) {
                tile.weights.data = stage;
                tile.weights.steps = tile.weights.end = std::min(pipeline.stage_steps, steps - step);
                Staging staging{chunk_, step, tile.weights.steps, stage, tile.prefetch};
                reader_.stage(staging);
                tile.prefetch.next = staging.prefetch.next;
            }
            tile.input_offset = (weights_.first_step(chunk) + step) * step_bytes(pipeline.input);
            for (int index = 0, token = 0; index < tiling_.count; ++index) {
                const int tokens = tiling_.small + (index < tiling_.large_count ? 1 : 0);
                if (last_chunk && step == 0 && params_.outputs != nullptr) prefetch_outputs(token, tokens, panel);
                tile.inputs = params_.batch.rows + token;
                tile.sums = sums_ + token * kSumsStride + panel * kPanelRows;
                kernels_.run[tokens - 1](tile);
                token += tokens;
            }
        }
        if (params_.batch.with_outliers != 0) add_residuals(tile, weights_.first_step(chunk), panel);
    }

    void run_on_unit(const Tile& tile, int64_t chunk, int64_t panel) const {
        const TokenBatch& batch = params_.batch;
        MatrixTile all{tile.weights,
                       batch.inputs->at(batch.indices[0], weights_.first_step(chunk) * kStep),
                       batch.inputs->stride(),
                       batch.tokens,
                       sums_ + panel * kPanelRows,
                       tile.prefetch};
        if (chunk + 1 == weights_.chunks() && params_.outputs != nullptr) {
            all.outputs = {params_.outputs, params_.outputs + batch.tokens, panel * params_.output_panel_bytes,
                           params_.output_panel_bytes, ceil_div(batch.tokens, tile.weights.steps * tiling_.passes)};
        }
        unit_->multiply(all);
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
    const ChunkReader& reader_;
    const MatrixUnit* unit_;
    bool direct_, in_turns_ = false;
    const TileKernels& kernels_;
    int streams_;
    Tiling tiling_;
    float* sums_;
    std::byte* borrowed_;
    Tile tile_{};
    Chunk chunk_{};  // that is being staged
    std::optional<Rounds> rounds_;
    Prefetch paced_;
    int64_t paced_bytes_ = 0;
    int paced_steps_ = 0;
};

// Out of line, so that packed weights do not pay for this stack.
[[gnu::noinline]] void run_on_borrowed(const GemmParams& params, float* sums) {
    alignas(kCacheLine) std::byte chunk[kMaxChunkBytes];
    MacroKernel(params, sums, chunk).run();
}

}  // namespace

void TokenBatch::assign(const Inputs& from, std::span<const int32_t> of_rows) {
    static_assert(kBatchTokens <= 64);
    inputs = &from;
    indices = of_rows.data();
    tokens = static_cast<int>(of_rows.size());
    with_outliers = 0;
    for (int token = 0; token < std::min(tokens, kBatchTokens); ++token) {
        rows[token] = from.row(indices[token]);
        with_outliers |= static_cast<uint64_t>(from.has_outliers(indices[token])) << token;
    }
}

void multiply(const GemmParams& params, float* sums) {
    for (int token = 0; token < params.batch.tokens; ++token) {
        std::memset(sums + token * sums_stride(params.pipeline), 0, params.panels * kPanelRows * sizeof(float));
    }
    if (params.first.weights->borrowed()) return run_on_borrowed(params, sums);
    MacroKernel(params, sums, nullptr).run();
}

}  // namespace moeblas::impl::cpu
