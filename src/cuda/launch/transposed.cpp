#include "cuda/launch/transposed.hpp"

#include <algorithm>

#include "cuda/pack/weights.hpp"

namespace moeblas::impl::cuda {
namespace {

const gpu::ProjectionProblem& in_bf16(const gpu::ProjectionProblem& problem) {
    if (problem.precision == Precision::kF32 || problem.precision == Precision::kFp8) {
        fail(MOEBLAS_UNSUPPORTED,
             "CUDA's transposed product rounds its operands to bf16, so its precision must be auto, bf16 or int8");
    }
    return problem;
}

}  // namespace

TransposedLauncher::TransposedLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem)
    : device_(device),
      problem_(in_bf16(problem)),
      inputs_(device, problem),
      block_m_(std::min(device.kernels.block_m, kWgmmaNarrowM)),
      kernel_(device.load(device.kernels.transposed_gemm(), transposed_shared_bytes(block_m_))) {}

std::string TransposedLauncher::kernels() const { return inputs_.kernels() + ", transposed"; }

void TransposedLauncher::run(const Work& work, const GemmLauncher::Rows& rows, const Projection& projection,
                             const Projection& /*gate*/, const GemmLauncher::Scratch& scratch,
                             const gpu::Output& output, const Queue& queue) const {
    const MoeShape shape{work.pairs / work.top_k.value(), work.top_k.value(), work.experts};
    const int64_t count = rows.per_pair ? shape.pairs() : shape.tokens;
    const Input in =
        output.reads_operands() ? inputs_.prepare_input(queue, rows.x, scratch.spare, count) : scratch.spare;
    const auto [alpha, beta] = output.alpha_and_beta.value_or(std::pair(1.0F, 0.0F));
    const auto outputs = static_cast<int32_t>(problem_.n);
    const auto inputs = static_cast<int32_t>(problem_.k);

    // Blocks that would have no whole item get parts of one from the scheduler.
    const int32_t items = ceil_div(outputs, kMaxNTiles * kChunkK);
    const int64_t blocks = std::min(shape.most_tiles(block_m_) * items * kMaxNTiles, int64_t{device_.sm_count});
    GemmParams params{
        .weights = static_cast<const PackedWeights*>(projection.weights)->data(),
        .strip_bytes = Geometry(problem_.layout).strip_bytes(outputs),
        .strips = ceil_div(inputs, kStripN),
        .size_n = outputs,
        .size_k = output.reads_operands() ? inputs : 0,
        .layout = built_layout_index(problem_.layout),
        .codebook = device_.codebook(problem_.layout),
        .in = in.rows,
        .in_row_bytes = static_cast<uint32_t>(in.row_bytes),
        .pairs_per_input_row = rows.per_pair ? 1 : shape.top_k,
        .work = work,
        .epilogue = {.out = output.y, .scales = projection.scales.row<const float>(0), .alpha = alpha, .beta = beta},
        .schedule = {kMaxNTiles, items, blocks},
    };
    params.epilogue.common = is_common(params.epilogue, false, outputs);
    queue.launch(kernel_, {dim3(static_cast<unsigned>(blocks)), kTransposedThreads, transposed_shared_bytes(block_m_)},
                 params);
}

}  // namespace moeblas::impl::cuda
