// What the readers of both kinds of model make of a layer: where each matrix of its MoE block lies, and how to convert
// it. Finding that out reads next to none of the tensors' data. recipe.hpp takes it from there.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "checkpoint/tensor.hpp"
#include "formats/formats.hpp"
#include "moeblas/ops.h"

namespace moeblas::impl {

// For one thread.
struct RowConverter {
    std::function<void(int64_t row, std::byte* to)> write_row;
    float scale = 1;             // on every weight
    std::vector<int32_t> order;  // the input that each column multiplies, unless that is its own
};

// [rows][columns], of one expert.
struct LinearWeight {
    TensorView stored;  // its codes
    const Format* format;
    int64_t rows, columns;
    std::function<RowConverter()> convert = nullptr;  // empty if `stored` has the format already
    std::optional<TensorView> scale{}, bias{};
    int64_t first_row = 0, row_step = 1;  // which of the stored rows it has

    static LinearWeight as_stored(const TensorView& stored, int64_t rows, int64_t columns);
    // Of one that holds both: 0 is gate, and 1 is up.
    LinearWeight half(int which, bool interleaved) const;
    // Whether or not there is anything to convert, with rows counted as this matrix has them.
    RowConverter converter() const;
    // In natural order, with all scales applied.
    void decode(float* values) const;
    // Fails unless the library can compute with it, and it has these sizes.
    void require_sizes(int64_t expected_rows, int64_t expected_columns) const;
};

struct ExpertWeights {
    std::vector<LinearWeight> gate, up, down;
    moeblas_activation activation = MOEBLAS_SILU;
    float limit = 0, alpha = 0;
    float output_scale = 1;

    // Fails unless the matrices fit together, with one type for each projection.
    void check(int64_t hidden) const;
};

struct MoeBlock {
    ExpertWeights routed;
    std::optional<ExpertWeights> shared;
    moeblas_route_desc routing{};
    std::optional<LinearWeight> router, shared_gate;
    std::optional<TensorView> router_bias, selection_bias, expert_scale;
    // Gemma's router and experts see the same normalized input, but under weights of their own.
    struct Norms {
        TensorView router, experts;
    };
    std::optional<Norms> norms;
    struct Latent {
        LinearWeight down, up;
    };
    std::optional<Latent> latent;
    std::optional<TensorView> token_experts;  // i32 or i64 [vocabulary][R]; `router` is then a hash router
    bool weight_on_input = false;
    std::vector<const FileTensor*> tensors, routed_tensors;

    // Fails unless it is a table of the routing's experts.
    void set_token_experts(const TensorView& table);
    // For a block with a shared expert. The routed experts take their part through the router's weights.
    void scale_output(float factor);
};

// A layer's feed-forward tensors, by short names. It notes which have been taken, so that none is ignored.
class LayerTensors {
public:
    // For messages: the start of the tensors' full names.
    std::string prefix;

    void add(std::string_view name, const FileTensor& tensor);
    bool contains(std::string_view name) const { return entries_.contains(name); }
    bool any_starts_with(std::string_view start) const;
    const FileTensor* peek(std::string_view name) const;
    std::optional<TensorView> take_if_there(std::string_view name);
    TensorView take(std::string_view name);
    TensorView take_floats(std::string_view name, TensorView::Shape shape) {
        return take(name).of_shape(shape).of_floats();
    }
    // In the order in which they were first taken.
    const std::vector<const FileTensor*>& taken() const { return taken_; }
    // Fails if any has not been taken.
    std::vector<const FileTensor*> finish(std::string_view architecture) const;

private:
    struct Entry {
        const FileTensor* tensor;
        bool taken = false;
    };
    std::map<std::string_view, Entry> entries_;
    std::vector<const FileTensor*> taken_;
};

// The layer of a tensor named PREFIX N.REST.
struct LayerName {
    size_t index;
    std::string_view rest;
};
std::optional<LayerName> split_name(const FileTensor& tensor, std::string_view prefix);

}  // namespace moeblas::impl
