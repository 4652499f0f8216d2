// Inputs for tests, in host memory. Blocks are written here from the formats' definitions, with no help from the
// library.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "moeblas/moeblas.hpp"

namespace moeblas::test {

using Random = std::mt19937_64;

enum class Inputs : uint8_t {
    kGaussian,
    kOutliers,  // one channel in 200 is thirty times larger, so tokens differ widely in size
    kLossless,  // Gaussian on a grid that int8 per 32, f16 and bf16 all hold exactly
};

std::vector<float> gaussian(Random& random, int64_t count, float deviation = 1);
std::vector<float> inputs(Random& random, int64_t rows, int64_t columns, Inputs kind, moeblas_type type);
std::vector<float> rounded(std::vector<float> values, moeblas_type type);
// `row`, `count` times over.
template <class T>
std::vector<T> repeated(const std::vector<T>& row, int64_t count) {
    std::vector<T> all;
    for (int64_t i = 0; i < count; ++i) all.insert(all.end(), row.begin(), row.end());
    return all;
}

// Skewed as real routing is: expert 0 gets nine tokens in ten, expert 1 every second one, and the last expert none.
// A few slots name no expert, and some tokens name one twice.
std::vector<int32_t> skewed_ids(Random& random, int64_t tokens, int32_t top_k, int32_t experts);
std::vector<float> routing_weights(Random& random, int64_t pairs);

// Weights as a file stores them, with no gaps.
struct Tensor {
    moeblas_type type;
    int64_t experts, rows, columns;
    std::vector<uint8_t> bytes;

    // Every byte is zero.
    Tensor(moeblas_type type, int64_t experts, int64_t rows, int64_t columns);
    int64_t row_bytes() const { return std::ssize(bytes) / (experts * rows); }
    moeblas_tensor get() const { return sized(moeblas_tensor{0, type, experts, rows, columns, bytes.data()}); }

    // Any bits that survive packing, NaN scales included.
    Tensor& scramble(Random& random);
    // Random codes and scales, such that a product with unit Gaussians is about a unit Gaussian.
    Tensor& randomize(Random& random);
    // Every weight of a row is exactly value(expert, row), which the type's scale must hold.
    Tensor& fill(const std::function<float(int64_t expert, int64_t row)>& value);
    Tensor& fill(float value);
};

// A moeblas_experts that owns its arrays.
struct Experts {
    std::optional<Tensor> gate;
    Tensor up, down;
    moeblas_activation activation = MOEBLAS_IDENTITY;
    float limit = 0, alpha = 0;
    std::vector<float> gate_bias, up_bias, down_bias;
    std::vector<float> gate_scales, up_scales, down_scales;
    std::vector<int32_t> gate_order, up_order;

    // Valid until this object changes or moves.
    const moeblas_experts* get();

    struct {
        moeblas_tensor gate, up, down;
        moeblas_experts experts;
    } described{};
};

template <class T>
const T* or_null(const std::vector<T>& values) {
    return values.empty() ? nullptr : values.data();
}

// What `work` throws, as a status.
moeblas_status status_of(const std::function<void()>& work);

}  // namespace moeblas::test
