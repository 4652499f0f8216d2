#include "operation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

namespace moeblas::cli {
namespace {

// Bounds the workspace, whatever the input's length.
constexpr int64_t kTokensAtOnce = 4096;

// Private copies of tensors whose rows have no gaps.
class TensorCopies {
public:
    const moeblas_tensor* add(const moeblas_tensor* tensor) {
        if (tensor == nullptr) return nullptr;
        const int64_t bytes = matrix_bytes(*tensor);
        const int64_t stride = tensor->expert_stride != 0 ? tensor->expert_stride : bytes;
        const int64_t experts = std::max<int64_t>(tensor->experts, 1);
        Copy& copy = copies_.emplace_back(Copy{*tensor, std::vector<std::byte>(experts * bytes)});
        for (int64_t expert = 0; expert < experts; ++expert) {
            std::memcpy(&copy.bytes[expert * bytes], static_cast<const std::byte*>(tensor->data) + expert * stride,
                        bytes);
        }
        copy.tensor.data = copy.bytes.data();
        copy.tensor.expert_stride = 0;
        return &copy.tensor;
    }

private:
    struct Copy {
        moeblas_tensor tensor;
        std::vector<std::byte> bytes;
    };
    std::deque<Copy> copies_;
};

class LoadedLayer : public Loaded {
public:
    LoadedLayer(const Target& target, moeblas_layer_desc desc, int64_t max_tokens, bool copy) {
        moeblas_experts experts = *desc.experts;
        desc.experts = &experts;
        if (copy) {
            for (const moeblas_tensor** tensor : {&experts.gate, &experts.up, &experts.down}) {
                *tensor = copies_.add(*tensor);
            }
        }
        const auto weights = sized<moeblas_weights_options>({.borrow = target.options.borrow});
        layer_.emplace(
            target.device, desc,
            moeblas_layer_options{.max_tokens = max_tokens, .precision = target.precision, .weights = &weights});
    }

    int64_t workspace(int64_t tokens) const override { return layer_->workspace(tokens); }
    std::string kernels() const override { return layer_->kernels(); }
    void run(const moeblas_layer_args& args, const Buffer& workspace, moeblas_stream stream) const override {
        layer_->run(args, workspace, stream);
    }

private:
    TensorCopies copies_;
    std::optional<Layer> layer_;
};

class LoadedMatrix : public Loaded {
public:
    LoadedMatrix(const Target& target, const moeblas_tensor& matrix, int64_t max_tokens, bool copy)
        : weights_(target.device, copy ? *copies_.add(&matrix) : matrix, {.borrow = target.options.borrow}),
          plan_(target.device, {.type = matrix.type,
                                .precision = target.precision,
                                .rows = matrix.rows,
                                .columns = matrix.columns,
                                .max_tokens = max_tokens}) {}

    int64_t workspace(int64_t tokens) const override { return plan_.workspace(tokens); }
    std::string kernels() const override { return plan_.kernels(); }
    void run(const moeblas_layer_args& args, const Buffer& workspace, moeblas_stream stream) const override {
        plan_.run({.tokens = args.tokens, .weights = weights_.get(), .x = args.x, .y = args.y}, workspace, stream);
    }

private:
    TensorCopies copies_;
    Weights weights_;
    GemmPlan plan_;
};

// Some rows of `values` on the device, or nothing if there are no values.
template <class T>
Buffer upload_rows(const Device& device, const std::vector<T>& values, int64_t width, int64_t first, int64_t count) {
    return values.empty() ? Buffer() : Buffer(device, std::span(values).subspan(first * width, count * width));
}

}  // namespace

Operation::Operation(const moeblas_layer_desc& layer) : layer_(layer), matrix_(*layer.experts->up) {}

std::vector<const moeblas_tensor*> Operation::tensors() const {
    if (!is_layer()) return {&matrix_};
    std::vector<const moeblas_tensor*> all = {layer_->experts->gate, layer_->experts->up, layer_->experts->down};
    std::erase(all, nullptr);
    return all;
}

std::vector<const moeblas_tensor*> Operation::dense_tensors() const {
    if (!layer_) return {};
    std::vector<const moeblas_tensor*> all = {layer_->router, layer_->shared_gate, layer_->latent_down,
                                              layer_->latent_up};
    if (const moeblas_experts* shared = layer_->shared) all.insert(all.end(), {shared->gate, shared->up, shared->down});
    std::erase(all, nullptr);
    return all;
}

Operation Operation::scaled(double factor) const {
    Operation result = *this;
    if (result.layer_) result.layer_->output_scale = factor * (layer_->output_scale != 0 ? layer_->output_scale : 1);
    return result;
}

std::string Operation::types() const {
    std::vector<std::string_view> names;
    for (const moeblas_tensor* tensor : tensors()) names.emplace_back(describe_type(tensor->type).name);
    if (std::count(names.begin(), names.end(), names[0]) == std::ssize(names)) names.resize(1);
    return fmt::format("{}", fmt::join(names, "/"));
}

double Operation::error_bar(moeblas_precision precision) const {
    if (precision == MOEBLAS_PRECISION_F32) return is_layer() ? 2e-5 : 1e-5;
    if (precision == MOEBLAS_PRECISION_FP8) return is_layer() ? 7e-2 : 4e-2;
    return is_layer() ? 1.3e-2 : 6e-3;
}

std::unique_ptr<Loaded> Operation::load(const Target& target, int64_t max_tokens, bool own_memory) const {
    const bool copy = own_memory && target.options.borrow;
    if (is_layer()) return std::make_unique<LoadedLayer>(target, *layer_, max_tokens, copy);
    return std::make_unique<LoadedMatrix>(target, matrix_, max_tokens, copy);
}

std::vector<float> Operation::compute(const Target& target, const Batch& batch) const {
    std::vector<float> result(batch.tokens * outputs());
    if (batch.tokens == 0) return result;
    const int64_t step = std::min(batch.tokens, kTokensAtOnce);
    const std::unique_ptr<Loaded> loaded = load(target, step);
    const Buffer workspace(target.device, loaded->workspace(step));
    const Buffer y(target.device, step * outputs() * int64_t{sizeof(float)});
    for (int64_t first = 0; first < batch.tokens; first += step) {
        const int64_t count = std::min(step, batch.tokens - first);
        const Buffer x = upload_rows(target.device, batch.x, inputs(), first, count);
        const Buffer ids = upload_rows(target.device, batch.ids, top_k(), first, count);
        const Buffer weights = upload_rows(target.device, batch.routing_weights, top_k(), first, count);
        const Buffer token_ids = upload_rows(target.device, batch.token_ids, 1, first, count);
        loaded->run({.tokens = count,
                     .x = x.view(MOEBLAS_F32),
                     .y = y.view(MOEBLAS_F32),
                     .ids = ids.view(MOEBLAS_I32),
                     .routing_weights = weights.view(MOEBLAS_F32),
                     .token_ids = token_ids.view(MOEBLAS_I32)},
                    workspace, nullptr);
        y.read(std::span(result).subspan(first * outputs(), count * outputs()));
    }
    return result;
}

Expected Operation::reference(const Batch& batch) const {
    Expected expected{.y = std::vector<double>(batch.tokens * outputs())};
    if (!is_layer()) {
        reference::gemm({.tokens = batch.tokens, .weights = &matrix_, .x = batch.x.data(), .y = expected.y.data()});
        return expected;
    }
    const bool routes = batch.ids.empty();
    if (routes) expected.margins.resize(batch.tokens);
    reference::layer(*layer_, {.tokens = batch.tokens,
                               .x = batch.x.data(),
                               .ids = routes ? nullptr : batch.ids.data(),
                               .routing_weights = routes ? nullptr : batch.routing_weights.data(),
                               .y = expected.y.data(),
                               .margins = routes ? expected.margins.data() : nullptr});
    return expected;
}

int64_t matrix_bytes(const moeblas_tensor& tensor) {
    return tensor.rows * row_bytes(describe_type(tensor.type), tensor.columns);
}

double relative_error(std::span<const float> values, std::span<const double> expected) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        error += (values[i] - expected[i]) * (values[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace moeblas::cli
