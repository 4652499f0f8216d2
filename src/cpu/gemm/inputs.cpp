#include "cpu/gemm/inputs.hpp"

#include <algorithm>

namespace moeblas::impl::cpu {
namespace {

constexpr int64_t kPiece = 1024;

template <int64_t kWidth>
void pick(const std::byte* row, int64_t columns, const int32_t* order, int count, std::byte* to) {
    static constexpr std::byte kZero[kWidth] = {};
    for (int i = 0; i < count; ++i) {
        std::memcpy(to + i * kWidth, order[i] >= 0 && order[i] < columns ? row + order[i] * kWidth : kZero, kWidth);
    }
}

}  // namespace

// An odd number of cache lines a row keeps the rows of a tile in different cache sets.
Inputs::Inputs(const InputForm& form, int64_t rows, int64_t columns, WorkspaceAllocator& allocator)
    : form_(form),
      columns_(columns),
      stride_((ceil_div(ceil_div(columns, kStep) * step_bytes(form), kCacheLine) | 1) * kCacheLine),
      flags_stride_(form.group != 0 ? round_up(ceil_div(columns, kStep), kFlagsPerWord) : 0),
      data_(allocator.take<std::byte>(rows * stride_)),
      residuals_(allocator.take<std::byte>(form.group != 0 ? rows * stride_ : 0)),
      flags_(allocator.take<uint8_t>(rows * flags_stride_)) {
    if (flags_ != nullptr) std::fill_n(flags_, rows * flags_stride_, 0);
}

void Inputs::gather(const Kernels& kernels, const View& x, int64_t token, const int32_t* order, int64_t index) const {
    alignas(kCacheLine) float values[kPiece];
    alignas(kCacheLine) std::byte picked[kPiece * sizeof(float)];
    const auto pick_elements = x.element == Element::kF32 ? pick<4> : pick<2>;
    for (int64_t column = 0; column < columns_; column += kPiece) {
        const auto count = static_cast<int>(std::min(kPiece, columns_ - column));
        if (order != nullptr) pick_elements(element_at(x, token, 0), columns_, order + column, count, picked);
        kernels.load(order != nullptr ? picked : element_at(x, token, column), x.element, count, values);
        write(kernels, index, column, values, count, kInputOutliers);
    }
}

void Inputs::write(const Kernels& kernels, int64_t index, int64_t column, float* values, int count,
                   OutlierTest test) const {
    const int steps = ceil_div(count, kStep);
    std::fill(values + count, values + steps * kStep, 0.0F);
    std::byte* to = at(index, column);
    if (form_.group == 0) return kernels.store(values, steps * kStep, form_.element, to);
    kernels.quantize(values, steps, form_,
                     {reinterpret_cast<TokenStep*>(to), reinterpret_cast<TokenStep*>(residuals_ + (to - data_)),
                      flags_ + index * flags_stride_ + column / kStep, test});
}

}  // namespace moeblas::impl::cpu
