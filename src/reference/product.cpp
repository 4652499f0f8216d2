#include <array>
#include <numeric>

#include "os/parallel.hpp"
#include "os/processors.hpp"
#include "reference/reference.hpp"

namespace moeblas::impl::reference {
namespace {

// Independent sums, so that the compiler may vectorize without reordering anything.
double dot(const float* w, const double* x, int64_t count) {
    constexpr int kLanes = 16;
    std::array<double, kLanes> sums{};
    int64_t k = 0;
    for (; k + kLanes <= count; k += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) sums[lane] += w[k + lane] * x[k + lane];
    }
    for (; k < count; ++k) sums[0] += w[k] * x[k];
    return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void dequantize(const StoredTensor& tensor, float* values) {
    const int64_t rows = tensor.shape.rows;
    const int64_t columns = tensor.shape.columns;
    const int64_t all_rows = tensor.shape.experts * rows;
    for_each_index(all_rows, static_cast<double>(all_rows * columns) > kWorthThreads ? 0 : 1, [&](int64_t row) {
        tensor.format->decode(tensor.row(row / rows, row % rows), columns, values + row * columns);
    });
}

std::vector<double> product(const StoredTensor& tensor, int64_t expert, std::span<const double> x, const float* bias) {
    const int64_t rows = tensor.shape.rows;
    const int64_t columns = tensor.shape.columns;
    const int64_t tokens = std::ssize(x) / columns;
    const int threads = static_cast<double>(x.size()) * rows > kWorthThreads ? default_threads() : 1;
    std::vector<double> y(static_cast<size_t>(tokens * rows));
    std::vector<float> decoded(static_cast<size_t>(threads * columns));
    for_each_index(rows, threads, [&](int64_t n, int thread) {
        float* w = decoded.data() + thread * columns;
        tensor.format->decode(tensor.row(expert, n), columns, w);
        const double offset = bias != nullptr ? bias[expert * rows + n] : 0.0;
        for (int64_t t = 0; t < tokens; ++t) y[t * rows + n] = dot(w, &x[t * columns], columns) + offset;
    });
    return y;
}

std::vector<double> transposed_product(const StoredTensor& tensor, std::span<const double> x) {
    const int64_t rows = tensor.shape.rows;
    const int64_t columns = tensor.shape.columns;
    const int64_t tokens = std::ssize(x) / rows;
    std::vector<double> y(static_cast<size_t>(tokens * columns));
    std::vector<float> w(static_cast<size_t>(columns));
    for (int64_t n = 0; n < rows; ++n) {
        tensor.format->decode(tensor.row(0, n), columns, w.data());
        for (int64_t t = 0; t < tokens; ++t) {
            const double factor = x[t * rows + n];
            for (int64_t k = 0; k < columns; ++k) y[t * columns + k] += factor * w[k];
        }
    }
    return y;
}

}  // namespace moeblas::impl::reference
