// Rows of activations, prepared once for all the experts and panels that will read them.
//
// A float row is its values, padded to whole steps, and a quantized row is a TokenStep for every 32 values. A step that
// has outliers also has a flag, and a residual at the same place in a second array:
//
//     rows        | step 0 | step 1 | step 2 | ...
//     residuals   |        | step 1 |        | ...
//     flags       | 0 1 0 ...
//
// Outliers are rare, so nearly all of the residuals' memory is never touched, and threads hardly ever write a flag.
#pragma once

#include <cstring>

#include "backend/workspace.hpp"
#include "cpu/kernels.hpp"

namespace moeblas::impl::cpu {

class Inputs {
public:
    Inputs() = default;
    // Clears the flags, unless the allocator only counts.
    Inputs(const InputForm& form, int64_t rows, int64_t columns, WorkspaceAllocator& allocator);

    const InputForm& form() const { return form_; }
    int64_t stride() const { return stride_; }
    std::byte* row(int64_t index) const { return data_ + index * stride_; }
    std::byte* at(int64_t index, int64_t column) const { return row(index) + column / kStep * step_bytes(form_); }

    // A whole row, from row `index` of `x`.
    void prepare(const Kernels& kernels, const View& x, int64_t index) const {
        gather(kernels, x, index, nullptr, index);
    }
    // Row `index`, from the columns of row `token` of `x` that `order` names, or all in turn if it is null.
    void gather(const Kernels& kernels, const View& x, int64_t token, const int32_t* order, int64_t index) const;
    // Part of a row, from a whole number of steps in. Clears the rest of the last step of `values`.
    void write(const Kernels& kernels, int64_t index, int64_t column, float* values, int count, OutlierTest test) const;

    const std::byte* residuals(int64_t index) const { return residuals_ + index * stride_; }
    // A bit in each byte for the eight steps from `first` on, which is a multiple of 8.
    uint64_t outlier_steps(int64_t index, int64_t first) const {
        uint64_t flags = 0;
        std::memcpy(&flags, flags_ + index * flags_stride_ + first, sizeof(flags));
        return flags;
    }
    bool has_outliers(int64_t index) const {
        uint64_t any = 0;
        for (int64_t first = 0; first < flags_stride_; first += kFlagsPerWord) any |= outlier_steps(index, first);
        return any != 0;
    }

    static constexpr int kFlagsPerWord = 8;

private:
    InputForm form_;
    int64_t columns_ = 0, stride_ = 0, flags_stride_ = 0;
    std::byte *data_ = nullptr, *residuals_ = nullptr;
    uint8_t* flags_ = nullptr;
};

inline std::byte* element_at(const View& view, int64_t row, int64_t column) {
    return view.address.pointer() + (row * view.stride + column) * element_bytes(view.element);
}

}  // namespace moeblas::impl::cpu
