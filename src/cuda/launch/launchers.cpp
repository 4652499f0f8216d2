#include "cuda/launch/launchers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cuda/pack/weights.hpp"

namespace moeblas::impl::cuda {
namespace {

// Whether every row starts on a multiple of `bytes`.
bool is_aligned(const View& view, int64_t bytes) {
    return reinterpret_cast<uintptr_t>(view.address.pointer()) % bytes == 0 &&
           view.stride * element_bytes(view.element) % bytes == 0;
}

MoeShape shape_of(const Work& work) { return {work.pairs / work.top_k.value(), work.top_k.value(), work.experts}; }

const uint8_t* packed(const Projection& projection) {
    return projection.weights != nullptr ? static_cast<const PackedWeights*>(projection.weights)->data() : nullptr;
}

bool is_extreme(const Projection& projection) {
    return projection.weights != nullptr && static_cast<const PackedWeights*>(projection.weights)->extreme();
}

int32_t top_scale(const Projection& projection) {
    return std::max(static_cast<const PackedWeights*>(projection.weights)->scales().most, kE5m2Scales);
}

}  // namespace

Precision resolve(const DeviceContext& device, const gpu::ProjectionProblem& problem) {
    const Precision wanted = problem.precision == Precision::kAuto ? device.kernels.automatic : problem.precision;
    if (wanted == Precision::kFp8 && device.kernels.fp8_gemm == nullptr) {
        fail(MOEBLAS_UNSUPPORTED, "fp8 precision needs the wgmma kernels on a Hopper card, but {} runs {}",
             device.description, device.kernels.name);
    }
    const auto is_exact = [&](const Layout& layout) {
        if (wanted == Precision::kFp8) return device.kernels.fp8_gemm(layout).entry != nullptr;
        return wanted != Precision::kInt8 || has_int8_levels(layout);
    };
    return is_exact(problem.layout) && is_exact(problem.gate.value_or(problem.layout)) ? wanted : Precision::kBf16;
}

Grid row_grid(int64_t rows, int64_t columns) {
    return {dim3(static_cast<unsigned>(rows), static_cast<unsigned>(ceil_div(columns, kRowSpan))), kRowThreads};
}

bool is_common(const EpilogueParams& epilogue, bool gated, int size_n) {
    const Activation::Function function = epilogue.activation.function;
    const bool swish = function == Activation::kSilu ||
                       (function >= Activation::kSiluClampBefore && function <= Activation::kSwigluOai);
    return (gated ? swish : function == Activation::kIdentity) && size_n % 2 == 0 && epilogue.out.stride < (1 << 29) &&
           is_aligned(epilogue.out, 2 * int64_t{element_bytes(epilogue.out.element)}) && epilogue.beta == 0 &&
           !epilogue.input_weights && !epilogue.gate_values;
}

bool is_readable(const View& x, Element element) {
    return x.element == element && is_aligned(x, 16) && x.stride < (1 << 29);
}

Element operand_element(Precision precision) { return precision == Precision::kF32 ? Element::kF32 : Element::kBf16; }

Work make_work(const MoeShape& shape, TileList list, int block_m) {
    const bool dense = list.tiles == nullptr;
    list.block_m = block_m;
    return {.source = dense ? Work::kDense : Work::kListed,
            .settled = dense,
            .pairs = static_cast<int32_t>(shape.pairs()),
            .experts = shape.experts,
            .top_k = shape.top_k,
            .list = list};
}

void launch_sort(const Queue& queue, Sort sort) {
    constexpr int64_t kMostSlices = 64;  // each counts all the pairs again
    sort.slice = static_cast<int32_t>(round_up(int64_t{sort.pairs} / kMostSlices + 1, kSortThreads));
    const auto slices = static_cast<unsigned>(ceil_div(int64_t{sort.pairs}, sort.slice));
    queue.launch(sort_kernel(), {dim3(slices + 1), kSortThreads}, sort);
}

void launch_reorder(const Queue& queue, int64_t pairs, const Reorder& reorder) {
    queue.launch(reorder_kernel(), row_grid(pairs, reorder.columns), reorder);
}

TileList Sorter::take(WorkspaceAllocator& allocator, const MoeShape& shape) {
    return {allocator.take<MTile>(shape.most_tiles(8)), allocator.take<int32_t>(1)};
}

void Sorter::list(Work& work, const ExpertIds& ids, int32_t* positions, const Queue& queue) {
    work.positions = positions;
    launch_sort(queue, {.ids = ids,
                        .pairs = work.pairs,
                        .experts = work.experts,
                        .top_k = work.top_k,
                        .positions = positions,
                        .list = work.list});
}

void Sorter::list(Work& work, Address offsets, Address positions, Address presence, const Queue& queue) {
    const auto integers = [](Address at) { return at.base != nullptr ? View{at}.row<int32_t>(0) : nullptr; };
    work.positions = integers(positions);
    queue.launch(list_tiles_kernel(), {dim3(1), kSortThreads},
                 ListTiles{integers(offsets), work.positions, work.pairs, work.experts, work.list, integers(presence)});
}

void Combiner::run(const gpu::Combination& step, const Queue& queue, const View& shared, const View& shared_weights) {
    const Grid by_pairs{dim3(static_cast<unsigned>(ceil_div(step.columns, 2 * kPendingThreads)),
                             static_cast<unsigned>(step.shape.tokens)),
                        kPendingThreads};
    queue.launch(combine_kernel(step.pending), step.pending ? by_pairs : row_grid(step.shape.tokens, step.columns),
                 Combine{step.parts, step.ids, step.weights, step.addend, step.y, static_cast<int32_t>(step.columns),
                         step.shape.top_k, step.shape.experts, shared, shared_weights});
}

GemmLauncher::GemmLauncher(const DeviceContext& device, const gpu::ProjectionProblem& problem)
    : device_(device),
      precision_(resolve(device, problem)),
      outliers_(problem.activated ? kActivatedOutliers : kInputOutliers),
      size_n_(static_cast<int32_t>(problem.n)),
      size_k_(static_cast<int32_t>(problem.k)),
      bf16_rows_(problem.bf16_rows),
      main_(make_pass(problem.layout)) {
    if (problem.gate && (*problem.gate != problem.layout || problem.reordered)) gate_ = make_pass(*problem.gate);
}

GemmLauncher::Scratch GemmLauncher::take(WorkspaceAllocator& allocator, const MoeShape& shape,
                                         bool input_per_pair) const {
    return {take_input(allocator, input_per_pair ? shape.pairs() : shape.tokens, bf16_rows_),
            take_gate_values(allocator, shape.pairs())};
}

Work GemmLauncher::schedule(const MoeShape& shape, const TileList& list) const {
    return make_work(shape, list, choose_block_m(device_.kernels, precision_, shape));
}

void GemmLauncher::run(const Work& work, const Rows& rows, const Projection& projection, const Projection& gate,
                       const Scratch& scratch, const gpu::Output& output, const Queue& queue) const {
    const int64_t count = rows.per_pair ? work.pairs : shape_of(work).tokens;
    const Input in = output.reads_operands() ? prepare_input(queue, rows.x, scratch.spare, count) : scratch.spare;
    const auto [alpha, beta] = output.alpha_and_beta.value_or(std::pair(1.0F, 0.0F));
    const EpilogueParams epilogue{.out = output.y,
                                  .gate_values = scratch.gate_values,
                                  .activation = output.activation,
                                  .alpha = alpha,
                                  .beta = beta};
    queue.launch(start(queue, work, {projection, gate, in, rows.per_pair, epilogue}));
}

GemmLauncher::Pass GemmLauncher::make_pass(const Layout& layout) const {
    Pass pass{layout, built_layout_index(layout), device_.codebook(layout), {}, {}};
    const int room = device_.shared_bytes - kSharedStorageBytes;
    if (precision_ == Precision::kF32) {
        pass.kernel = device_.load(split_tf32_kernel());
    } else if (precision_ == Precision::kFp8) {
        pass.kernel = pass.small_m_kernel = device_.load(device_.kernels.fp8_gemm(layout), room);
    } else if (precision_ == Precision::kInt8) {
        pass.kernel = pass.small_m_kernel = device_.load(int8_kernel(layout), room);
        if (const auto own = device_.kernels.int8_small_m_gemm) pass.small_m_kernel = device_.load(own(layout), room);
    } else {
        pass.kernel = device_.load(device_.kernels.gemm(layout), room);
        pass.small_m_kernel = device_.load_for_sharing(device_.kernels.small_m_gemm(layout), room);
    }
    return pass;
}

Input GemmLauncher::take_input(WorkspaceAllocator& allocator, int64_t rows, bool ready) const {
    if (precision_ == Precision::kFp8) {
        const int64_t row_bytes = round_up(size_k_, kStageK);
        return {allocator.take<std::byte>(rows * row_bytes), row_bytes, allocator.take<float>(rows)};
    }
    if (precision_ == Precision::kInt8) {
        const int64_t row_bytes = 2 * int64_t{sizeof(TokenRecord)} * ceil_div(size_k_, kStageK);
        return {allocator.take<std::byte>(rows * row_bytes), row_bytes, nullptr};
    }
    return ready ? Input{} : as_input(take_rows(allocator, rows, size_k_, operand_element(precision_)));
}

Input GemmLauncher::input_for(const View& x, const Input& spare) const {
    const bool bytes = precision_ == Precision::kFp8 || precision_ == Precision::kInt8;
    return !bytes && is_readable(x, operand_element(precision_)) ? as_input(x) : spare;
}

Input GemmLauncher::prepare_input(const Queue& queue, const View& x, const Input& spare, int64_t rows) const {
    if (const Input in = input_for(x, spare); in.rows != spare.rows) return in;
    if (precision_ == Precision::kFp8) {
        const int enough = static_cast<int>(std::bit_ceil<uint32_t>(ceil_div(size_k_, kQuantizeKeptValues)));
        const int threads = rows >= 8 * int64_t{device_.sm_count} ? std::clamp(enough, 32, kRowThreads) : kRowThreads;
        queue.launch(device_.kernels.quantize(),
                     {dim3(static_cast<unsigned>(ceil_div(rows, kRowThreads / threads))), kRowThreads},
                     Quantize{x, spare.rows, spare.scales, static_cast<int32_t>(rows), size_k_,
                              static_cast<int32_t>(spare.row_bytes), threads,
                              is_readable(x, Element::kBf16) && size_k_ % 8 == 0});
        return spare;
    }
    if (precision_ == Precision::kInt8) {
        const int stages = ceil_div(size_k_, kStageK);
        queue.launch(quantize_int8_kernel(),
                     {dim3(static_cast<unsigned>(ceil_div(rows, kQuantizeInt8Rows) * stages)), kRowThreads},
                     QuantizeInt8{x, reinterpret_cast<TokenRecord*>(spare.rows), static_cast<int32_t>(rows), size_k_,
                                  stages, outliers_});
        return spare;
    }
    const Element element = operand_element(precision_);
    const View to{{spare.rows}, spare.row_bytes / element_bytes(element), element};
    queue.launch(convert_kernel(), row_grid(rows, size_k_), Convert{x, to, size_k_});
    return spare;
}

Input GemmLauncher::prepare_tokens(const Queue& queue, const View& x, const Input& spare, const Work& work) const {
    const int64_t tokens = shape_of(work).tokens;
    constexpr int64_t kLongestStride = UINT32_MAX / sizeof(float) / kFewTokens;
    // Every block converts for itself, which for several long rows takes longer than a launch does.
    constexpr int kMostK = 4096;
    const bool pays = serves_few(tokens) && (tokens == 1 || size_k_ <= kMostK);
    if (!pays || !is_readable(x, Element::kF32) || x.stride > kLongestStride || size_k_ % 4 != 0)
        return prepare_input(queue, x, spare, tokens);
    return as_input(x, InputForm::kF32);
}

Work GemmLauncher::spread(Work work, int n_tiles) const {
    if (work.source != Work::kDense || (precision_ != Precision::kBf16 && precision_ != Precision::kInt8) ||
        n_tiles > device_.sm_count)
        return work;
    const int lowest = round_up(ceil_div(work.pairs, device_.sm_count / n_tiles), device_.kernels.m_step);
    work.list.block_m = std::min(work.list.block_m.value(), std::max(lowest, kSmallM));
    return work;
}

View GemmLauncher::take_gate_values(WorkspaceAllocator& allocator, int64_t pairs) const {
    return gate_ ? take_rows(allocator, pairs, size_n_, Element::kF32) : View{};
}

std::string GemmLauncher::kernels() const {
    const std::string layouts =
        (gate_ && gate_->layout != main_.layout ? describe(gate_->layout) + ", then " : "") + describe(main_.layout);
    if (precision_ == Precision::kF32) return fmt::format("split tf32 mma on {}", layouts);
    if (precision_ == Precision::kInt8) return fmt::format("int8 mma on {}", layouts);
    return fmt::format("{} {} on {}", precision_ == Precision::kFp8 ? "fp8" : "bf16", device_.kernels.name, layouts);
}

Launch GemmLauncher::start(const Queue& queue, const Work& work, Operands operands) const {
    const bool own_input = operands.gate_in.rows != nullptr;
    if (gate_ && (own_input || gate_->layout != main_.layout)) {
        const EpilogueParams store_gate{
            .out = operands.epilogue.gate_values, .input_weights = operands.epilogue.input_weights, .alpha = 1};
        const Input& in = own_input ? operands.gate_in : operands.in;
        queue.launch(prepare(*gate_, work, {operands.gate, {}, in, operands.input_per_pair, store_gate}));
        operands.gate = {};
    } else {
        operands.epilogue.gate_values = {};
    }
    return prepare(main_, work, operands);
}

GemmParams GemmLauncher::fill_in(const Pass& pass, const Work& work, const Operands& operands) const {
    GemmParams params{
        .weights = packed(operands.projection),
        .gate = packed(operands.gate),
        .strip_bytes = Geometry(pass.layout).strip_bytes(size_k_),
        .strips = ceil_div(size_n_, kStripN),
        .size_n = size_n_,
        .size_k = operands.epilogue.alpha == 0 ? 0 : size_k_,
        .layout = pass.layout_index,
        .extreme = is_extreme(operands.projection) || is_extreme(operands.gate),
        .codebook = pass.codebook,
        .in = operands.in.rows,
        .in_row_bytes = static_cast<uint32_t>(operands.in.row_bytes),
        .in_scales = operands.in.scales,
        .top_scales = {top_scale(operands.gate.weights != nullptr ? operands.gate : operands.projection),
                       top_scale(operands.projection)},
        .pairs_per_input_row = operands.input_per_pair ? 1 : work.top_k,
        .work = work,
        .epilogue = operands.epilogue,
        .places = static_cast<const PackedWeights*>(operands.projection.weights)->places(),
        .in_form = operands.in.form,
    };
    params.part_k = params.size_k;
    params.epilogue.bias = operands.projection.bias;
    params.epilogue.gate_bias = operands.gate.bias;
    params.epilogue.scales = operands.projection.scales.row<const float>(0);
    params.epilogue.gate_scales = operands.gate.scales.row<const float>(0);
    params.epilogue.common = is_common(params.epilogue, params.gate != nullptr, size_n_);
    return params;
}

Launch GemmLauncher::prepare(const Pass& pass, const Work& work, const Operands& operands) const {
    const MoeShape shape = shape_of(work);
    GemmParams params = fill_in(pass, work, operands);
    if (precision_ == Precision::kF32) {
        const int quarters = 4 * params.total_n_tiles();
        const int64_t blocks = std::min(shape.most_tiles(kTf32BlockM) * quarters, int64_t{2} * device_.sm_count);
        params.schedule = {1, quarters, blocks};
        return {pass.kernel, {dim3(static_cast<unsigned>(blocks)), kTf32Threads}, params};
    }
    Launch launch{work.list.block_m.value() > kSmallM ? pass.kernel : pass.small_m_kernel, {}, params};
    configure_pipeline(device_, precision_, pass.layout, shape, launch);
    if (may_split_k()) split_k(device_, operands.sms.value_or(device_.sm_count), launch);
    return launch;
}

}  // namespace moeblas::impl::cuda
