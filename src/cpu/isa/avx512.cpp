// AVX-512 with VNNI. Tiles of 32 rows by up to 6 tokens: 12 integer and 12 float sums in registers, bound by vpdpbusd.
// GCC 12 takes the undefined vectors in its own header for a mistake.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/amx.hpp"
#include "cpu/isa/vnni.hpp"
#include "cpu/simd/matrix_kernel.hpp"
#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::avx512 {
namespace {

struct Isa : Vnni<Isa> {
    using F = float __attribute__((vector_size(64)));
    using U = uint32_t __attribute__((vector_size(64)));
    using I = int32_t __attribute__((vector_size(64)));

    static constexpr int kLanes = 16;
    static constexpr bool kLookUpSkipsBits = true;
    static constexpr bool kFusedMultiplyAdd = true;
    static constexpr int kDirectTileTokens = 6;
    static constexpr int direct_tokens(Layout layout) { return layout.bits == 8 ? INT_MAX : layout.bits == 4 ? 12 : 6; }
    static constexpr int kFloatTokens = 8;
    static constexpr int tile_tokens(CodeForm /*form*/) { return 6; }
    static constexpr int tile_vectors(CodeForm /*form*/, int /*tokens*/) { return 2; }
    static constexpr int float_vectors(int /*tokens*/) { return 2; }

    static F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

    // With the intrinsic, GCC 12 copies the sum before and after every use.
    MOEBLAS_INLINE static U add_products(U sums, U codes, U inputs) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
        return sums;
    }

    static U load_bytes(const void* from) { return as<U>(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
    static U load_shorts(const void* from) { return as<U>(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
    static void store_bytes(void* to, U values) { store(to, _mm512_cvtepi32_epi8(as<__m512i>(values))); }
    static void store_shorts(void* to, U values) { store(to, _mm512_cvtepi32_epi16(as<__m512i>(values))); }

    static F load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
    static F from_halves(U bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(as<__m512i>(bits))); }
    static void store_halves(void* to, F values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

    static U separate_halves(U words) {
        using Shorts = uint16_t __attribute__((vector_size(64)));
        constexpr Shorts kOrder = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                   1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
        return as<U>(_mm512_permutexvar_epi16(as<__m512i>(kOrder), as<__m512i>(words)));
    }
    MOEBLAS_INLINE static F widen_halves(U halves, int half) {
        const auto bits = as<__m512i>(halves);
        return _mm512_cvtph_ps(half == 0 ? _mm512_castsi512_si256(bits) : _mm512_extracti64x4_epi64(bits, 1));
    }

    template <class Index>
    MOEBLAS_INLINE static U gather(const uint32_t* table, const void* words, int part) {
        constexpr uint32_t kBits = 8 * sizeof(Index);
        const U indices = load<U>(words) >> part * kBits & ((1U << kBits) - 1);
        return as<U>(_mm512_i32gather_epi32(as<__m512i>(indices), table, 4));
    }

    static U look_up(const void* table, U indices) {
        return as<U>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), as<__m512i>(indices)));
    }

    MOEBLAS_INLINE static void transpose(const std::byte* const* rows, int64_t offset, U (&words)[4]) {
        __m512i in[4];
        MOEBLAS_UNROLL for (int i = 0; i < 4; ++i) {
            in[i] = _mm512_castsi128_si512(load<__m128i>(rows[i] + offset));
            in[i] = _mm512_inserti32x4(in[i], load<__m128i>(rows[i + 4] + offset), 1);
            in[i] = _mm512_inserti32x4(in[i], load<__m128i>(rows[i + 8] + offset), 2);
            in[i] = _mm512_inserti32x4(in[i], load<__m128i>(rows[i + 12] + offset), 3);
        }
        const __m512i low[] = {_mm512_unpacklo_epi32(in[0], in[1]), _mm512_unpacklo_epi32(in[2], in[3])};
        const __m512i high[] = {_mm512_unpackhi_epi32(in[0], in[1]), _mm512_unpackhi_epi32(in[2], in[3])};
        words[0] = as<U>(_mm512_unpacklo_epi64(low[0], low[1]));
        words[1] = as<U>(_mm512_unpackhi_epi64(low[0], low[1]));
        words[2] = as<U>(_mm512_unpacklo_epi64(high[0], high[1]));
        words[3] = as<U>(_mm512_unpackhi_epi64(high[0], high[1]));
    }
};

// AMD's gathers are microcode.
struct IsaWithoutGathers : Isa {
    template <class Index>
    MOEBLAS_INLINE static U gather(const uint32_t* table, const void* words, int part) {
        const auto entry = [&](int lane) { return static_cast<int>(gather_one<Index>(table, words, part, lane)); };
        const auto four = [&](int lane) MOEBLAS_INLINE_LAMBDA {
            const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(entry(lane)), entry(lane + 1), 1);
            return _mm_insert_epi32(_mm_insert_epi32(two, entry(lane + 2), 2), entry(lane + 3), 3);
        };
        return as<U>(_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_set_m128i(four(4), four(0))),
                                        _mm256_set_m128i(four(12), four(8)), 1));
    }

    // vpermt2w reads six bits of an index, and the other two choose among four of its results.
    MOEBLAS_INLINE static U look_up_halves(const void* table, U halves) {
        const auto indices = as<__m512i>(halves);
        const auto quarter = [&](int index) MOEBLAS_INLINE_LAMBDA {
            const auto* const first = static_cast<const std::byte*>(table) + 128 * index;
            return _mm512_permutex2var_epi16(load<__m512i>(first), indices, load<__m512i>(first + 64));
        };
        const __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
        return as<U>(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(128)),
                                             _mm512_mask_blend_epi16(odd, quarter(0), quarter(1)),
                                             _mm512_mask_blend_epi16(odd, quarter(2), quarter(3))));
    }
};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();
extern constinit const Kernels kKernelsWithoutGathers =
    GridReaders<IsaWithoutGathers>::replace_in(KernelTable<Isa>::make());
extern constinit const Kernels kKernelsWithAmx = MatrixKernelTable<Isa, Amx<Isa>>::add_to(KernelTable<Isa>::make());

}  // namespace moeblas::impl::cpu::avx512
