// Where micro-kernels get their weights: from a packed chunk, through a layout's decoders, or from a stage that those
// have filled. A source stands for the rows from `row` on, and `vector` counts vectors of rows from there.
#pragma once

#include "cpu/simd/cells.hpp"

namespace moeblas::impl::cpu {

// The planes of a packed chunk.
template <class Isa, Layout kLayout>
class ChunkPlanes {
public:
    using U = typename Isa::U;

    MOEBLAS_INLINE ChunkPlanes(const Chunk& chunk, int row) : data_(chunk.data), steps_(chunk.steps), row_(row) {}

    MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const {
        constexpr CodeField kHigh = high_field(kLayout);
        U codes = field({0, low_field(kLayout).width, kLayout.code_shift()}, step, quad, vector);
        if constexpr (kHigh.width > 0) codes |= field(kHigh, step, quad, vector);
        return codes;
    }
    template <int kPlane>
    MOEBLAS_INLINE U integers(size_t index, int vector) const {
        return cells<kPlane>().integers(index, vector);
    }
    template <int kPlane>
    MOEBLAS_INLINE typename Isa::F floats(size_t index, int vector) const {
        return cells<kPlane>().floats(index, vector);
    }

private:
    template <int kPlane>
    MOEBLAS_INLINE Cells<Isa, kLayout, kPlane> cells() const {
        return {{data_, steps_}, row_};
    }

    MOEBLAS_INLINE U field(CodeField field, size_t step, int quad, int vector) const {
        const U bits = load<U>(cells<kCodes>().at(step * kLayout.bits, vector) + field.cell(quad) * kWordCell);
        return shift_right(bits, field.shift(quad) - field.position) & field.mask() << field.position;
    }

    const std::byte* data_;
    int steps_, row_;
};

template <class Isa, Layout kLayout, class Planes = ChunkPlanes<Isa, kLayout>>
class PackedCodes {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr CodeForm kForm = code_form<Isa>(kLayout);
    static constexpr bool kStaged = false;
    static constexpr bool kWaitsForMemory = kLayout.bits * Isa::kLanes >= 32;
    static_assert(!kLayout.has_minimum() || code_bias<Isa>(kLayout) == 0);

    MOEBLAS_INLINE explicit PackedCodes(const Planes& planes) : planes_(planes) {}
    MOEBLAS_INLINE PackedCodes(const Chunk& chunk, int row) : planes_(chunk, row) {}

    MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const {
        const U codes = planes_.codes(step, quad, vector);
        if constexpr (kLayout.codes != Codes::kUint) return Isa::look_up(&kCodeTable, codes);
        return kForm.is_signed() ? codes ^ 0x80808080U : codes;
    }

    // Has at most 22 significant bits, as the integer tiles need.
    MOEBLAS_INLINE F scale(size_t step, int group, int vector) const {
        const size_t index = group_index(step, group);
        if constexpr (kLayout.scales == Scales::kF16) {
            return floats<kScales>(index, vector);
        } else if constexpr (kLayout.scales == Scales::kF32) {
            return as<F>(integers<kScales>(index, vector) & ~3U);
        } else if constexpr (kLayout.scales == Scales::kE8m0) {
            const U bits = integers<kScales>(index, vector) & 255;
            return as<F>(as<I>(bits) < 2 ? (bits + 1) << 21 : (bits - 1) << 23);
        } else if constexpr (kLayout.scales == Scales::kE4m3) {
            const U bits = integers<kScales>(index, vector);
            const F normal = as<F>(((bits & 127) << 20) + (119U << 23));
            const F subnormal = Isa::fma(normal, splat<F>(2.0F), splat<F>(-0x1p-7F));
            return bits == 127 ? F{} : as<F>(as<I>(subnormal) < as<I>(normal) ? as<I>(subnormal) : as<I>(normal));
        } else {
            // Its product with an f16 is exact: 8 bits times 11.
            U small = integers<kScales>(index, vector);
            if constexpr (kLayout.steps == Steps::kSixBits) small -= 32;
            if constexpr (kLayout.steps == Steps::kFourBits) small &= 15;
            return to_float<Isa>(small) * floats<kSuperScales>(step / kSuperblockSteps, vector);
        }
    }

    MOEBLAS_INLINE F minimum(size_t step, int group, int vector) const {
        const size_t index = group_index(step, group);
        if constexpr (kLayout.offsets == Offsets::kZeroPoint) {
            return to_float<Isa>(zero_point(step, vector) + kCodeBias) * scale(step, group, vector);
        } else if constexpr (kLayout.scales == Scales::kF16) {
            return -floats<kMinimums>(index, vector);
        } else {
            const U small = kLayout.steps == Steps::kFourBits ? integers<kScales>(index, vector) >> 4 & 15
                                                              : integers<kMinimums>(index, vector);
            return to_float<Isa>(small) * floats<kSuperMinimums>(step / kSuperblockSteps, vector);
        }
    }

    // With these two, a weight is rounded once.
    MOEBLAS_INLINE U zero_point(size_t step, int vector) const {
        const U bytes = integers<kMinimums>(group_index(step, 0), vector);
        return kLayout.has_wide_levels() ? bytes & 255 : bytes;
    }
    MOEBLAS_INLINE F whole_scale(size_t step, int vector) const {
        return floats<kScales>(group_index(step, 0), vector);
    }

private:
    using I = typename Isa::I;
    static constexpr auto kCodeBias = static_cast<uint32_t>(code_bias<Isa>(kLayout));
    static constexpr auto kCodeTable = [] {
        auto table = kLayout.codes == Codes::kE2m1 ? kE2m1Doubled : kNonlinearLevels;
        for (int8_t& code : table) code = static_cast<int8_t>(code + code_bias<Isa>(kLayout));
        return table;
    }();

    MOEBLAS_INLINE static size_t group_index(size_t step, int group) {
        constexpr int kGroups = kForm.groups();
        return kLayout.group > kStep ? step / (kLayout.group / kForm.group) : step * kGroups + group;
    }

    template <int kPlane>
    MOEBLAS_INLINE U integers(size_t index, int vector) const {
        return planes_.template integers<kPlane>(index, vector);
    }
    template <int kPlane>
    MOEBLAS_INLINE F floats(size_t index, int vector) const {
        return planes_.template floats<kPlane>(index, vector);
    }

    Planes planes_;
};

// A code a byte and f32 scales. Each step holds its 8 cells of codes, its scales, then its minimums.
template <class Isa, CodeForm kCodeForm>
class StagedCodes {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr CodeForm kForm = kCodeForm;
    static constexpr bool kStaged = true;

    MOEBLAS_INLINE StagedCodes(const Chunk& stage, int row) : stage_(stage.data + 4 * row) {}

    MOEBLAS_INLINE U codes(size_t step, int quad, int vector) const { return load<U>(stage_ + at(step, quad, vector)); }
    MOEBLAS_INLINE F scale(size_t step, int group, int vector) const {
        return load<F>(stage_ + at(step, kQuads + group, vector));
    }
    MOEBLAS_INLINE F minimum(size_t step, int group, int vector) const {
        return load<F>(stage_ + at(step, kQuads + kGroups + group, vector));
    }

    // Always a whole chunk.
    template <class Packed>
    static void fill(Staging& job) {
        const Packed packed(job.chunk, 0);
        std::byte* __restrict const stage = job.stage;
        Prefetch prefetch = job.prefetch;
        for (int step = 0, count = job.count; step < count; ++step) {
            prefetch_step<Isa>(prefetch);
#pragma GCC unroll 1
            for (int vector = 0; vector < kPanelRows / Isa::kLanes; ++vector) {
                write(packed, step, vector, stage + at(step, 0, vector));
            }
        }
        job.prefetch.next = prefetch.next;
    }

    // One step of one vector, whose first cell is at `to`.
    template <class Packed>
    MOEBLAS_INLINE static void write(const Packed& packed, int step, int vector, std::byte* to) {
        U codes[kQuads];
        MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; ++quad) codes[quad] = packed.codes(step, quad, vector);
        if constexpr (requires { Isa::arrange_for_stage(codes); }) Isa::arrange_for_stage(codes);
        MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; ++quad) store(to + quad * kWordCell, codes[quad]);
        MOEBLAS_UNROLL for (int group = 0; group < kGroups; ++group) {
            store(to + (kQuads + group) * kWordCell, packed.scale(step, group, vector));
            if constexpr (kForm.has_minimum) {
                store(to + (kQuads + kGroups + group) * kWordCell, packed.minimum(step, group, vector));
            }
        }
    }

    MOEBLAS_INLINE static size_t at(size_t step, int cell, int vector) {
        return step * kCells * kWordCell + cell * kWordCell + vector * sizeof(U);
    }

private:
    static constexpr int kGroups = kForm.groups();
    static constexpr int kCells = kQuads + kGroups * (kForm.has_minimum ? 2 : 1);
    static_assert(kQuantizedChunkSteps * kCells * kWordCell <= kStageBytes);

    const std::byte* stage_;
};

// A stage of floats has the order of packed f32, so this reads both.
template <class Isa, Codes kType>
class PackedFloats {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr int kColumns = 2;                             // decoded together
    static constexpr bool kWaitsForMemory = kType != Codes::kF32;  // which is a stage too

    MOEBLAS_INLINE PackedFloats(const Chunk& chunk, int row) : cells_(chunk.data + 4 * row) {}

    MOEBLAS_INLINE F weights(size_t pair, int odd, int vector) const {
        const size_t cell = kType == Codes::kF32 ? 2 * pair + odd : pair;
        const U bits = load<U>(cells_ + cell * kWordCell + vector * sizeof(U));
        if constexpr (kType == Codes::kF32) return as<F>(bits);
        if constexpr (kType == Codes::kBf16) return as<F>(odd != 0 ? bits & 0xffff0000U : bits << 16);
        if constexpr (kType == Codes::kF16) return Isa::widen_halves(Isa::separate_halves(bits), odd);
    }

private:
    const std::byte* cells_;
};

// E4M3 goes through f16, which has the same subnormals, 2^8 apart.
template <class Isa, Layout kLayout>
class PackedE4m3 {
public:
    using F = typename Isa::F;
    using U = typename Isa::U;
    static constexpr int kColumns = 4;

    MOEBLAS_INLINE PackedE4m3(const Chunk& chunk, int row) : codes_(chunk, row), scales_(chunk, row) {
        const Cells<Isa, kLayout, kScales> scales(chunk, 0);
        MOEBLAS_UNROLL for (int vector = 0; kOneGroup && vector < kVectors; ++vector) {
            only_scales_[vector] = scales.floats(0, (row / Isa::kLanes + vector) % kVectors) * 256;
        }
    }

    MOEBLAS_INLINE F weights(size_t quad, int column, int vector) const {
        const U pairs = Isa::separate_halves(codes_.integers(quad, vector));
        U halves = (column % 2 != 0 ? pairs >> 1 : pairs << 7) & 0x7f807f80U;
        // Moves the sign up from the exponent's top bit. Only a NaN carries into that bit, and so leaves it set.
        halves += (halves + 0x00800080U) & 0x40004000U;
        return Isa::widen_halves(halves, column / 2) *
               (kOneGroup ? only_scales_[vector] : scales_.floats(quad / (kLayout.group / 4), vector) * 256);
    }

private:
    static constexpr int kVectors = kPanelRows / Isa::kLanes;
    static constexpr bool kOneGroup = kLayout.group == kFloatChunkColumns;

    Cells<Isa, kLayout, kCodes> codes_;
    Cells<Isa, kLayout, kScales> scales_;
    F only_scales_[kVectors];
};

static_assert(kFloatChunkColumns * kWordCell <= kStageBytes);

template <class Isa, class Packed>
void stage_floats(Staging& job) {
    const Packed packed(job.chunk, 0);
    std::byte* __restrict stage = job.stage;
    constexpr int kColumns = Packed::kColumns;
    const int end = (job.first + job.count) * kStep / kColumns;
    for (int run = job.first * kStep / kColumns; run < end; ++run, stage += kColumns * kWordCell) {
        if (run % (kStep / kColumns) == 0) prefetch_step<Isa>(job.prefetch);
        MOEBLAS_UNROLL for (int vector = 0; vector < kPanelRows / Isa::kLanes; ++vector) {
            typename Isa::F weights[kColumns];
            MOEBLAS_UNROLL for (int column = 0; column < kColumns; ++column) {
                weights[column] = packed.weights(run, column, vector);
            }
            MOEBLAS_UNROLL for (int column = 0; column < kColumns; ++column) {
                store(stage + column * kWordCell + vector * sizeof(weights[0]), weights[column]);
            }
        }
    }
}

// One step of one vector of rows, on its way to floats. Out of line, so that all layouts share it.
template <class Isa>
struct DecodedStep {
    typename Isa::U codes[kQuads], bias;  // unsigned
    typename Isa::F scales[2], minimums[2];

    template <bool kHasMinimum>
    [[gnu::noinline]] void dequantize(std::byte* __restrict to) const {
        MOEBLAS_UNROLL for (int column = 0; column < kStep; ++column) {
            const auto code = codes[column / 4] >> column % 4 * 8 & 255;
            store(to + column * kWordCell, kHasMinimum
                                               ? to_float<Isa>(code) * scales[column / 16] - minimums[column / 16]
                                               : to_float<Isa>(code - bias) * scales[column / 16]);
        }
    }
};

template <class Isa, Layout kLayout, class Packed>
void stage_dequantized(Staging& job) {
    constexpr CodeForm kForm = Packed::kForm;
    constexpr uint32_t kBias = unsigned_bias(kLayout);
    constexpr bool kHasMinimum = kLayout.has_minimum();
    const Packed packed(job.chunk, 0);
    std::byte* stage = job.stage;
    DecodedStep<Isa> decoded;
    decoded.bias = splat<typename Isa::U>(kBias);
    for (int step = job.first; step < job.first + job.count; ++step, stage += kStep * kWordCell) {
        prefetch_step<Isa>(job.prefetch);
#pragma GCC unroll 1
        for (int vector = 0; vector < kPanelRows / Isa::kLanes; ++vector) {
            typename Isa::U codes[kQuads];
            MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; ++quad) codes[quad] = packed.codes(step, quad, vector);
            MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
                decoded.codes[quad] = codes[quad] ^ (kForm.largest == 128 ? 0x80808080U : 0);
            }
            MOEBLAS_UNROLL for (int half = 0; half < 2; ++half) {
                const int group = 16 * half / kForm.group;
                if constexpr (kLayout.offsets == Offsets::kZeroPoint) {
                    decoded.bias = packed.zero_point(step, vector);
                    decoded.scales[half] = packed.whole_scale(step, vector);
                } else {
                    decoded.scales[half] = packed.scale(step, group, vector);
                }
                if constexpr (kHasMinimum) decoded.minimums[half] = packed.minimum(step, group, vector);
            }
            decoded.template dequantize<kHasMinimum>(stage + vector * sizeof(decoded.bias));
        }
    }
}

// Isa::transpose works both ways: here its rows are columns.
template <class Isa>
void unstage(const Chunk& floats, float* rows, int64_t stride) {
    for (int first = 0; first < floats.steps * kStep; first += Isa::kLanes) {
        const std::byte* columns[Isa::kLanes];
        MOEBLAS_UNROLL for (int lane = 0; lane < Isa::kLanes; ++lane) columns[lane] =
            floats.data + (first + lane) * kWordCell;
        for (int row = 0; row < kPanelRows; row += 4) {
            typename Isa::U words[4];
            Isa::transpose(columns, 4 * row, words);
            MOEBLAS_UNROLL for (int i = 0; i < 4; ++i) store(rows + (row + i) * stride + first, words[i]);
        }
    }
}

}  // namespace moeblas::impl::cpu
