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
    static constexpr bool kMayPrefetchToLevel1 = true;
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

// VBMI's byte permutes. They are written in assembly, so that the compiler cannot use them in the rest of this unit.
struct IsaWithVbmi : Isa {
    // vpermi2b reads seven bits of an index. Where it is masked it keeps the index, so the eighth needs no blend.
    template <int kIndexBits, size_t kCount>
    MOEBLAS_INLINE static auto look_up_wide(const uint8_t* table, const std::array<U, kCount>& low,
                                            const std::array<U, kCount>& high) {
        std::array<U, kCount> entries;
        if constexpr (kIndexBits > 8) {
            constexpr int kTop = kIndexBits - 1;
            const auto first = look_up_wide<kTop>(table, low, high);
            const auto second = look_up_wide<kTop>(table + (1 << kTop), low, high);
            MOEBLAS_UNROLL for (size_t v = 0; v < kCount; ++v) {
                const __mmask64 upper = _mm512_test_epi8_mask(as<__m512i>(high[v]), _mm512_set1_epi8(1 << (kTop - 8)));
                entries[v] = as<U>(_mm512_mask_blend_epi8(upper, as<__m512i>(first[v]), as<__m512i>(second[v])));
            }
        } else {
            U parts[4];
            MOEBLAS_UNROLL for (int part = 0; part < 4; ++part) {
                parts[part] = load<U>(table + part * sizeof(U));
                if (kCount > 1) asm("" : "+v"(parts[part]));  // or GCC would load it again for each vector
            }
            MOEBLAS_UNROLL for (size_t v = 0; v < kCount; ++v) {
                const __mmask64 upper = _mm512_movepi8_mask(as<__m512i>(low[v]));
                entries[v] = permute_where(upper, parts + 2, permute_where(_knot_mask64(upper), parts, low[v]));
            }
        }
        return entries;
    }

    MOEBLAS_INLINE static U look_up_64(const uint8_t* table, U indices) {
        U entries;
        asm("vpermb %2, %1, %0" : "=v"(entries) : "v"(indices), "v"(load<U>(table)));
        return entries;
    }

    MOEBLAS_INLINE static U pick_bytes(U words, int first_bit, int stride) {
        return pick(words, [=](int lane, int byte) { return 32 * lane + first_bit + byte * stride; });
    }

    // To vgf2p8affineqb, the signs of two lanes are a matrix of 8 by 8 bits. Its product with a mask has one column of
    // that, or the parity of seven.
    MOEBLAS_INLINE static U spread_signs(U words, int first_bit, int stride, bool has_parity, int right) {
        const U rows =
            pick(words, [=](int lane, int byte) { return 32 * (1 - lane) + first_bit + (3 - byte) * stride; });
        const uint64_t masks = uint64_t{has_parity ? 0x7fU : 0x80U} << 56 | 0x40201008040201U;
        U columns;
        asm("vgf2p8affineqb $0, %2, %1, %0"
            : "=v"(columns)
            : "v"(_mm512_set1_epi64(static_cast<int64_t>(masks))), "v"(rows));
        return pick(columns, [=](int lane, int byte) { return 8 * ((right & 4) + byte) + 4 * lane + right % 4; });
    }

private:
    // vpmultishiftqb counts bits within a pair of lanes.
    template <class FirstBit>
    MOEBLAS_INLINE static U pick(U words, FirstBit first_bit_of) {
        uint64_t offsets = 0;
        MOEBLAS_UNROLL for (int byte = 0; byte < 8; ++byte) {
            offsets |= static_cast<uint64_t>(first_bit_of(byte / 4, byte % 4) & 63) << 8 * byte;
        }
        U bytes;
        asm("vpmultishiftqb %2, %1, %0"
            : "=v"(bytes)
            : "v"(_mm512_set1_epi64(static_cast<int64_t>(offsets))), "v"(words));
        return bytes;
    }

    MOEBLAS_INLINE static U permute_where(__mmask64 mask, const U* table, U indices) {
        asm("vpermi2b %3, %2, %0%{%1%}" : "+v"(indices) : "Yk"(mask), "v"(table[0]), "v"(table[1]));
        return indices;
    }
};

// Intel gathers 16 entries of a large book in less time than it permutes them.
constexpr int kIntelPermutedBits = 9;
constexpr Kernels kIntel = GridReaders<IsaWithVbmi>::replace_in<kIntelPermutedBits>(KernelTable<Isa>::make());

// AMD's gathers are microcode. It decodes on other ports than it multiplies on, so nibbles need no stage, and its level
// 1 can wait for as many lines as its level 2.
constexpr Kernels kAmd = []() consteval {
    Kernels kernels = GridReaders<IsaWithVbmi>::replace_in<12>(KernelTable<Isa>::make());
    for (auto& precisions : kernels.pipelines) {
        ChunkReader& reader = precisions[static_cast<size_t>(Precision::kAuto)].packed;
        if (reader.direct_tokens > Isa::kDirectTileTokens) reader.direct_tokens = INT_MAX;
    }
    kernels.prefetches_to_level_1 = true;
    return kernels;
}
();

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();
extern constinit const Kernels kKernelsForIntel = kIntel;
extern constinit const Kernels kKernelsForAmd = kAmd;
extern constinit const Kernels kKernelsWithAmx =
    MatrixKernelTable<Isa, Amx<Isa>, IsaWithVbmi, kIntelPermutedBits>::add_to(kIntel);

}  // namespace moeblas::impl::cpu::avx512
