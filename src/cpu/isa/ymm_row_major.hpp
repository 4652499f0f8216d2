// One token times borrowed weights, without turning their codes first: a step of a row is one vector, and the sums of
// 8 rows are turned instead. Integer sums are exact, so the bits are those of packed weights. Bound by the vector
// units.
#pragma once

#include <immintrin.h>

#include "cpu/simd/decoders.hpp"
#include "cpu/simd/micro_kernels.hpp"

namespace moeblas::impl::cpu {

template <class Isa, Layout kLayout>
class YmmRowMajor : public PackedCodes<Isa, kLayout, can_be_loose(kLayout)> {
public:
    using U = typename Isa::U;
    static constexpr bool kRowMajor = true;

    MOEBLAS_INLINE YmmRowMajor(const Chunk& chunk, int row)
        : YmmRowMajor::PackedCodes(chunk, row), maps_(chunk.code_maps) {
        MOEBLAS_UNROLL for (int lane = 0; lane < 8; ++lane) rows_[lane] = chunk.rows.row(row + lane);
    }

    // The two groups of a step differ only in the last line, and the compiler shares the rest.
    MOEBLAS_INLINE U dot(const TokenStep& token, size_t step, int group) const {
        constexpr CodeForm kForm = YmmRowMajor::kForm;
        const auto inputs = load<__m256i>(token.codes);
        const __m256i first = four_rows(0, step, inputs);
        const __m256i last = four_rows(4, step, inputs);
        const __m256i halves[] = {_mm256_permute2x128_si256(first, last, 0x20),
                                  _mm256_permute2x128_si256(first, last, 0x31)};
        const __m256i sums = kForm.group == kStep ? add<8>(halves[0], halves[1]) : halves[group];
        constexpr uint32_t kOrigin = dot_origin<Isa>(kForm);
        constexpr bool kStillShort = kShortRun >= kForm.group / 4;
        return as<U>(kStillShort ? _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) : sums) +
               (kSigned || kForm.has_minimum ? kOrigin : token.terms[group]);
    }

    MOEBLAS_INLINE typename Isa::F scale(size_t step, int group, int vector) const {
        if constexpr (!scale_stays_row_major(kLayout)) return YmmRowMajor::PackedCodes::scale(step, group, vector);
        const auto half = [&](int lane) { return load<int16_t>(rows_[lane] + maps_[step].runs[0][1].offset); };
        return _mm256_cvtph_ps(_mm_setr_epi16(half(0), half(1), half(2), half(3), half(4), half(5), half(6), half(7)));
    }

private:
    static constexpr bool kSigned = unsigned_bias(kLayout) == 128;
    static constexpr int kLargest = kSigned                         ? 128
                                    : kLayout.codes == Codes::kUint ? (1 << kLayout.bits) - 1
                                                                    : 2 * unsigned_bias(kLayout);
    // How many results of vpmaddubsw may be added in 16 bits.
    static constexpr int kShortRun = INT16_MAX / (2 * kLargest * 127);

    // For sums on their way to one of kRun results. They are widened when those would no longer fit.
    template <int kRun>
    MOEBLAS_INLINE static __m256i widen(__m256i sums) {
        return kRun / 2 <= kShortRun && kRun > kShortRun ? _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) : sums;
    }
    template <int kRun>
    MOEBLAS_INLINE static __m256i add(__m256i a, __m256i b) {
        return kRun <= kShortRun ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b);
    }

    // Each half of the result is for a half of the step, and has a row in each lane.
    MOEBLAS_INLINE __m256i four_rows(int first, size_t step, __m256i inputs) const {
        __m256i pairs[2];
        MOEBLAS_UNROLL for (int pair = 0; pair < 2; ++pair) {
            const __m256i a = widen<2>(products(rows_[first + 2 * pair], maps_[step], inputs));
            const __m256i b = widen<2>(products(rows_[first + 2 * pair + 1], maps_[step], inputs));
            pairs[pair] = widen<4>(add<2>(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)));
        }
        const __m256i sums =
            add<4>(_mm256_unpacklo_epi64(pairs[0], pairs[1]), _mm256_unpackhi_epi64(pairs[0], pairs[1]));
        return kLayout.group < kStep ? sums : widen<8>(sums);
    }

    MOEBLAS_INLINE static __m256i products(const std::byte* row, const CodeMap& map, __m256i inputs) {
        U codes = field<low_field(kLayout)>(row, map.runs[0][0]);
        if constexpr (high_field(kLayout).width > 0) codes |= field<high_field(kLayout)>(row, map.runs[1][0]);
        if constexpr (kLayout.codes == Codes::kE2m1) codes = Isa::look_up(&YmmRowMajor::kCodeTable, codes);
        if constexpr (kLayout.codes == Codes::kNonlinear) codes = Isa::look_up(&kNonlinearLevels, codes);
        const auto bytes = as<__m256i>(codes);
        if constexpr (kSigned) return _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(inputs, bytes));
        return _mm256_maddubs_epi16(bytes, inputs);
    }

    template <CodeField kField>
    MOEBLAS_INLINE static U field(const std::byte* row, const CodeMap::Run& run) {
        constexpr FieldOrder kOrder = row_major_order(kLayout, kField);
        const std::byte* from = row + run.offset;
        if constexpr (kField.width == 8) {
            // The compiler would load it twice, and half of these loads cross a cache line.
            U bytes = load<U>(from);
            asm("" : "+x"(bytes));
            return bytes;
        } else if constexpr (kOrder == FieldOrder::kBytes) {
            const __m256i bits =
                _mm256_srlv_epi32(as<__m256i>(load<U>(from) & run.mask), as<__m256i>(splat<U>(run.shift)));
            return as<U>(bits) << kField.position;
        } else if constexpr (kOrder == FieldOrder::kNibbles) {
            return as<U>(_mm256_broadcastsi128_si256(load<__m128i>(from))) >> U{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0fU;
        } else {
            // Each byte gets its bit among the low four, where vpsignb takes it as positive.
            const U spread = as<U>(_mm256_srlv_epi32(_mm256_set1_epi32(load<int32_t>(from)),
                                                     _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)));
            const __m256i nibbles = _mm256_shuffle_epi8(
                as<__m256i>(spread),
                _mm256_setr_epi32(0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c));
            return as<U>(
                _mm256_sign_epi8(_mm256_set1_epi8(1 << kField.position), as<__m256i>(as<U>(nibbles) & 0x08040201U)));
        }
    }

    const std::byte* rows_[8];
    const CodeMap* maps_;
};

}  // namespace moeblas::impl::cpu
