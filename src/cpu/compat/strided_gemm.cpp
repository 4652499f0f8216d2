// The GEMM on strided weights: the usual pass, over weights that are borrowed for one call.
#include <algorithm>

#include "cpu/compat/compat.hpp"
#include "cpu/compat/loaders.hpp"
#include "cpu/gemm/pass.hpp"
#include "cpu/moe/routing.hpp"

namespace moeblas::impl::cpu {
namespace {

// A stream of whole Q8_0 rows is a tensor like any other.
bool is_tensor(const StridedGemmProblem& problem) {
    const Storage& storage = problem.storage;
    return storage.encoding == Encoding::kQ8Blocks && storage.runs_along_k() &&
           storage.row_stride % kQ8BlockValues == 0 && problem.k % kQ8BlockValues == 0;
}

class StridedGemmPlan final : public WorkspacePlan<StridedGemmPlan, StridedGemmCall> {
public:
    StridedGemmPlan(const Context& context, const StridedGemmProblem& problem)
        : context_(context),
          isa_(*context.set.kernels),
          problem_(problem),
          shape_{problem.experts, problem.n, problem.k},
          layout_(problem.quantized_input() ? NibbleLoader::kLayout
                  : is_tensor(problem)      ? kUint8Direct
                                            : MatrixLoader::kLayout),
          // The integer tiles are exact on inputs that come as integers.
          pipeline_(isa_.pipelines[layout_index(layout_)][static_cast<size_t>(
              problem.quantized_input() ? Precision::kAuto : problem.precision)]) {
        if (is_tensor(problem)) paths_ = find_fast_paths(layout_, problem.codec, isa_);
    }

    std::string kernels() const override {
        return fmt::format("{} {} on weights {}", context_.set.name, pipeline_.input.group != 0 ? "int8" : "f32",
                           problem_.packed() ? "packed" : "in place");
    }

    struct Parts {
        Scheduler::Run* runs;
        int32_t *offsets, *positions;
        Inputs inputs;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {allocator.take<Scheduler::Run>(problem_.experts), allocator.take<int32_t>(problem_.experts + 1),
                allocator.take<int32_t>(tokens * problem_.top_k),
                Inputs(pipeline_.input, input_rows(tokens), shape_.columns, allocator)};
    }

    void launch(const StridedGemmCall& call, const Parts& parts, Stream stream) const {
        const Team team(stream, context_.threads);
        if (call.alpha == 0) return scale_output(isa_, {call.tokens, {}, {}, call.y, 0, call.beta}, shape_.rows, team);
        if (problem_.quantized_input()) {
            const NibbleLoader loader(shape_, call.weights, static_cast<const CpuWeights*>(call.packed));
            team.for_each(input_rows(call.tokens), tokens_per_task(shape_.columns), [&](int64_t position) {
                const int32_t row = call.sorted_rows.row<const int32_t>(0)[position];
                if (row >= 0)
                    loader.prepare(call.quantized, row, reinterpret_cast<TokenStep*>(parts.inputs.row(position)));
            });
            return multiply(call, parts, team, CpuWeights(layout_, shape_, loader, isa_), nullptr);
        }

        team.for_each(input_rows(call.tokens), tokens_per_task(shape_.columns),
                      [&](int64_t row) { parts.inputs.prepare(isa_, call.x, row); });
        if (is_tensor(problem_)) {
            const HostTensor tensor{layout_, problem_.codec, shape_, call.weights.address.pointer(),
                                    problem_.codec.bytes(problem_.storage.row_stride)};
            return multiply(call, parts, team, CpuWeights(tensor, {.borrow = true}, paths_, isa_, 1), nullptr);
        }
        const MatrixLoader gate_loader(isa_, call.weights);
        const MatrixLoader loader(isa_, call.weights, problem_.gated ? shape_.rows : 0);
        const CpuWeights gate(layout_, shape_, gate_loader, isa_);
        multiply(call, parts, team, CpuWeights(layout_, shape_, loader, isa_), problem_.gated ? &gate : nullptr);
    }

private:
    int64_t input_rows(int64_t tokens) const { return problem_.input_per_pair ? tokens * problem_.top_k : tokens; }

    void multiply(const StridedGemmCall& call, const Parts& parts, const Team& team, const CpuWeights& weights,
                  const CpuWeights* gate) const {
        sort_pairs({call.ids}, call.tokens, {problem_.experts, problem_.top_k}, parts.offsets, parts.positions);
        const Pass pass{.pairs = {problem_.experts, problem_.top_k, parts.offsets, parts.positions},
                        .rows = shape_.rows,
                        .main = {{&weights, call.bias}, {{{&pipeline_, parts.inputs}}}},
                        .gate = {{gate, call.gate_bias}, {{{&pipeline_, parts.inputs}}}},
                        .input_row = problem_.input_per_pair ? Pass::kPosition : Pass::kToken,
                        .alpha = call.alpha,
                        .activation = problem_.activation,
                        .y = call.y,
                        .beta = call.beta};
        run_pass(isa_, pass, team, parts.runs);
    }

    Context context_;
    const Kernels& isa_;
    StridedGemmProblem problem_;
    Shape shape_;
    Layout layout_;
    const Pipeline& pipeline_;
    FastPaths paths_;
};

}  // namespace

std::unique_ptr<Plan<StridedGemmCall>> make_plan(const Context& context, const StridedGemmProblem& problem) {
    return std::make_unique<StridedGemmPlan>(context, problem);
}

}  // namespace moeblas::impl::cpu
