// What AVX2 with and without AVX-VNNI share: everything but the dot product. `Set` is the unit's private struct.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

template <class Set>
struct Ymm {
    using F = float __attribute__((vector_size(32)));
    using U = uint32_t __attribute__((vector_size(32)));
    using I = int32_t __attribute__((vector_size(32)));

    static constexpr int kLanes = 8;
    static constexpr bool kLookUpSkipsBits = true;
    static constexpr bool kFusedMultiplyAdd = true;
    static constexpr int kDirectTileTokens = 4;
    static constexpr int direct_tokens(Layout layout) { return layout.bits == 8 ? INT_MAX : layout.bits == 4 ? 8 : 4; }
    static constexpr int kFloatTokens = 6;
    static constexpr int float_vectors(int tokens) { return tokens <= 2 ? 4 : 2; }

    static F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

    static U load_bytes(const void* from) { return as<U>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
    static U load_shorts(const void* from) { return as<U>(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
    static void store_bytes(void* to, U values) {
        const __m256i bytes = _mm256_shuffle_epi8(as<__m256i>(values), _mm256_set1_epi32(0x0c080400));
        _mm_storeu_si64(to, _mm_blend_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1), 2));
    }
    static __m128i low_shorts(U values) {
        const __m256i shorts = _mm256_shuffle_epi8(as<__m256i>(values), _mm256_set1_epi64x(0x0d0c090805040100));
        return _mm_blend_epi32(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1), 12);
    }
    static void store_shorts(void* to, U values) { store(to, low_shorts(values)); }

    static F load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
    static F from_halves(U bits) { return _mm256_cvtph_ps(low_shorts(bits)); }
    MOEBLAS_INLINE static F gather_halves(const std::byte* const* rows, size_t offset) {
        const auto half = [&](int lane) { return load<int16_t>(rows[lane] + offset); };
        return _mm256_cvtph_ps(_mm_setr_epi16(half(0), half(1), half(2), half(3), half(4), half(5), half(6), half(7)));
    }
    static void store_halves(void* to, F values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

    static U separate_halves(U words) {
        const __m256i order = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100));
        return as<U>(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(as<__m256i>(words), order), 0xd8));
    }
    MOEBLAS_INLINE static F widen_halves(U halves, int half) {
        const auto bits = as<__m256i>(halves);
        return _mm256_cvtph_ps(half == 0 ? _mm256_castsi256_si128(bits) : _mm256_extracti128_si256(bits, 1));
    }

    // vpgatherdd is microcode on most of these processors.
    template <class Index>
    MOEBLAS_INLINE static U gather(const uint32_t* table, const void* words, int part) {
        __m128i halves[2] = {};
        MOEBLAS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            insert(halves, lane, gather_one<Index>(table, words, part, lane));
        }
        return as<U>(_mm256_set_m128i(halves[1], halves[0]));
    }
    // The calls for two neighbouring parts make the same two vectors, which the compiler computes once.
    template <class Index>
    MOEBLAS_INLINE static U gather_paired(const uint32_t* table, const void* words, int part) {
        using Pair = std::conditional_t<sizeof(Index) == 1, uint16_t, uint32_t>;
        __m128i even[2] = {}, odd[2] = {};
        MOEBLAS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            size_t pair = load<Pair>(static_cast<const std::byte*>(words) + 4 * lane + part / 2 * sizeof(Pair));
            asm("" : "+r"(pair));  // or the compiler would split the load again
            insert(even, lane, table[static_cast<Index>(pair)]);
            insert(odd, lane, table[pair >> 8 * sizeof(Index)]);
        }
        __m256i first = _mm256_set_m128i(even[1], even[0]), second = _mm256_set_m128i(odd[1], odd[0]);
        asm("" : "+x"(first), "+x"(second));  // or the second's indices would wait in registers until it is wanted
        return as<U>(part % 2 == 0 ? first : second);
    }
    // Lanes must come in their order.
    MOEBLAS_INLINE static void insert(__m128i (&halves)[2], int lane, uint32_t entry) {
        const auto word = static_cast<int>(entry);
        __m128i& half = halves[lane / 4];
        if (lane % 4 == 0) half = _mm_cvtsi32_si128(word);
        if (lane % 4 == 1) half = _mm_insert_epi32(half, word, 1);
        if (lane % 4 == 2) half = _mm_insert_epi32(half, word, 2);
        if (lane % 4 == 3) half = _mm_insert_epi32(half, word, 3);
    }

    static U look_up(const void* table, U indices) {
        return as<U>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(indices)));
    }

    MOEBLAS_INLINE static void transpose(const std::byte* const* rows, int64_t offset, U (&words)[4]) {
        __m256i in[4];
        MOEBLAS_UNROLL for (int i = 0; i < 4; ++i) {
            in[i] = _mm256_set_m128i(load<__m128i>(rows[i + 4] + offset), load<__m128i>(rows[i] + offset));
        }
        const __m256i low[] = {_mm256_unpacklo_epi32(in[0], in[1]), _mm256_unpacklo_epi32(in[2], in[3])};
        const __m256i high[] = {_mm256_unpackhi_epi32(in[0], in[1]), _mm256_unpackhi_epi32(in[2], in[3])};
        words[0] = as<U>(_mm256_unpacklo_epi64(low[0], low[1]));
        words[1] = as<U>(_mm256_unpackhi_epi64(low[0], low[1]));
        words[2] = as<U>(_mm256_unpacklo_epi64(high[0], high[1]));
        words[3] = as<U>(_mm256_unpackhi_epi64(high[0], high[1]));
    }
};

}  // namespace moeblas::impl::cpu
