// Everything in this folder is a template over an instruction set: a struct, private to its unit in ../isa, with
//
//     kLanes, F, U, I            vectors of f32, u32 and i32, on which the compiler's own operators work
//     kFusedMultiplyAdd, fma
//     kUnsignedBytes             whether `dot` takes weights of 0 to 255; if not, those come as -128 to 127
//     direct_tokens              up to how many tokens a layout is not worth staging
//     kDirectTileTokens, tile_tokens, tile_vectors, kFloatTokens, float_vectors      the shapes of tiles
//     load_bytes, load_shorts, store_bytes, store_shorts     narrow integers in memory, one a lane
//     load_halves, store_halves, from_halves                 f16 in memory, and in the low half of each lane
//     separate_halves, widen_halves      the low halves of all lanes before the high ones; f16 in half of a vector
//     gather                     for each of kLanes words in memory, the entry of a table that one part of it names
//     look_up                    replaces each byte by its entry in a table of 16
//     kLookUpSkipsBits           whether that ignores bits 4 to 6
//     transpose                  16 bytes of kLanes rows, as four vectors with a row in each lane
//     dot                        start + the products of a group's codes and activations, for a tile
//
// and, where they hold,
//
//     kAddsStart                 that start costs `dot` an addition
//     kMasksBytes                that `dot` takes 8-bit codes in a masked form
//     kMayPrefetchToLevel1       that kernels prefetch one stream, and heed Prefetch::to_level_1
//     gather_paired              `gather` with one load for two indices, which takes more registers and arithmetic
//     gather_halves              the f16 at one offset in each of kLanes rows
//     look_up_wide, look_up_64   replace each byte by its entry in a table of 256 or more, and in one of 64
//     pick_bytes                 gives each byte the eight bits of its lane from a place of its own
//
// As the struct is private, so is every instantiation, and the linker cannot hand one set's code to another.
#pragma once

#include <climits>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/kernels.hpp"

// A sanitizer's checks in every copy of a loop's body would be too slow to compile.
#ifdef MOEBLAS_SANITIZE
#define MOEBLAS_UNROLL
#define MOEBLAS_INLINE inline
#define MOEBLAS_INLINE_LAMBDA
#else
#define MOEBLAS_UNROLL _Pragma("GCC unroll 32")
#define MOEBLAS_INLINE [[gnu::always_inline]] inline
#define MOEBLAS_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace moeblas::impl::cpu {

template <class T, size_t kBytes>
struct VectorOf {
    using Type [[gnu::vector_size(kBytes)]] = T;
};

template <class T>
MOEBLAS_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof(T));
    return value;
}

template <class T>
MOEBLAS_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof(T));
}

template <class To, class From>
MOEBLAS_INLINE To as(From value) {
    return __builtin_bit_cast(To, value);
}

// Subtracting zero keeps every value, minus zero too, so it compiles to a plain broadcast.
template <class Vector, class Scalar>
MOEBLAS_INLINE Vector splat(Scalar value) {
    return value - Vector{};
}

template <class Isa>
MOEBLAS_INLINE typename Isa::F to_float(typename Isa::U integers) {
    return __builtin_convertvector(as<typename Isa::I>(integers), typename Isa::F);
}

template <class Isa>
constexpr bool masks_bytes() {
    return requires { Isa::kMasksBytes; };
}

// Or left, by a negative count.
template <class U>
MOEBLAS_INLINE U shift_right(U bits, int right) {
    return right >= 0 ? bits >> right : bits << -right;
}

// A vector's part of a cell that has kWidth bytes a row.
template <class Isa, int kWidth>
MOEBLAS_INLINE void store_cell(std::byte* to, typename Isa::U values) {
    if constexpr (kWidth == 4) store(to, values);
    if constexpr (kWidth == 2) Isa::store_shorts(to, values);
    if constexpr (kWidth == 1) Isa::store_bytes(to, values);
}

template <class Index>
MOEBLAS_INLINE uint32_t gather_one(const uint32_t* table, const void* words, int part, int lane) {
    return table[load<Index>(static_cast<const std::byte*>(words) + 4 * lane + sizeof(Index) * part)];
}

// Adding n to the bits of this float adds n to its value, for |n| up to 2^22.
inline constexpr float kIntegerOrigin = 0x1.8p23F;
inline constexpr uint32_t kIntegerOriginBits = 0x4b400000;

// Into level 2: the lines are wanted a chunk later, and level 1 is full.
MOEBLAS_INLINE void prefetch_line(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

template <class Isa, int kCount = 1>
MOEBLAS_INLINE void prefetch_step(Prefetch& prefetch, int steps = 1) {
    const std::byte* const end = prefetch.next + steps * prefetch.step_bytes;
    if (requires { Isa::kMayPrefetchToLevel1; } && prefetch.to_level_1) {
#pragma GCC unroll 1
        for (; prefetch.next != end; prefetch.next += prefetch.advance) __builtin_prefetch(prefetch.next);
        return;
    }
#pragma GCC unroll 1
    for (; prefetch.next != end; prefetch.next += prefetch.advance) {
        MOEBLAS_UNROLL for (int stream = 0; stream < kCount; ++stream) {
            prefetch_line(prefetch.next + stream * prefetch.stream_stride);
        }
    }
}

}  // namespace moeblas::impl::cpu
