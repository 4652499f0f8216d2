// Rows of activations, prepared once for all the experts and panels that will read them.
//
// A float row is its values, padded to whole steps. A quantized row is a TokenStep for every 32 values, then a byte for
// each step that says whether it has outliers. Those that do have a residual, at the same place in a second array:
//
//     rows        | step 0 | step 1 | step 2 | ... | 0 1 0 ... |
//     residuals   |        | step 1 |        | ...
//
// Nearly all of the second array is never touched, so it costs address space and no cache.
#pragma once

#include <cstring>

#include "cpu/kernels.hpp"

namespace moeblas::impl::cpu {

class Inputs {
public:
    Inputs() = default;
    Inputs(const InputForm& form, int64_t rows, int64_t columns, Arena& arena);

    const InputForm& form() const { return form_; }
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
    // For a row that comes quantized, and so has no residuals. The caller fills in its steps.
    TokenStep* start_quantized_row(int64_t index) const;

    // These take what `row` returns.
    const std::byte* residuals(const std::byte* row) const { return row + residual_offset_; }
    // A bit in each byte for the eight steps from `first` on, which is a multiple of 8.
    uint64_t outlier_steps(const std::byte* row, int64_t first) const {
        uint64_t flags = 0;
        std::memcpy(&flags, row + flags_offset_ + first, sizeof(flags));
        return flags;
    }
    bool has_outliers(const std::byte* row) const {
        uint64_t any = 0;
        for (int64_t first = 0; first < flag_bytes_; first += kFlagsPerWord) any |= outlier_steps(row, first);
        return any != 0;
    }

    static constexpr int kFlagsPerWord = 8;

private:
    InputForm form_;
    int64_t columns_ = 0, flags_offset_ = 0, flag_bytes_ = 0, stride_ = 0, residual_offset_ = 0;
    std::byte* data_ = nullptr;
};

inline std::byte* element_at(const View& view, int64_t row, int64_t column) {
    return view.address.pointer() + (row * view.stride + column) * element_bytes(view.element);
}

}  // namespace moeblas::impl::cpu
