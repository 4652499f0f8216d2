#include "cuda/steps.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cuda/weights.hpp"

namespace moeblas::impl::cuda {
namespace {

// Whether every row starts on a multiple of `bytes`.
bool is_aligned(const View& view, int64_t bytes) {
    return reinterpret_cast<uintptr_t>(view.address.pointer()) % bytes == 0 &&
           view.stride * element_bytes(view.element) % bytes == 0;
}

Grid row_grid(int64_t rows, int64_t columns) {
    return {dim3(static_cast<unsigned>(rows), static_cast<unsigned>(ceil_div(columns, kRowSpan))), kRowThreads};
}

const uint8_t* packed(const Projection& projection) {
    return projection.weights != nullptr ? static_cast<const PackedWeights*>(projection.weights)->data() : nullptr;
}

bool is_extreme(const Projection& projection) {
    return projection.weights != nullptr && static_cast<const PackedWeights*>(projection.weights)->extreme_scales();
}

bool is_common(const Epilogue& epilogue, bool gated, int channels) {
    const Activation::Function function = epilogue.activation.function;
    const bool swish = function == Activation::kSilu || function >= Activation::kSiluClampBefore;
    return (gated ? swish : function == Activation::kIdentity) && channels % 2 == 0 &&
           epilogue.out.stride < (1 << 29) &&
           is_aligned(epilogue.out, 2 * int64_t{element_bytes(epilogue.out.element)}) && epilogue.beta == 0 &&
           !epilogue.input_weights && !epilogue.gate_values;
}

}  // namespace

Element operand_element(Precision precision) { return precision == Precision::kF32 ? Element::kF32 : Element::kBf16; }

View take_rows(Arena& arena, int64_t rows, int64_t columns, Element element) {
    const int64_t stride = round_up(columns, 8);
    return {{arena.take<std::byte>(rows * stride * element_bytes(element))}, stride, element};
}

View prepare_input(const Queue& queue, const View& x, const View& spare, int64_t rows, int64_t columns) {
    if (x.element == spare.element && is_aligned(x, 16) && x.stride < (1 << 29)) return x;
    queue.launch(convert_kernel(), row_grid(rows, columns), Convert{x, spare, static_cast<int32_t>(columns)});
    return spare;
}

int tile_rows(const Card& card, Precision precision, const Load& load) {
    return precision == Precision::kF32 ? kExactRows : choose_tile_rows(card.engine, load);
}

TileList take_tiles(Arena& arena, const Load& load) {
    return {arena.take<Tile>(most_tiles(load, 8)), arena.take<int32_t>(1)};
}

void launch_sort(const Queue& queue, Sort sort) {
    constexpr int64_t kMostSlices = 64;  // each counts all the pairs again
    sort.slice = static_cast<int32_t>(round_up(int64_t{sort.pairs} / kMostSlices + 1, kSortThreads));
    const auto slices = static_cast<unsigned>(ceil_div(int64_t{sort.pairs}, sort.slice));
    queue.launch(sort_kernel(), {dim3(slices + 1), kSortThreads}, sort);
}

void launch_combine(const Queue& queue, int64_t tokens, const Combine& combine) {
    queue.launch(combine_kernel(), row_grid(tokens, combine.columns), combine);
}

Projector::Projector(const Card& card, Precision precision, const Layout& layout, const std::optional<Layout>& gate,
                     int64_t rows, int64_t columns)
    : card_(card),
      precision_(precision),
      rows_(static_cast<int32_t>(rows)),
      columns_(static_cast<int32_t>(columns)),
      main_(make_pass(layout)) {
    if (gate && *gate != layout) gate_ = make_pass(*gate);
}

Projector::Pass Projector::make_pass(const Layout& layout) const {
    const CurrentCard current(card_.index);
    const auto loaded = [](Kernel<Product> kernel, int shared_bytes) {
        check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel.entry),
                                   cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
              "loading a kernel");
        return kernel;
    };
    if (precision_ == Precision::kF32) return {layout, loaded(exact_kernel(layout), 0)};
    const int room = card_.shared_bytes - kStreamStaticBytes;
    return {layout, loaded(card_.engine.product(layout), room), loaded(card_.engine.thin_product(layout), room)};
}

View Projector::take_gate_values(Arena& arena, int64_t pairs) const {
    return gate_ ? take_rows(arena, pairs, rows_, Element::kF32) : View{};
}

std::string Projector::kernels() const {
    const std::string layouts = (gate_ ? describe(gate_->layout) + ", then " : "") + describe(main_.layout);
    if (precision_ == Precision::kF32) return fmt::format("split tf32 mma on {}", layouts);
    return fmt::format("bf16 {} on {}", card_.engine.name, layouts);
}

Launch Projector::start(const Queue& queue, const Load& load, const Work& work, const Operands& operands) const {
    if (!gate_) return prepare(main_, load, work, operands);
    const Epilogue store_gate{
        .out = operands.epilogue.gate_values, .input_weights = operands.epilogue.input_weights, .alpha = 1};
    queue.launch(prepare(*gate_, load, work, {operands.gate, {}, operands.in, operands.input_per_pair, store_gate}));
    return prepare(main_, load, work,
                   {operands.projection, {}, operands.in, operands.input_per_pair, operands.epilogue});
}

Launch Projector::prepare(const Pass& pass, const Load& load, const Work& work, const Operands& operands) const {
    Product product{
        .weights = packed(operands.projection),
        .gate = packed(operands.gate),
        .strip_bytes = Geometry(pass.layout).strip_bytes(columns_),
        .strips = ceil_div(rows_, kStripChannels),
        .channels = rows_,
        .depth = operands.epilogue.alpha == 0 ? 0 : columns_,
        .extreme_scales = is_extreme(operands.projection) || is_extreme(operands.gate),
        .in = operands.in,
        .pairs_per_input_row = operands.input_per_pair ? 1 : load.top_k,
        .work = work,
        .epilogue = operands.epilogue,
    };
    product.epilogue.bias = operands.projection.bias;
    product.epilogue.gate_bias = operands.gate.bias;
    product.epilogue.common = is_common(product.epilogue, product.gate != nullptr, rows_);
    if (precision_ == Precision::kF32) {
        const int quarters = 4 * product.total_panels();
        const int64_t blocks = std::min(most_tiles(load, kExactRows) * quarters, int64_t{2} * card_.multiprocessors);
        product.deal = {1, quarters, blocks};
        return {pass.kernel, {dim3(static_cast<unsigned>(blocks)), kExactThreads}, product};
    }
    Launch launch{work.list.max_rows.value() > kThinRows ? pass.kernel : pass.thin_kernel, {}, product};
    shape_stream(card_, pass.layout, load, launch);
    return launch;
}

}  // namespace moeblas::impl::cuda
