#include "cpu/gemm/transposed.hpp"

#include <algorithm>
#include <utility>

#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {
namespace {

class TransposingLoader final : public ChunkLoader {
public:
    TransposingLoader(const Kernels& kernels, const CpuWeights& weights)
        : kernels_(kernels),
          weights_(weights),
          decode_(kernels.pipelines[layout_index(weights.layout())][static_cast<size_t>(Precision::kF32)].packed.stage),
          chunk_steps_(chunk_steps(weights.layout())) {
        for (int plane = 0; plane <= kPlanes; ++plane)
            plane_offsets_[plane] = plane_step_offset(weights.layout(), plane);
    }

    // Its rows and columns are those of transpose(W).
    void load(int64_t expert, int64_t row, int /*rows*/, int64_t column, int columns, std::byte* to) const override {
        const int64_t chunk = row / kStep / chunk_steps_;
        const auto step = static_cast<int>(row / kStep % chunk_steps_);
        auto* cells = reinterpret_cast<float*>(to);
        for (int at = 0; at < columns; at += kPanelRows) {
            const int64_t panel = (column + at) / kPanelRows;
            if (weights_.borrowed()) {
                load_borrowed(expert, panel, chunk, step, cells + at * kStep);
            } else {
                prefetch_next(expert, panel, chunk, step);
                load_step({weights_.packed(expert, panel, chunk), weights_.steps(chunk)}, step, cells + at * kStep);
            }
        }
        // What fills up W's last panel would now be summed.
        std::fill(cells + columns * kStep, cells + round_up(columns, kPanelRows) * kStep, 0.0F);
    }

private:
    static_assert(kStep == kPanelRows);

    // Out of line, so that its stage is not on the stack while a borrowed chunk is packed.
    [[gnu::noinline]] void load_step(const Chunk& chunk, int step, float* cells) const {
        alignas(kCacheLine) std::byte stage[kStep * kWordCell];
        Staging staging{chunk, step, 1, stage};
        // Packed f32 is its own stage.
        if (decode_ != nullptr) decode_(staging);
        kernels_.unstage({decode_ != nullptr ? stage : chunk.data + step * sizeof(stage), 1}, cells, kStep);
    }

    // Out of line, so that packed weights do not pay for this stack.
    [[gnu::noinline]] void load_borrowed(int64_t expert, int64_t panel, int64_t chunk, int step, float* cells) const {
        alignas(kCacheLine) std::byte room[kMaxChunkBytes];
        load_step(weights_.pack_chunk(expert, panel, chunk, room, {}), step, cells);
    }

    // Reading goes down a column of steps, which no hardware prefetcher follows. This asks for the same step of the
    // panel that takes this one's place in the next chunk of transpose(W). Out of line, GCC would drop the call
    // as having no effect.
    [[gnu::always_inline]] void prefetch_next(int64_t expert, int64_t panel, int64_t chunk, int step) const {
        panel += kFloatChunkSteps;
        if (panel >= weights_.panels()) {
            panel %= std::min<int64_t>(kFloatChunkSteps, weights_.panels());
            if (++step == weights_.steps(chunk)) return;
        }
        const std::byte* data = weights_.packed(expert, panel, chunk);
        const int steps = stored_steps(weights_.layout(), weights_.steps(chunk));
        for (int plane = 0; plane < kPlanes; ++plane) {
            const int bytes = plane_offsets_[plane + 1] - plane_offsets_[plane];
            const std::byte* first = data + plane_offsets_[plane] * steps + step * bytes;
            for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
        }
    }

    const Kernels& kernels_;
    const CpuWeights& weights_;
    void (*decode_)(Staging&);
    int chunk_steps_;
    std::array<int, kPlanes + 1> plane_offsets_;  // in bytes a step
};

template <class Call>
class TransposedPlan final : public Plan<Call> {
public:
    template <class Problem>
    TransposedPlan(const Context& context, Problem problem, int64_t experts)
        : kernels_(*context.set.kernels),
          shape_{experts, problem.k, problem.n},
          text_(fmt::format("{} f32 x {}, transposed", context.set.name, describe(problem.layout))) {
        std::swap(problem.n, problem.k);
        problem.layout = kFloat32;
        product_ = make_plan(context, problem);
    }

    int64_t workspace_bytes(int64_t tokens) const override { return product_->workspace_bytes(tokens); }
    std::string kernels() const override { return text_; }

    void run(const Call& given, Address workspace, Stream stream) const override {
        const TransposingLoader loader(kernels_, static_cast<const CpuWeights&>(*given.projection.weights));
        const CpuWeights transposed(kFloat32, shape_, loader, kernels_);
        Call call = given;
        call.projection.weights = &transposed;
        product_->run(call, workspace, stream);
    }

private:
    const Kernels& kernels_;
    Shape shape_;  // of transpose(W)
    std::string text_;
    std::unique_ptr<Plan<Call>> product_;
};

}  // namespace

std::unique_ptr<Plan<GemmCall>> make_transposed_plan(const Context& context, const GemmProblem& problem) {
    return std::make_unique<TransposedPlan<GemmCall>>(context, problem, 1);
}

std::unique_ptr<Plan<MoeGemmCall>> make_transposed_plan(const Context& context, const MoeGemmProblem& problem) {
    if (problem.gate) fail(MOEBLAS_UNSUPPORTED, "the CPU's transposed product takes no gate: make two calls");
    return std::make_unique<TransposedPlan<MoeGemmCall>>(context, problem, problem.experts);
}

}  // namespace moeblas::impl::cpu
