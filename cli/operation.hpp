// The two things that commands run on a device: a layer and a plain product.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "target.hpp"

namespace moeblas::cli {

// Dense rows in host memory. Without ids, a layer routes for itself.
struct Batch {
    int64_t tokens = 0;
    std::vector<float> x;
    std::vector<int32_t> ids;
    std::vector<float> routing_weights;
    std::vector<int32_t> token_ids;  // for a hash router
};

struct Expected {
    std::vector<double> y;
    std::vector<double> margins;  // as in moeblas/reference.h; empty if nothing was routed
};

// Weights on a device, with their plan.
class Loaded {
public:
    virtual ~Loaded() = default;
    virtual int64_t workspace(int64_t tokens) const = 0;
    virtual std::string kernels() const = 0;
    // A plain product takes only the tokens, x and y.
    virtual void run(const moeblas_layer_args& args, const Buffer& workspace, moeblas_stream stream) const = 0;
};

// Points to its weights, which must outlive it.
class Operation {
public:
    explicit Operation(const moeblas_layer_desc& layer);
    explicit Operation(const moeblas_tensor& matrix) : matrix_(matrix) {}

    bool is_layer() const { return layer_.has_value(); }
    bool needs_ids() const { return is_layer() && layer_->router == nullptr; }
    bool routes() const { return is_layer() && layer_->router != nullptr; }
    bool is_hashed() const { return is_layer() && layer_->hash_router != nullptr; }
    int64_t vocabulary() const { return is_hashed() ? layer_->vocabulary : 0; }
    int64_t inputs() const {
        return (is_layer() && layer_->latent_down != nullptr ? *layer_->latent_down : matrix_).columns;
    }
    int64_t outputs() const { return is_layer() ? inputs() : matrix_.rows; }
    int32_t experts() const { return is_layer() ? layer_->routing->experts : 1; }
    int32_t top_k() const { return is_layer() ? layer_->routing->top_k : 1; }
    // The routed experts' gate (if any), up and down, or the one matrix.
    std::vector<const moeblas_tensor*> tensors() const;
    // What every token meets: the router, the shared expert and its gate, and the latent projections.
    std::vector<const moeblas_tensor*> dense_tensors() const;
    // The same layer with its output multiplied.
    Operation scaled(double factor) const;
    // "q4_k", or "q4_k/q4_k/q6_k" where they differ.
    std::string types() const;
    // The relative L2 error that docs/guide/numerics.md allows over 16 tokens or more.
    double error_bar(moeblas_precision precision) const;

    // With `own_memory`, borrowed weights are a private copy, so that several loads do not share cache lines.
    std::unique_ptr<Loaded> load(const Target& target, int64_t max_tokens, bool own_memory = false) const;
    // Loads the weights, and takes any number of tokens through them in f32.
    std::vector<float> compute(const Target& target, const Batch& batch) const;
    Expected reference(const Batch& batch) const;

private:
    std::optional<moeblas_layer_desc> layer_;
    moeblas_tensor matrix_;  // of a layer, the experts' up
};

// Of one expert, with no gaps.
int64_t matrix_bytes(const moeblas_tensor& tensor);
// The relative L2 error; NaN or infinite if a value is.
double relative_error(std::span<const float> values, std::span<const double> expected);
}  // namespace moeblas::cli
