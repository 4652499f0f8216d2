// The tile loaders of strided layouts. Each makes chunks in a packed order, for that layout's own micro-kernels.
#pragma once

#include "backend/compat/operands.hpp"
#include "cpu/pack/weights.hpp"

namespace moeblas::impl::cpu {

// Any StridedMatrix, from its row `first_row` on, as packed f32.
class MatrixLoader final : public ChunkLoader {
public:
    static constexpr Layout kLayout = kFloat32;

    MatrixLoader(const Kernels& kernels, const StridedMatrix& matrix, int64_t first_row = 0)
        : kernels_(kernels), matrix_(matrix), first_row_(first_row) {}

    void load(int64_t expert, int64_t row, int rows, int64_t column, int columns, std::byte* to) const override;

private:
    void prefetch(const Runs& runs, int64_t ahead) const;
    void scale(int64_t expert, int64_t row, int rows, int64_t column, int columns, float* cells) const;

    const Kernels& kernels_;
    const StridedMatrix& matrix_;
    int64_t first_row_;
};

// Q4_0, as planes or packed, for a product with Q8_1. A block's minimum is given its scale, so that the tiles compute
// scale * (codes . inputs + term), where the term comes with the inputs and so can be the caller's own.
class NibbleLoader final : public ChunkLoader {
public:
    static constexpr Layout kLayout = kUint4Minimum;

    // One of `planes` and `packed` is left out.
    NibbleLoader(const Shape& shape, const StridedMatrix& planes, const CpuWeights* packed)
        : shape_(shape), planes_(planes), packed_(packed) {}

    void load(int64_t expert, int64_t row, int rows, int64_t column, int columns, std::byte* to) const override;
    // A row of Q8_1 as those tiles want it.
    void prepare(const QuantizedRows& from, int64_t row, TokenStep* to) const;

private:
    Shape shape_;
    const StridedMatrix& planes_;
    const CpuWeights* packed_;
};

}  // namespace moeblas::impl::cpu
