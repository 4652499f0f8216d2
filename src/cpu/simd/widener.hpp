// The vector parts of the tile loader for strided layouts: runs of elements to f32, and rows of f32 to a chunk of
// packed f32, which the float tiles then read. Bound by conversions and shuffles.
#pragma once

#include <utility>

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

template <class Isa>
class Widener {
public:
    static void widen(const Runs& runs) {
        switch (runs.encoding) {
            case Encoding::kF32:
                return widen_plain<32>(runs, [](const std::byte* from) { return load<F>(from); });
            case Encoding::kF16:
                return widen_plain<16>(runs, [](const std::byte* from) { return Isa::load_halves(from); });
            case Encoding::kBf16:
                return widen_plain<16>(runs, [](const std::byte* from) { return as<F>(Isa::load_shorts(from) << 16); });
            case Encoding::kInt8:
                return widen_plain<8>(runs, [](const std::byte* from) { return to_float<Isa>(Isa::load_bytes(from)); });
            case Encoding::kE4m3:
                return widen_plain<8>(runs, [](const std::byte* from) { return fp8<Encoding::kE4m3>(from); });
            case Encoding::kE4m3Fnuz:
                return widen_plain<8>(runs, [](const std::byte* from) { return fp8<Encoding::kE4m3Fnuz>(from); });
            case Encoding::kE5m2:
                return widen_plain<8>(runs, [](const std::byte* from) { return fp8<Encoding::kE5m2>(from); });
            case Encoding::kE5m2Fnuz:
                return widen_plain<8>(runs, [](const std::byte* from) { return fp8<Encoding::kE5m2Fnuz>(from); });
            case Encoding::kInt4:
                return widen_plain<4>(runs, [](const std::byte* from) { return to_float<Isa>(nibbles<1>(from) - 8); });
            case Encoding::kE2m1:
                return widen_plain<4>(runs, [](const std::byte* from) {
                    const U codes = nibbles<0>(from);
                    return as<F>(small_float<1, 1>(codes & 7) | codes >> 3 << 31);
                });
            default:
                return widen_q8(runs);
        }
    }

    static void stage_rows(const float* rows, int steps, float* floats) {
#pragma GCC unroll 1
        for (int row = 0; row < kPanelRows; row += kLanes) {
            const std::byte* lanes[kLanes];
            MOEBLAS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
                lanes[lane] = reinterpret_cast<const std::byte*>(rows + (row + lane) * kFloatChunkColumns);
            }
            for (int column = 0; column < steps * kStep; column += 4) {
                U cells[4];
                Isa::transpose(lanes, 4 * column, cells);
                MOEBLAS_UNROLL for (int i = 0; i < 4; ++i) store(floats + (column + i) * kPanelRows + row, cells[i]);
            }
        }
    }

    static void scale_cells(const float* factors, int count, float* cells) {
        for (; count > 0; --count, cells += kPanelRows) {
            MOEBLAS_UNROLL for (int row = 0; row < kPanelRows; row += kLanes) {
                store(cells + row, load<F>(cells + row) * load<F>(factors + row));
            }
        }
    }

private:
    using F = typename Isa::F;
    using U = typename Isa::U;
    using I = typename Isa::I;
    static constexpr int kLanes = Isa::kLanes;

    template <int kBits, class Decode>
    MOEBLAS_INLINE static void widen_run(const std::byte* from, int length, float* to, Decode decode) {
        constexpr int kBytes = kLanes * kBits / 8;
        for (; length >= kLanes; length -= kLanes, from += kBytes, to += kLanes) store(to, decode(from));
        if (length == 0) return;
        std::byte tail[kBytes] = {};
        std::memcpy(tail, from, (length * kBits + 7) / 8);
        store(to, decode(tail));
    }

    template <int kBits, class Decode>
    static void widen_plain(const Runs& given, Decode decode) {
        const Runs runs = given;
        for (int run = 0; run < runs.count; ++run) {
            const auto index = static_cast<uint64_t>(runs.first + run * runs.stride);
            widen_run<kBits>(runs.data + index * kBits / 8, runs.length, runs.to + run * runs.to_stride, decode);
        }
    }

    static void widen_q8(const Runs& given) {
        const Runs runs = given;
        for (int run = 0; run < runs.count; ++run) {
            const auto index = static_cast<uint64_t>(runs.first + run * runs.stride);
            const std::byte* block = runs.data + index / kQ8BlockValues * kQ8BlockBytes;
            int skipped = static_cast<int>(index % kQ8BlockValues);
            for (int at = 0; at < runs.length; at += kQ8BlockValues - skipped, skipped = 0, block += kQ8BlockBytes) {
                const F scale = Isa::from_halves(splat<U>(uint32_t{load<uint16_t>(block)}));
                const int left = runs.length - at;
                widen_run<8>(block + 2 + skipped, left < kQ8BlockValues - skipped ? left : kQ8BlockValues - skipped,
                             runs.to + run * runs.to_stride + at,
                             [scale](const std::byte* from) { return to_float<Isa>(Isa::load_bytes(from)) * scale; });
            }
        }
    }

    // Subnormals go through an integer, which stays right when the host program flushes denormals.
    template <int kMantissaBits, int kBias>
    MOEBLAS_INLINE static U small_float(U magnitudes) {
        constexpr float kLeast = 1.0F / (1 << (kBias + kMantissaBits - 1));
        return as<I>(magnitudes) < 1 << kMantissaBits ? as<U>(to_float<Isa>(magnitudes) * kLeast)
                                                      : (magnitudes << (23 - kMantissaBits)) + ((127U - kBias) << 23);
    }

    template <Encoding kEncoding>
    MOEBLAS_INLINE static F fp8(const std::byte* from) {
        constexpr Fp8Form kForm(kEncoding);
        constexpr bool kFnuz = Fp8Form::is_fnuz(kEncoding);
        const U bytes = Isa::load_bytes(from);  // with their signs extended
        const U bits = small_float<kForm.mantissa_bits, kForm.bias>(bytes & 127) | (bytes & 0x80000000);
        if constexpr (kFnuz) return as<F>(bits | (as<U>(as<I>(bytes) == -128) & 0x7fc00000));
        return as<F>(bits | (as<U>(as<I>(bytes & 127) >= static_cast<int>(kForm.first_special)) & 0x7f800000));
    }

    // Lane i gets nibble i ^ kSwap.
    template <int kSwap, int... kLane>
    MOEBLAS_INLINE static U spread(const std::byte* from, std::integer_sequence<int, kLane...> /*lanes*/) {
        uint32_t words[2] = {};
        std::memcpy(words, from, kLanes / 2);
        const U both = I{kLane...} < 8 ? splat<U>(words[0]) : splat<U>(words[1]);
        return both >> U{((kLane % 8 ^ kSwap) * 4U)...} & 15;
    }
    template <int kSwap>
    MOEBLAS_INLINE static U nibbles(const std::byte* from) {
        return spread<kSwap>(from, std::make_integer_sequence<int, kLanes>());
    }
};

}  // namespace moeblas::impl::cpu
