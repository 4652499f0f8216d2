#include "shader/launch/steps.hpp"

#include <algorithm>
#include <bit>

#include "moeblas/ops.h"
#include "shader/pack/weights.hpp"

namespace moeblas::impl::shader {
namespace {

constexpr uint32_t kRowThreads = 128;
constexpr int64_t kMostSortGroups = 64;
constexpr int64_t kWidestBand = 8;
constexpr uint32_t kRowsOfAMemoryRead = 16;  // reading a weight takes about as long as multiplying so many by it

template <class KernelArguments>
void set_ids(KernelArguments& arguments, const Load& load, const ExpertIds& ids) {
    arguments.ids = ids.ids.address;
    arguments.ids_stride = stride_of(ids.ids);
    arguments.map = ids.map.address;
    arguments.map_size = std::min<int64_t>(ids.map_size, INT32_MAX);
    arguments.experts = load.experts;
    arguments.top_k = load.top_k;
}

Program sort_program(const Capabilities& device) {
    const uint32_t threads = group_size(device, device.is_software ? 128 : 512);
    return {"sort", kPointersOf<SortArguments>, Engine::kFloat,
            group_constants(threads, 0, 0, 2 * threads + MOEBLAS_MAX_EXPERTS)};
}

}  // namespace

Sorter::Sorter(Context& context) : kernel_(context.kernel(sort_program(context.capabilities()))) {}

void Sorter::run(SortArguments arguments, const Load& load, const ExpertIds& ids, Stream stream) const {
    set_ids(arguments, load, ids);
    const int64_t pairs = std::max<int64_t>(load.pairs(), 1);
    arguments.pairs = load.pairs();
    arguments.slice = round_up(ceil_div(pairs, kMostSortGroups), kernel_.threads());
    launch(kernel_, arguments, arguments.sorted.base != nullptr ? 1 : ceil_div(pairs, arguments.slice), stream);
}

void Sorter::sort(const Load& load, const ExpertIds& ids, Address offsets, Address positions, Stream stream) const {
    run({.offsets = offsets, .positions = positions, .tile_rows = 1}, load, ids, stream);
}

void Sorter::list(const Work& work, const ExpertIds& ids, Stream stream) const {
    run({.positions = work.list,
         .tiles = static_cast<uint32_t>(work.listed_tiles()),
         .tile_rows = static_cast<uint32_t>(work.tile_rows)},
        work.load, ids, stream);
}

void Sorter::list(const Work& work, Address offsets, Address positions, Address presence, Stream stream) const {
    run({.offsets = offsets,
         .positions = work.list,
         .sorted = positions,
         .presence = presence,
         .tiles = static_cast<uint32_t>(work.listed_tiles()),
         .tile_rows = static_cast<uint32_t>(work.tile_rows)},
        work.load, {}, stream);
}

Preparer::Preparer(Context& context, Engine engine, int64_t columns)
    : is_float_(engine == Engine::kFloat),
      columns_(columns),
      kernel_(context.kernel({"prepare", kPointersOf<PrepareArguments>, is_float_ ? Engine::kFloat : Engine::kDot,
                              group_constants(kRowThreads, 0, 0, 2 * kRowThreads)})) {}

int64_t Preparer::bytes(int64_t rows) const {
    const int64_t blocks = ceil_div(columns_, kBlockValues);
    return rows * (is_float_ ? 128 * blocks : 2 * round_up(36 * blocks, 16));  // as in kernels/gemm/prepared.inc
}

uint32_t Preparer::run(const Work& work, const Input& input, const View& order, Address to, Stream stream) const {
    const Load& load = work.load;
    const bool per_pair = input.per_pair || input.weights || order;
    const int64_t rows = per_pair ? load.pairs() : load.tokens;
    PrepareArguments arguments{.x = input.x.address,
                               .prepared = to,
                               .order = order.address,
                               .weights = input.weights.address,
                               .list = input.lists ? work.list : Address{},
                               .rows = static_cast<uint32_t>(rows),
                               .columns = static_cast<uint32_t>(columns_),
                               .divisor = per_pair && !input.per_pair ? static_cast<uint32_t>(load.top_k) : 1,
                               .x_element = static_cast<uint32_t>(input.x.element),
                               .x_stride = stride_of(input.x),
                               .pairs = static_cast<uint32_t>(load.pairs()),
                               .order_stride = stride_of(order),
                               .weights_stride = stride_of(input.weights),
                               .is_activated = input.per_pair ? 1U : 0U};
    set_ids(arguments, load, input.ids);
    const int64_t groups = groups_for(rows * ceil_div(columns_, kBlockValues), kernel_.threads() / 8);
    launch(kernel_, arguments, std::max(groups, input.lists ? ceil_div(load.pairs(), kernel_.threads()) : 0), stream);
    return per_pair ? 1 : load.top_k;
}

Product::Product(Context& context, int64_t columns, const ChooseTilings& choose)
    : columns_(columns), tilings_(choose(context.capabilities())), kernels_(tilings_.size()) {
    context.side_by_side(tilings_.size(), [&](size_t i) {
        kernels_[i] = &context.fitted_kernel([&](const Capabilities& device) {
            tilings_[i] = choose(device)[i];
            return tilings_[i].program;
        });
    });
}

size_t Product::index_for(int64_t rows) const {
    size_t index = 0;
    while (index + 1 < tilings_.size() && tilings_[index].rows < rows) ++index;
    return index;
}

Product::Start Product::start_for(const Tiles& tiles, int64_t channels) const {
    const size_t index = index_for(tiles.rows);
    const Tiling& tiling = tilings_[index];
    const int64_t panels = ceil_div(channels, tiling.strips * kStripChannels);
    const int64_t weights = columns_ * tiling.strips * kStripChannels * tiling.program.constants[kMatrices];
    const uint64_t band = std::bit_floor<uint64_t>(std::clamp<int64_t>(tiles.count / tiles.experts, 1, kWidestBand));
    return {*kernels_[index], round_up(tiles.count, band) * panels,
            2 * weights * std::max(tiling.rows, kRowsOfAMemoryRead), static_cast<uint32_t>(std::countr_zero(band))};
}

Projector::Pass::Pass(Context& context, const Problem& problem, const Layout& layout, uint32_t matrices, bool prepares)
    : engine(choose_engine(context.capabilities(), layout, problem.precision)),
      preparer(context, engine, problem.columns),
      table(context.table(layout)),
      product(context, problem.columns, [&](const Capabilities& device) {
          std::vector<Tiling> tilings = choose_tilings(device, engine, layout, matrices);
          tilings[0].program.constants[kPrepares] = prepares ? 1 : 0;
          return tilings;
      }) {}

void Projector::Pass::run(const Work& work, ProductArguments arguments, const Weights* weights, const Weights* gate,
                          Stream stream) const {
    arguments.codebook = table;
    const auto& pieces = static_cast<const PackedWeights*>(weights)->pieces();
    for (size_t i = 0; i < pieces.size(); ++i) {
        arguments.weights = {pieces[i].memory.get()};
        if (gate != nullptr) arguments.gate = {static_cast<const PackedWeights*>(gate)->pieces()[i].memory.get()};
        arguments.first_strip = pieces[i].first_strip;
        arguments.strips = pieces[i].strips;
        product.run(work, arguments, stream);
    }
}

// Gate and up may each have an order of their own, and then need inputs of their own.
Projector::Projector(Context& context, const Problem& problem)
    : problem_(problem),
      together_(problem.gate == problem.layout && !problem.reordered),
      main_(context, problem, problem.layout, together_ ? 2 : 1, problem.prepares) {
    if (problem.gate && !together_) gate_.emplace(context, problem, *problem.gate, 1, false);
}

std::string Projector::kernels() const {
    constexpr std::array kEngines = {"f32", "int8 dot", "int8 matrix"};
    const auto describe_pass = [&](const Pass& pass, const Layout& layout) {
        return fmt::format("{} on {}, up to {} rows a tile", kEngines[static_cast<size_t>(pass.engine)],
                           describe(layout), pass.product.most_rows());
    };
    const std::string main = describe_pass(main_, problem_.layout);
    return gate_ ? fmt::format("{}, after a gate of {}", main, describe_pass(*gate_, *problem_.gate)) : main;
}

int64_t Projector::tile_rows(int64_t wanted) const {
    const int64_t rows = main_.product.tile_rows(wanted);
    return gate_ ? std::min(rows, gate_->product.most_rows()) : rows;
}

Projector::Scratch Projector::take(Carver& carver, const Load& load, bool prepared_per_pair) const {
    const int64_t rows = prepared_per_pair || problem_.reordered ? load.pairs() : load.tokens;
    return {carver.take(std::max(main_.preparer.bytes(rows), gate_ ? gate_->preparer.bytes(rows) : 0)),
            carver.take(gate_ ? 4 * load.pairs() * problem_.rows : 0)};
}

ProductArguments Projector::arguments(const Projection& projection, const Projection& gate,
                                      const Output& output) const {
    const auto [first, second] =
        output.alpha_and_beta.value_or(std::pair(output.activation.limit, output.activation.alpha));
    return {.y = output.y.address,
            .bias = projection.bias.address,
            .gate_bias = gate.bias.address,
            .scales = projection.scales.address,
            .gate_scales = gate.scales.address,
            .channels = static_cast<uint32_t>(problem_.rows),
            .blocks = static_cast<uint32_t>(ceil_div(problem_.columns, kBlockValues)),
            .divisor = 1,
            .y_stride = stride_of(output.y),
            .bias_stride = stride_of(projection.bias),
            .gate_bias_stride = stride_of(gate.bias),
            .mode = static_cast<uint32_t>(output.y.element) | uint32_t{output.activation.function} << kActivationShift |
                    (output.alpha_and_beta ? kAffine : 0),
            .first = first,
            .second = second};
}

void Projector::run(const Work& work, const Input& input, const Projection& projection, const Projection& gate,
                    const Scratch& scratch, const Output& output, Stream stream) const {
    ProductArguments main = arguments(projection, together_ ? gate : Projection{}, output);
    main.prepared = scratch.prepared;
    bool is_prepared = false;
    if (gate_) {
        ProductArguments first = arguments(gate, {}, {.y = {scratch.gate_values, problem_.rows}});
        first.prepared = scratch.prepared;
        first.divisor = main.divisor = gate_->preparer.run(work, input, gate.order, scratch.prepared, stream);
        gate_->run(work, first, gate.weights, nullptr, stream);
        main.gate = scratch.gate_values;
        is_prepared = gate_->preparer.is_float() == main_.preparer.is_float() && projection.shares_order(gate);
    }
    if (!is_prepared) main.divisor = main_.preparer.run(work, input, projection.order, scratch.prepared, stream);
    main_.run(work, main, projection.weights, together_ ? gate.weights : nullptr, stream);
}

void Projector::multiply(const Work& work, Address prepared, const Projection& projection, const Output& output,
                         bool skip, Stream stream) const {
    ProductArguments main = arguments(projection, {}, output);
    main.prepared = prepared;
    if (skip) main.blocks = 0;
    main_.run(work, main, projection.weights, nullptr, stream);
}

Combiner::Combiner(Context& context)
    : kernel_(context.kernel(
          {"combine", kPointersOf<CombineArguments>, Engine::kFloat, group_constants(kRowThreads, 0, 0, 0)})) {}

void Combiner::run(const Load& load, const View& parts, int64_t columns, const ExpertIds& ids, const View& weights,
                   const View& addend, const View& y, Stream stream) const {
    CombineArguments arguments{.parts = parts.address,
                               .weights = weights.address,
                               .addend = addend.address,
                               .y = y.address,
                               .tokens = static_cast<uint32_t>(load.tokens),
                               .columns = static_cast<uint32_t>(columns),
                               .weights_stride = stride_of(weights),
                               .addend_element = static_cast<uint32_t>(addend.element),
                               .addend_stride = stride_of(addend),
                               .y_element = static_cast<uint32_t>(y.element),
                               .y_stride = stride_of(y)};
    set_ids(arguments, load, ids);
    launch(kernel_, arguments, groups_for(load.tokens * ceil_div(columns, 4), kernel_.threads()), stream);
}

}  // namespace moeblas::impl::shader
