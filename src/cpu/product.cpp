#include "cpu/product.hpp"

#include <algorithm>
#include <cstring>

namespace moeblas::impl::cpu {
namespace {

// Inputs beyond this do not stay in level 2 from one panel to the next, so the panels take turns on each chunk.
constexpr int64_t kResidentInputBytes = 160 << 10;

// Cuts tokens into the fewest tiles, of sizes that differ by one at most.
struct Tiling {
    Tiling(const TileKernels& kernels, int tokens)
        : count(ceil_div(tokens, kernels.tokens)), small(tokens / count), large_count(tokens % count) {
        passes = (count - large_count) * kernels.passes[small - 1];
        if (large_count > 0) passes += large_count * kernels.passes[small];
    }
    int count, small, large_count, passes;
};

class Multiplier {
public:
    Multiplier(const Product& product, float* sums)
        : product_(product),
          weights_(*product.first.weights),
          direct_(product.tokens <= product.pipeline.direct.tokens || product.pipeline.stage == nullptr),
          kernels_(direct_ ? product.pipeline.direct : product.pipeline.staged),
          tiling_(kernels_, product.tokens),
          sums_(sums) {}

    void run() {
        const int panels = product_.panels;
        const int64_t chunks = weights_.chunks();
        const int64_t input_bytes = weights_.first_step(chunks) * step_bytes(product_.pipeline.input) * product_.tokens;
        if (input_bytes > kResidentInputBytes && !weights_.borrowed()) {
            for (int64_t chunk = 0; chunk < chunks; ++chunk) {
                for (int panel = 0; panel < panels; ++panel) {
                    run_chunk(panel, chunk, panel + 1 < panels ? memory(panel + 1, chunk) : memory_after(0, chunk));
                }
            }
            return;
        }
        for (int panel = 0; panel < panels; ++panel) {
            for (int64_t chunk = 0; chunk < chunks; ++chunk) {
                const bool panel_ahead = weights_.borrowed();
                if (panel_ahead)
                    run_chunk(panel, chunk, memory(panel + 1, chunk));
                else
                    run_chunk(panel, chunk, chunk + 1 < chunks ? memory(panel, chunk + 1) : memory(panel + 1, 0));
            }
        }
    }

private:
    // The panel after the last is the first of the next product, which may have fewer chunks.
    Span memory(int panel, int64_t chunk) const {
        const PanelRef& first = product_.first;
        const PanelRef at =
            panel < product_.panels ? PanelRef{&weights_, first.expert, first.panel + panel} : product_.after;
        return at.weights != nullptr && chunk < at.weights->chunks() ? at.weights->memory(at.expert, at.panel, chunk)
                                                                     : Span{};
    }
    Span memory_after(int panel, int64_t chunk) const {
        return chunk + 1 < weights_.chunks() ? memory(panel, chunk + 1) : memory(product_.panels, 0);
    }

    void run_chunk(int panel, int64_t chunk, Span ahead) {
        const Pipeline& pipeline = product_.pipeline;
        const PanelRef& first = product_.first;
        const int steps = weights_.steps(chunk);
        const std::byte* packed = borrowed_;
        if (weights_.borrowed()) {
            // Each part prefetches in proportion to its time: packing a chunk takes about as long as two tokens.
            const int64_t share = ahead.bytes * 2 / (2 + product_.tokens);
            weights_.pack_chunk(first.expert, first.panel + panel, chunk, borrowed_, {ahead.data, share});
            ahead = {ahead.data + share, ahead.bytes - share};
        } else {
            packed = weights_.packed(first.expert, first.panel + panel, chunk);
        }

        Tile tile{};
        tile.weights = direct_ ? packed : stage_;
        tile.prefetch = pace(ahead, steps * tiling_.passes);
        for (int step = 0; step < steps; step += pipeline.stage_steps) {
            tile.steps = std::min(pipeline.stage_steps, steps - step);
            if (!direct_) pipeline.stage(packed, steps, step, tile.steps, stage_);
            tile.input_offset = (weights_.first_step(chunk) + step) * step_bytes(pipeline.input);
            tile.inputs = product_.inputs;
            tile.sums = sums_ + panel * kPanelRows;
            for (int index = 0; index < tiling_.count; ++index) {
                const int tokens = tiling_.small + (index < tiling_.large_count ? 1 : 0);
                kernels_.run[tokens - 1](tile);
                tile.inputs += tokens;
                tile.sums += tokens * kSumsStride;
            }
        }
    }

    const Product& product_;
    const CpuWeights& weights_;
    bool direct_;
    const TileKernels& kernels_;
    Tiling tiling_;
    float* sums_;
    alignas(kCacheLine) std::byte stage_[kStageBytes];
    alignas(kCacheLine) std::byte borrowed_[kMaxChunkBytes];
};

}  // namespace

void multiply(const Product& product, float* sums) {
    for (int token = 0; token < product.tokens; ++token) {
        std::memset(sums + token * kSumsStride, 0, product.panels * kPanelRows * sizeof(float));
    }
    Multiplier(product, sums).run();
}

}  // namespace moeblas::impl::cpu
