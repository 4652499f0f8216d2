#include "checkpoint/recipe/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/quantize.hpp"
#include "os/files.hpp"
#include "os/parallel.hpp"

namespace moeblas::impl {
namespace {

template <class T>
const T* or_null(const std::vector<T>& values) {
    return values.empty() ? nullptr : values.data();
}

}  // namespace

// One projection of the chosen experts. Threads may fill in different experts.
class Recipe::ExpertStack {
public:
    ExpertStack(const std::vector<LinearWeight>& all, std::span<const int32_t> chosen, const Format* quantized)
        : quantized_(quantized), scales_(chosen.size(), 1), orders_(chosen.size()) {
        for (const int32_t expert : chosen) matrices_.push_back(&all[expert]);
        const LinearWeight& first = *matrices_[0];
        const Format& format = quantized != nullptr ? *quantized : *first.format;
        if (quantized != nullptr && !first.format->layout.is_float()) {
            first.stored.refuse(MOEBLAS_INVALID_ARGUMENT, "is {} already, and only floats can be quantized",
                                first.format->name);
        }
        if (first.columns % format.columns_multiple() != 0) {
            first.stored.refuse(MOEBLAS_INVALID_ARGUMENT, "has rows of {} values, and {} needs a multiple of {}",
                                first.columns, format.name, format.columns_multiple());
        }
        tensor_ = {sizeof(tensor_), format.type, std::ssize(chosen), first.rows, first.columns};
        matrix_bytes_ = first.rows * format.row_bytes(first.columns);
        if (std::ranges::any_of(matrices_, [](const LinearWeight* matrix) { return matrix->bias.has_value(); }))
            bias_.resize(chosen.size() * first.rows);
    }

    void allocate(bool rows_may_move) {
        if (!rows_may_move && point_into_file()) return;
        // Left unwritten, so that no page is resident before its turn.
        copy_.reset(static_cast<std::byte*>(::operator new(tensor_.experts* matrix_bytes_)));
        tensor_.data = copy_.get();
    }

    // Row i becomes the matrix's row `row_order[i]`. Returns the order of its columns.
    const std::vector<int32_t>& fill(int64_t place, std::span<const int32_t> row_order = {}) {
        const LinearWeight& matrix = *matrices_[place];
        const auto source = [&](int64_t row) { return row_order.empty() ? row : row_order[row]; };
        if (matrix.bias) {
            const std::vector<float> all = matrix.bias->floats();
            for (int64_t row = 0; row < matrix.rows; ++row)
                bias_[place * matrix.rows + row] = all[matrix.first_row + source(row) * matrix.row_step];
        }
        RowConverter conversion = matrix.converter();
        scales_[place] = conversion.scale;
        orders_[place] = std::move(conversion.order);
        if (copy_) {
            const int64_t row_bytes = matrix.format->row_bytes(matrix.columns);
            std::vector<std::byte> floats(quantized_ != nullptr ? matrix.rows * row_bytes : 0);
            std::byte* to = quantized_ != nullptr ? floats.data() : copy_.get() + place * matrix_bytes_;
            for (int64_t row = 0; row < matrix.rows; ++row) conversion.write_row(source(row), to + row * row_bytes);
            if (quantized_ != nullptr) quantize_into(place, floats);
            forget_file_pages(matrix.stored.data(), matrix.stored.bytes());
        }
        return orders_[place];
    }

    void scale(float factor) {
        for (float& value : scales_) value *= factor;
        for (float& value : bias_) value *= factor;
    }

    const moeblas_tensor* tensor() const { return &tensor_; }
    const float* bias() const { return or_null(bias_); }
    const float* scales() const {
        return std::ranges::count(scales_, 1.0F) < tensor_.experts ? scales_.data() : nullptr;
    }
    bool is_reordered() const {
        return std::ranges::any_of(orders_, [](const std::vector<int32_t>& order) { return !order.empty(); });
    }
    std::vector<int32_t> orders() const {
        std::vector<int32_t> all(tensor_.experts * tensor_.columns);
        for (auto to = all.begin(); const std::vector<int32_t>& order : orders_) {
            std::iota(to, to + tensor_.columns, 0);
            std::ranges::copy(order, to);
            to += tensor_.columns;
        }
        return all;
    }

private:
    struct Free {
        void operator()(std::byte* bytes) const { ::operator delete(bytes); }
    };

    // Possible if the matrices are evenly spaced parts of one tensor.
    bool point_into_file() {
        const LinearWeight& first = *matrices_[0];
        const auto start = [&](int64_t place) {
            return matrices_[place]->stored.data() + first.first_row * first.format->row_bytes(first.columns);
        };
        const auto in_one_tensor = [&](const LinearWeight* matrix) {
            return &matrix->stored.tensor() == &first.stored.tensor();
        };
        if (quantized_ != nullptr || first.convert || first.row_step != 1 ||
            !std::ranges::all_of(matrices_, in_one_tensor))
            return false;
        const int64_t stride = tensor_.experts > 1 ? start(1) - start(0) : matrix_bytes_;
        for (int64_t place = 0; place < tensor_.experts; ++place) {
            if (stride <= 0 || start(place) - start(0) != place * stride) return false;
        }
        tensor_.data = start(0);
        tensor_.expert_stride = stride;
        return true;
    }

    void quantize_into(int64_t place, const std::vector<std::byte>& floats) const {
        const LinearWeight& matrix = *matrices_[place];
        const Format& format = *matrix.format;
        const StoredTensor from{{format.layout,
                                 format.codec,
                                 {1, matrix.rows, matrix.columns},
                                 floats.data(),
                                 format.row_bytes(matrix.columns),
                                 std::ssize(floats)},
                                &format};
        try {
            quantize(from, *quantized_, 1, copy_.get() + place * matrix_bytes_);
        } catch (const Error& error) {
            const TensorView& stored = matrix.stored;
            const int64_t expert = (stored.data() - TensorView(stored.tensor()).data()) / stored.bytes();
            stored.refuse(MOEBLAS_BAD_FILE, "cannot be quantized: {}{}",
                          stored.tensor().shape.size() > 2 ? fmt::format("in expert {}, ", expert) : "", error.what());
        }
    }

    std::vector<const LinearWeight*> matrices_;  // not used once all are filled in
    const Format* quantized_;
    moeblas_tensor tensor_{};
    int64_t matrix_bytes_ = 0;
    std::unique_ptr<std::byte, Free> copy_;
    std::vector<float> bias_, scales_;
    std::vector<std::vector<int32_t>> orders_;
};

template <class T>
T* Recipe::keep(T value) {
    const auto part = std::make_shared<T>(std::move(value));
    parts_.push_back(part);
    return part.get();
}

Recipe::Recipe(const MoeBlock& block, const moeblas_load_options& options) : tensors_(block.tensors) {
    std::vector<int32_t> chosen(options.experts, options.experts + options.expert_count);
    const auto count = static_cast<int32_t>(chosen.size());
    if (chosen.empty()) {
        chosen.resize(block.routing.experts);
        std::iota(chosen.begin(), chosen.end(), 0);
    }
    desc_.experts = load_experts(block.routed, chosen, options);
    desc_.routing =
        keep(count == 0 ? block.routing : moeblas_route_desc{sizeof(moeblas_route_desc), count, block.routing.top_k});
    desc_.weight_on_input = block.weight_on_input;
    if (block.router && count == 0) {
        (block.token_experts ? desc_.hash_router : desc_.router) = load_matrix(*block.router, block.norms);
        if (block.token_experts) {
            desc_.token_experts = load_token_experts(*block.token_experts, block.routing.experts);
            desc_.vocabulary = block.token_experts->shape()[0];
        }
        desc_.router_bias = keep_floats(block.router_bias);
        desc_.selection_bias = keep_floats(block.selection_bias);
        desc_.expert_scale = keep_floats(block.expert_scale);
    }
    if (block.shared) desc_.shared = load_experts(*block.shared, std::array{0}, {.outline = options.outline});
    if (block.shared_gate) desc_.shared_gate = load_matrix(*block.shared_gate);
    if (block.latent) {
        desc_.latent_down = load_matrix(block.latent->down);
        desc_.latent_up = load_matrix(block.latent->up);
    }
}

const float* Recipe::keep_floats(const std::optional<TensorView>& array) {
    return array ? keep(array->floats())->data() : nullptr;
}

const int32_t* Recipe::load_token_experts(const TensorView& table, int32_t experts) {
    std::vector<int32_t>& entries = *keep(std::vector<int32_t>(table.size()));
    const bool wide = table.type() == "i64";
    for (int64_t at = 0; at < table.size(); ++at) {
        const int64_t expert = wide ? table.at<int64_t>(at) : table.at<int32_t>(at);
        if (expert < 0 || expert >= experts)
            table.refuse(MOEBLAS_BAD_FILE, "names expert {}, and there are {}", expert, experts);
        entries[at] = static_cast<int32_t>(expert);
    }
    return entries.data();
}

// A router or a latent projection has no room for scales or orders, so one that needs them becomes f32.
const moeblas_tensor* Recipe::load_matrix(const LinearWeight& matrix, const std::optional<MoeBlock::Norms>& norms) {
    moeblas_tensor tensor{sizeof(tensor), matrix.format->type, 1, matrix.rows, matrix.columns, matrix.stored.data()};
    if (!matrix.convert && !matrix.scale && !norms) return keep(tensor);
    std::vector<float>& values = *keep(std::vector<float>(matrix.rows * matrix.columns));
    matrix.decode(values.data());
    if (norms) {
        // The block's input carries the experts' weights, so the router's columns trade those for its own.
        const std::vector<float> own = norms->router.floats();
        const std::vector<float> carried = norms->experts.floats();
        for (int64_t k = 0; k < matrix.columns; ++k) {
            if (carried[k] == 0)
                norms->experts.refuse(MOEBLAS_UNSUPPORTED, "is 0 at {}, which hides that input from the router", k);
            const double factor = own[k] / (carried[k] * std::sqrt(static_cast<double>(matrix.columns)));
            for (int64_t at = k; at < std::ssize(values); at += matrix.columns)
                values[at] = static_cast<float>(values[at] * factor);
        }
    }
    tensor.type = MOEBLAS_F32;
    tensor.data = values.data();
    return keep(tensor);
}

const moeblas_experts* Recipe::load_experts(const ExpertWeights& from, std::span<const int32_t> chosen,
                                            const moeblas_load_options& options) {
    const Format* quantized = options.quantize != 0 ? &quantized_format(options.quantize) : nullptr;
    ExpertStack* gate = from.gate.empty() ? nullptr : keep(ExpertStack(from.gate, chosen, quantized));
    ExpertStack* up = keep(ExpertStack(from.up, chosen, quantized));
    ExpertStack* down = keep(ExpertStack(from.down, chosen, quantized));
    if (options.outline == 0) {
        // Instead of gathering down's inputs, gate and up produce them in its order.
        const bool rows_may_move = from.down[0].format->layout.codes == Codes::kUint && from.down[0].convert;
        if (gate != nullptr) gate->allocate(rows_may_move);
        up->allocate(rows_may_move);
        down->allocate(false);
        for_each_index(std::ssize(chosen), options.threads, [&](int64_t place) {
            const std::vector<int32_t>& order = down->fill(place);
            if (gate != nullptr) gate->fill(place, order);
            up->fill(place, order);
        });
    }
    down->scale(from.output_scale);
    moeblas_experts experts{.struct_size = sizeof(experts),
                            .up = up->tensor(),
                            .down = down->tensor(),
                            .up_bias = up->bias(),
                            .down_bias = down->bias(),
                            .activation = from.activation,
                            .limit = from.limit,
                            .alpha = from.alpha,
                            .up_scales = up->scales(),
                            .down_scales = down->scales()};
    const bool reordered = up->is_reordered() || (gate != nullptr && gate->is_reordered());
    if (reordered) experts.up_order = keep(up->orders())->data();
    if (gate != nullptr) {
        experts.gate = gate->tensor();
        experts.gate_bias = gate->bias();
        experts.gate_scales = gate->scales();
        if (reordered) experts.gate_order = keep(gate->orders())->data();
    }
    return keep(experts);
}

void Recipe::forget_pages() const {
    for (const FileTensor* tensor : tensors_) forget_file_pages(tensor->bytes.data(), std::ssize(tensor->bytes));
}

}  // namespace moeblas::impl
