// AMX's instructions, for simd/matrix_kernel.hpp. GCC's intrinsics take no template argument as a register, and do not
// tell the compiler which memory they read.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

// `Set` is the unit's private struct.
template <class Set>
struct Amx {
    // A configuration of zeros, as a thread starts with, releases the tiles.
    static void load_config(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
    static void store_config(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }

    template <int kTile>
    MOEBLAS_INLINE static void zero() {
        asm volatile("tilezero %%tmm%c0" : : "n"(kTile));
    }
    template <int kTile>
    MOEBLAS_INLINE static void load(const void* from, int64_t stride) {
        asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
    }
    template <int kTile>
    MOEBLAS_INLINE static void store(void* to, int64_t stride) {
        asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "n"(kTile) : "memory");
    }
    // Signed bytes on the left, and unsigned ones on the right.
    template <int kSums, int kLeft, int kRight, bool kRightIsSigned>
    MOEBLAS_INLINE static void add_products() {
        static_assert(!kRightIsSigned);
        asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kLeft), "n"(kRight));
    }
};

}  // namespace moeblas::impl::cpu
