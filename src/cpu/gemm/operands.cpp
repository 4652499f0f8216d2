#include "cpu/gemm/operands.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {
namespace {

// So many pairs of an expert take the vector units as long as they take the matrix unit, which must first decode the
// weights, and before that pack borrowed ones, which takes longer the more bits they have.
constexpr int32_t kLeastMatrixPairs = 14;
int32_t least_borrowed_matrix_pairs(const Layout& layout) {
    return layout.codes == Codes::kGrid ? 24 : std::max(24, 8 * (layout.bits - 1));
}

std::string describe_product(const char* set, const std::array<const Pipeline*, 2>& pipelines, const Layout& layout) {
    const Pipeline* vectors = pipelines[kVectorUnits];
    const char* inputs = vectors == nullptr                  ? "bf16"
                         : pipelines[kMatrixUnit] != nullptr ? "int8 or bf16"
                         : vectors->input.group != 0         ? "int8"
                                                             : "f32";
    return fmt::format("{} {} x {}", set, inputs, describe(layout));
}

}  // namespace

Choice::Choice(const Context& context, const Layout& main_layout, const std::optional<Layout>& gate_layout,
               Precision precision) {
    const Kernels& kernels = *context.set.kernels;
    if (precision == Precision::kFp8) fail(MOEBLAS_UNSUPPORTED, "the CPU has no fp8 activations: use auto or f32");
    if (precision == Precision::kBf16) {
        if (kernels.bf16_pipelines == nullptr)
            fail(MOEBLAS_UNSUPPORTED, "the CPU has no bf16 activations without AMX: use auto or f32");
        least_matrix_pairs = 1;
    }
    // Float weights keep their f32 activations.
    if (precision == Precision::kAuto && context.batch_dependent && kernels.bf16_pipelines != nullptr &&
        has_integer_codes(main_layout) && has_integer_codes(gate_layout.value_or(main_layout)))
        least_matrix_pairs = kLeastMatrixPairs;

    const auto choose = [&](const Layout& layout, std::array<const Pipeline*, 2>& pipelines) {
        const size_t index = layout_index(layout);
        if (index >= kLayouts.size()) fail(MOEBLAS_UNSUPPORTED, "the CPU has no kernel for {}", describe(layout));
        const Precision of_vectors = precision == Precision::kF32 ? Precision::kF32 : Precision::kAuto;
        if (least_matrix_pairs > 1)
            pipelines[kVectorUnits] = &kernels.pipelines[index][static_cast<size_t>(of_vectors)];
        if (least_matrix_pairs < INT32_MAX) pipelines[kMatrixUnit] = &kernels.bf16_pipelines[index];
        return describe_product(context.set.name, pipelines, layout);
    };
    text = choose(main_layout, main);
    if (!gate_layout) return;
    if (const std::string of_gate = choose(*gate_layout, gate); of_gate != text) text += ", gate: " + of_gate;
}

Operands::Operands(const Choice& choice, const Sizes& sizes, WorkspaceAllocator& allocator) : source_(sizes.source) {
    const int64_t pairs = sizes.tokens * sizes.top_k;
    const auto lay_out = [&](Units units, int64_t rows) {
        const Pipeline *main = choice.main[units], *gate = choice.gate[units];
        pass_.main.paths[units] = {main, Inputs(main->input, rows, sizes.columns, allocator)};
        const bool may_differ = gate != nullptr && (gate->input != main->input || source_ == kReorderedTokens);
        pass_.gate.paths[units] = {
            gate, may_differ ? Inputs(gate->input, rows, sizes.columns, allocator) : pass_.main.paths[units].inputs};
    };
    pass_.input_row = source_ == kTokens ? Pass::kToken : source_ == kEarlierPass ? Pass::kSorted : Pass::kPosition;
    if (choice.main[kVectorUnits] != nullptr) lay_out(kVectorUnits, source_ == kTokens ? sizes.tokens : pairs);
    if (choice.main[kMatrixUnit] == nullptr ||
        (choice.least_matrix_pairs > 1 && sizes.tokens < choice.least_matrix_pairs))
        return;
    pass_.least_matrix_pairs = choice.least_matrix_pairs;
    lay_out(kMatrixUnit, pairs + kUnitTokens);
    if (source_ != kEarlierPass) matrix_rows_ = allocator.take<int32_t>(pairs);
}

Pass& Operands::bind(const Pairs& pairs, int64_t rows, const Projection& main, const Projection& gate) {
    pass_.pairs = pairs;
    pass_.rows = rows;
    pass_.main.projection = main;
    pass_.gate.projection = gate;
    const auto& weights = *static_cast<const CpuWeights*>(main.weights);
    if (pass_.least_matrix_pairs == kLeastMatrixPairs && weights.borrowed())
        pass_.least_matrix_pairs = least_borrowed_matrix_pairs(weights.layout());
    for (const Units units : {kVectorUnits, kMatrixUnit}) {
        const Inputs& inputs = pass_.main.paths[units].inputs;
        Inputs& of_gate = pass_.gate.paths[units].inputs;
        if (of_gate.form() == inputs.form() && main.shares_order(gate)) of_gate = inputs;
    }
    for (int32_t expert = 0; matrix_rows_ != nullptr && expert < pairs.experts; ++expert) {
        const bool on_unit = pass_.units_for(expert) == kMatrixUnit;
        for (int32_t sorted = pairs.offsets[expert]; sorted < pairs.offsets[expert + 1]; ++sorted)
            matrix_rows_[pairs.positions != nullptr ? pairs.positions[sorted] : sorted] = on_unit ? sorted : -1;
    }
    return pass_;
}

void Operands::prepare(const Kernels& kernels, const View& x, int64_t token, const uint8_t* present,
                       const ExpertIds& ids) const {
    const int32_t top_k = pass_.pairs.top_k;
    std::array<const std::byte*, 2> made{};  // by Units: a row that the token's other pairs can share or copy
    for (int32_t slot = 0; slot < top_k; ++slot) {
        const int64_t position = token * top_k + slot;
        if (present != nullptr && present[position] == 0) continue;
        const Units units = matrix_rows_ != nullptr && matrix_rows_[position] >= 0 ? kMatrixUnit : kVectorUnits;
        const int64_t row = units == kMatrixUnit ? matrix_rows_[position] : source_ == kTokens ? token : position;
        const Inputs& inputs = pass_.main.paths[units].inputs;
        if (made[units] != nullptr) {
            if (units == kMatrixUnit) std::memcpy(inputs.row(row), made[units], inputs.stride());
            continue;
        }
        const auto gather = [&](const Operand& operand) {
            const View& order = operand.projection.order;
            operand.paths[units].inputs.gather(
                kernels, x, source_ == kPairs ? position : token,
                order ? order.row<const int32_t>(ids.expert(token, slot, pass_.pairs.experts)) : nullptr, row);
        };
        gather(pass_.main);
        if (pass_.gate.paths[units].inputs.row(0) != inputs.row(0)) gather(pass_.gate);
        if (source_ == kTokens) made[units] = inputs.row(row);
    }
}

}  // namespace moeblas::impl::cpu
