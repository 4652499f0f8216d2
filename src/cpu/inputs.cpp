#include "cpu/inputs.hpp"

#include <algorithm>
#include <cstring>

namespace moeblas::impl::cpu {

// An odd number of cache lines a row keeps the rows of a tile in different cache sets.
Inputs::Inputs(const InputForm& form, int64_t rows, int64_t columns, Arena& arena)
    : form_(form),
      columns_(columns),
      stride_((ceil_div(ceil_div(columns, kStep) * step_bytes(form), kCacheLine) | 1) * kCacheLine),
      data_(arena.take<std::byte>(rows * stride_)) {}

void Inputs::prepare(const Kernels& kernels, const View& x, int64_t index) const {
    constexpr int64_t kPiece = 1024;
    alignas(kCacheLine) float values[kPiece];
    for (int64_t column = 0; column < columns_; column += kPiece) {
        const auto count = static_cast<int>(std::min(kPiece, columns_ - column));
        kernels.load(element_at(x, index, column), x.element, count, values);
        write(kernels, index, column, values, count);
    }
}

void Inputs::write(const Kernels& kernels, int64_t index, int64_t column, float* values, int count) const {
    const int steps = ceil_div(count, kStep);
    std::fill(values + count, values + steps * kStep, 0.0F);
    std::byte* to = at(index, column);
    if (form_.group != 0) return kernels.quantize(values, steps, form_, reinterpret_cast<TokenStep*>(to));
    std::memcpy(to, values, steps * kStep * sizeof(float));
}

}  // namespace moeblas::impl::cpu
