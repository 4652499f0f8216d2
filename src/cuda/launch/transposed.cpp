#include "cuda/launch/transposed.hpp"

#include <algorithm>

#include "cuda/pack/weights.hpp"

namespace moeblas::impl::cuda {
namespace {

// An ordinary product that reads the same rows.
gpu::ProjectionProblem reader_of(const gpu::ProjectionProblem& problem) {
    if (problem.precision == Precision::kFp8)
        fail(MOEBLAS_UNSUPPORTED, "CUDA's transposed product has no fp8 precision");
    if (problem.gate && (*problem.gate != problem.layout || problem.k % kRowPadding != 0)) {
        fail(MOEBLAS_UNSUPPORTED, "a transposed gate must have the type of the weights, and a multiple of {} rows",
             kRowPadding);
    }
    return {.precision = problem.precision == Precision::kF32 ? Precision::kF32 : Precision::kBf16,
            .layout = problem.layout,
            .n = problem.n,
            .k = problem.gate ? 2 * problem.k : problem.k,
            .bf16_rows = problem.bf16_rows};
}

// With as few idle threads as its steps along a row allow.
Grid pair_grid(const ActivationRows& rows) {
    const int words = ceil_div(rows.width, 8), steps = ceil_div(words, kActivationThreads);
    return {dim3(static_cast<unsigned>(rows.pairs)), round_up(ceil_div(words, steps), 32)};
}

ActivationKernels kernels_for(const ActivationRows& rows, std::initializer_list<View> views) {
    const bool in_words =
        std::ranges::all_of(views, [](const View& view) { return is_readable(view, Element::kBf16); });
    return activation_kernels(rows.activation.function, rows.gated && rows.width % 8 == 0 && in_words);
}

}  // namespace

TransposedLauncher::TransposedLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem)
    : device_(device),
      inputs_(device, reader_of(problem)),
      exact_(problem.precision == Precision::kF32),
      kernel_(exact_ ? TransposedKernel{transposed_f32_kernel(), kTransposedF32BlockM, 1}
                     : device.kernels.transposed_gemm()),
      fixed_{.gemm = {.strip_bytes = Geometry(problem.layout).strip_bytes(problem.n),
                      .strips = static_cast<int32_t>(ceil_div(problem.k, kStripN)),
                      .size_n = static_cast<int32_t>(problem.n),
                      .size_k = static_cast<int32_t>(problem.k),
                      .layout = built_layout_index(problem.layout),
                      .codebook = device.codebook(problem.layout),
                      .stage_bytes = Geometry(problem.layout).stage_bytes()},
             .parts = problem.gate ? 2 : 1,
             .geometry = Geometry(problem.layout)},
      shared_bytes_(exact_ ? 0 : share_out_memory()) {
    device.load(kernel_.kernel, shared_bytes_);
}

// Gives each ring the fewest slots that work, and then more in the order of their use. Returns the bytes of all.
int TransposedLauncher::share_out_memory() {
    const int token_bytes = 2 * kernel_.block_m * kChunkK;
    const int decoded_bytes = kernel_.n_tiles * kStageChunks * kDecodedChunkBytes;
    const int packed_bytes = 2 * kernel_.n_tiles * fixed_.gemm.stage_bytes;
    int used = 0;
    const auto grow = [&](int32_t& slots, int more, int slot_bytes) {
        if (used + more * slot_bytes > device_.shared_bytes - kTransposedStorageBytes) return;
        slots += more;
        used += more * slot_bytes;
    };
    grow(fixed_.token_slots, 2, token_bytes);
    grow(fixed_.decoded_slots, 2, decoded_bytes);
    grow(fixed_.packed_slots, 1, packed_bytes);
    if (fixed_.packed_slots == 0) fail(MOEBLAS_UNSUPPORTED, "{} has too little shared memory", device_.description);
    grow(fixed_.packed_slots, 1, packed_bytes);
    grow(fixed_.token_slots, 2, token_bytes);
    grow(fixed_.packed_slots, 1, packed_bytes);
    grow(fixed_.decoded_slots, 1, decoded_bytes);
    for (int slots = 3; slots < kTransposedMaxSlots; ++slots) grow(fixed_.packed_slots, 1, packed_bytes);
    return used;
}

std::string TransposedLauncher::kernels() const {
    return exact_ ? fmt::format("f32 on {}, transposed", describe(kLayouts[fixed_.gemm.layout]))
                  : inputs_.kernels() + ", transposed";
}

Work TransposedLauncher::schedule(const MoeShape& shape, const TileList& list) const {
    if (list.tiles != nullptr) return make_work(shape, list, kernel_.block_m);
    const int64_t tiles = ceil_div(shape.tokens, kernel_.block_m);
    return make_work(shape, list, static_cast<int>(round_up(ceil_div(shape.tokens, tiles), 8)));
}

void TransposedLauncher::run(const Work& work, const GemmLauncher::Rows& rows, const Projection& projection,
                             const Projection& gate, const GemmLauncher::Scratch& scratch, const gpu::Output& output,
                             const Queue& queue) const {
    const MoeShape shape{work.pairs / work.top_k.value(), work.top_k.value(), work.experts};
    const int64_t count = rows.per_pair ? shape.pairs() : shape.tokens;
    const Input in =
        output.reads_operands() ? inputs_.prepare_input(queue, rows.x, scratch.spare, count) : scratch.spare;
    const auto [alpha, beta] = output.alpha_and_beta.value_or(std::pair(1.0F, 0.0F));

    TransposedParams params = fixed_;
    GemmParams& gemm = params.gemm;
    for (int part = 0; part < params.parts; ++part) {
        const auto& weights = static_cast<const PackedWeights&>(*(part + 1 < params.parts ? gate : projection).weights);
        params.matrices[part] = weights.data();
        gemm.extreme |= weights.extreme();
    }
    if (!output.reads_operands()) params.parts = 0;
    gemm.in = in.rows;
    gemm.in_row_bytes = static_cast<uint32_t>(in.row_bytes);
    gemm.pairs_per_input_row = rows.per_pair ? 1 : shape.top_k;
    gemm.work = work;
    gemm.epilogue = {.out = output.y, .scales = projection.scales.row<const float>(0), .alpha = alpha, .beta = beta};
    gemm.epilogue.common = is_common(gemm.epilogue, false, gemm.size_n);

    // Blocks that would have no whole item get parts of one from the scheduler.
    const int32_t items = ceil_div(gemm.size_n, exact_ ? kChunkK : kernel_.n_tiles * kStageK);
    const int64_t blocks = std::min(shape.most_tiles(work.list.block_m.value()) * items * kernel_.n_tiles,
                                    int64_t{device_.sm_count} * (exact_ ? 2 : 1));
    gemm.schedule = {kernel_.n_tiles, items, blocks};
    const int threads = exact_ ? kTransposedF32Threads : kTransposedThreads;
    queue.launch(kernel_.kernel, {dim3(static_cast<unsigned>(blocks)), threads, shared_bytes_}, params);
}

void TrainingLauncher::run(const ActivationCall& call, void* stream) const {
    Queue(device_, stream).launch(kernels_for(call, {call.products, call.y}).forward, pair_grid(call), call);
}

void TrainingLauncher::run(const ActivationBackwardCall& call, void* stream) const {
    Queue(device_, stream)
        .launch(kernels_for(call, {call.products, call.grad_y, call.grad_products}).backward, pair_grid(call), call);
}

}  // namespace moeblas::impl::cuda
