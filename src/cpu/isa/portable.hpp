// For any processor: the compiler's own 128-bit vectors, and no intrinsics. Tiles of 8 rows by 2 tokens.
#pragma once

#include "base/small_floats.hpp"
#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

// `Set` is the unit's private struct.
template <class Set>
struct Portable {
    using F = float __attribute__((vector_size(16)));
    using U = uint32_t __attribute__((vector_size(16)));
    using I = int32_t __attribute__((vector_size(16)));
    using Shorts = int16_t __attribute__((vector_size(16)));
    using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

    static constexpr int kLanes = 4;
    static constexpr bool kLookUpSkipsBits = false;
    static constexpr bool kFusedMultiplyAdd = false;
    static constexpr bool kUnsignedBytes = false;
    static constexpr int kDirectTileTokens = 0;
    static constexpr int direct_tokens(Layout /*layout*/) { return 0; }
    static constexpr int kFloatTokens = 4;
    static constexpr int code_limit(int largest) { return largest <= 31 ? 31 : 127; }
    static constexpr int tile_tokens(CodeForm /*form*/) { return 2; }
    static constexpr int tile_vectors(CodeForm /*form*/, int /*tokens*/) { return 2; }
    static constexpr int float_vectors(int /*tokens*/) { return 2; }

    static F fma(F a, F b, F c) { return a * b + c; }

    template <class Narrow>
    static U load_narrow(const void* from) {
        const auto values = load<std::array<Narrow, kLanes>>(from);
        return as<U>(I{values[0], values[1], values[2], values[3]});
    }
    template <class Narrow>
    static void store_narrow(void* to, U values) {
        for (int lane = 0; lane < kLanes; ++lane) store(static_cast<Narrow*>(to) + lane, Narrow(values[lane]));
    }
    static U load_bytes(const void* from) { return load_narrow<int8_t>(from); }
    static U load_shorts(const void* from) { return load_narrow<uint16_t>(from); }
    static void store_bytes(void* to, U values) { store_narrow<uint8_t>(to, values); }
    static void store_shorts(void* to, U values) { store_narrow<uint16_t>(to, values); }

    // As f16_to_float.
    static F from_halves(U bits) {
        const I magnitude = as<I>(bits & 0x7fff);
        const I normal = (magnitude << 13) + (magnitude >= 0x7c00 ? splat<I>(224 << 23) : splat<I>(112 << 23));
        const I subnormal = as<I>(__builtin_convertvector(magnitude, F) * 0x1p-24F);
        return as<F>(as<U>(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
    }
    static F load_halves(const void* from) { return from_halves(load_shorts(from)); }
    static void store_halves(void* to, F values) {
        for (int lane = 0; lane < kLanes; ++lane) store(static_cast<uint16_t*>(to) + lane, float_to_f16(values[lane]));
    }

    // These two only work as a pair.
    static U separate_halves(U words) { return words; }
    static F widen_halves(U halves, int half) { return from_halves(halves >> 16 * half); }

    template <class Index>
    MOEBLAS_INLINE static U gather(const uint32_t* table, const void* words, int part) {
        const auto entry = [&](int lane) { return gather_one<Index>(table, words, part, lane); };
        return U{entry(0), entry(1), entry(2), entry(3)};
    }

    [[gnu::noinline]] static U look_up(const void* table, U indices) {
        auto bytes = as<std::array<uint8_t, sizeof(U)>>(indices);
        for (uint8_t& byte : bytes) byte = static_cast<const uint8_t*>(table)[byte];
        return as<U>(bytes);
    }

    static void transpose(const std::byte* const* rows, int64_t offset, U (&words)[4]) {
        U in[4];
        for (int row = 0; row < 4; ++row) in[row] = load<U>(rows[row] + offset);
        for (int i = 0; i < 4; ++i) words[i] = U{in[0][i], in[1][i], in[2][i], in[3][i]};
    }

    static Shorts even_bytes(U bytes) { return as<Shorts>(as<UnsignedShorts>(bytes) << 8) >> 8; }
    static Shorts odd_bytes(U bytes) { return as<Shorts>(bytes) >> 8; }
    static U add_pairs(Shorts sums) { return as<U>((as<I>(as<U>(sums) << 16) >> 16) + (as<I>(sums) >> 16)); }

    // Products are summed in 16 bits for as long as they must fit.
    template <class Operands, int kTokens, int kVectors>
    MOEBLAS_INLINE static void dot(const Operands& in, U (&dots)[kTokens][kVectors]) {
        constexpr int kRun = Operands::kForm.largest <= 31 ? 4 : 1;
        static_assert(kRun * 2 * Operands::kForm.largest * 127 <= INT16_MAX);
        MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
            MOEBLAS_UNROLL for (U& dot : dots[t]) dot = splat<U>(in.start(t));
        }
#pragma GCC unroll 1
        for (int first = 0; first < Operands::kGroupQuads; first += kRun) {
            Shorts sums[kTokens][kVectors] = {};
            MOEBLAS_UNROLL for (int quad = 0; quad < kRun; ++quad) {
                MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
                    const U inputs = splat<U>(load<uint32_t>(in.activations(t, first + quad)));
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                        const U codes = in.codes(first + quad, v);
                        sums[t][v] += even_bytes(codes) * even_bytes(inputs) + odd_bytes(codes) * odd_bytes(inputs);
                    }
                }
            }
            MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
                MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v] += add_pairs(sums[t][v]);
            }
        }
    }
};

}  // namespace moeblas::impl::cpu
