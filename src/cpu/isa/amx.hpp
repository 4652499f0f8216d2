// AMX's instructions, for simd/matrix_kernel.hpp. GCC's intrinsics take no template argument as a register, and do not
// tell the compiler which memory they read.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

// `Set` is the unit's private struct.
template <class Set>
struct Amx {
    // A configuration of zeros, as a thread starts with, releases the tiles.
    static void load_config(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
    static void store_config(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }

    template <int kTile>
    MOEBLAS_INLINE static void stream(const void* from, int64_t stride) {
        asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
    }
    template <int kTile>
    MOEBLAS_INLINE static void load(const void* from, int64_t stride) {
        asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
    }
    template <int kTile>
    MOEBLAS_INLINE static void store(void* to, int64_t stride) {
        asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "n"(kTile) : "memory");
    }
    template <int kSums, int kLeft, int kRight>
    MOEBLAS_INLINE static void add_products() {
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kLeft), "n"(kRight));
    }

    template <int kFrom, int kTo, int kCount, class U>
    MOEBLAS_INLINE static U move_bytes(U into, U words) {
        constexpr uint32_t kPicked = (0x03020100U + kFrom * 0x01010101U) << 8 * kTo;
        const auto indices =
            _mm512_set4_epi32(kPicked + 0x0c0c0c0c, kPicked + 0x08080808, kPicked + 0x04040404, kPicked);
        constexpr __mmask64 kReplaced = 0x1111111111111111U * (((1U << kCount) - 1) << kTo);
        return as<U>(_mm512_mask_shuffle_epi8(as<__m512i>(into), kReplaced, as<__m512i>(words), indices));
    }
};

}  // namespace moeblas::impl::cpu
