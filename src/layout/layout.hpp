// What a back end knows about a weight type: how codes and scales decode, and nothing of a file's bit order.
// Every layout but the floats decodes to w = scale[group] * q - minimum[group], with q a small integer, or for FP8 an
// E4M3 number.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace moeblas::impl {

enum class Codes : uint8_t {
    kUint,       // q = code - bias, or code - the group's zero point. A code of one bit counts twice, so it is a sign
    kE2m1,       // q = kE2m1Doubled[code]
    kNonlinear,  // q = kNonlinearLevels[code]
    kGrid,       // a code stands for several q: see Grid
    kE4m3,       // w = scale * e4m3_to_float(code)
    kF16,
    kBf16,
    kF32,
};

enum class Scales : uint8_t {
    kNone,
    kF16,       // one f16 a group
    kF32,       // one f32 a group
    kE8m0,      // one byte a group: e8m0_half_to_float
    kE4m3,      // one byte a group: e4m3_half_to_float
    kTwoLevel,  // one f16 a superblock times one small integer a group: see Steps
};

enum class Offsets : uint8_t {
    kNone,
    kMinimum,    // stored as the scale is. An f16 one has the other sign: w = scale * q + stored
    kZeroPoint,  // one byte a group, from 0 to 2^bits or 255, in the place of the bias
};

// The integer of a two-level scale, from its byte s in Planes.
enum class Steps : uint8_t {
    kSigned,    // s as an int8
    kSixBits,   // s - 32, with s below 64
    kFourBits,  // s, below 16
    kOdd,       // 2 * s + 1, with s below 16
};

// A code is an index into a codebook (codebooks.hpp), whose entries are `width` magnitudes.
struct Grid {
    enum Book : uint8_t { kNone, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S, kIq1 };
    enum Signs : uint8_t {
        kEight,         // bit i of a byte negates value i of its eight
        kSeven,         // the same, but bit 7 is 0 and stands for the parity of the others
        kShiftByGroup,  // no signs: q = value + 1, or - 1 if bit 3 of the group's step is set; s is the bits below it
        kShiftByCode,   // no signs: q = value + 1, or - 1 if the code's top bit is set; the index is the bits below it
    };
    Book book = kNone;
    Signs signs = kEight;
    int width = 1;
    int fraction_bits = 0;  // the superblock's scale is divided by 2 to this power

    constexpr bool operator==(const Grid&) const = default;
    constexpr bool has_signs() const { return book != kNone && signs <= kSeven; }
};

inline constexpr int kSuperblock = 256;
inline constexpr std::array<int8_t, 16> kE2m1Doubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
inline constexpr std::array<int8_t, 16> kNonlinearLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                            1,    13,   25,  38,  53,  69,  89,  113};

// A structural type, so that kernels can take one as a template argument.
struct Layout {
    Codes codes = Codes::kF32;
    int bits = 32;  // of a code
    int bias = 0;
    Scales scales = Scales::kNone;
    int group = 1;  // values that share a scale. A row may end inside a group of 128, at a multiple of 32
    Offsets offsets = Offsets::kNone;
    Steps steps = Steps::kSigned;
    Grid grid = {};

    constexpr bool operator==(const Layout&) const = default;
    constexpr bool is_float() const { return scales == Scales::kNone; }
    constexpr bool has_minimum() const { return offsets == Offsets::kMinimum; }
    constexpr int code_shift() const { return bits == 1 ? 1 : 0; }  // see Codes::kUint
    // Whether q needs nine bits. For an int8 product, the zero point must then become a minimum.
    constexpr bool has_wide_levels() const { return bits == 8 && offsets == Offsets::kZeroPoint; }
    // Bytes that one code, one group's scale and one group's offset take in Planes.
    constexpr int code_bytes() const { return (bits + 7) / 8; }
    constexpr int scale_bytes() const {
        return is_float() ? 0 : scales == Scales::kF32 ? 4 : scales == Scales::kF16 ? 2 : 1;
    }
    constexpr int offset_bytes() const { return offsets == Offsets::kNone ? 0 : has_minimum() ? scale_bytes() : 1; }
};

constexpr Layout grid_layout(int bits, int group, Grid grid) {
    return {Codes::kGrid, bits, 0, Scales::kTwoLevel, group, Offsets::kNone, Steps::kOdd, grid};
}

// Each layout, and the types that have it. A back end's decoder for a type is its decoder for these codes and scales.
inline constexpr Layout kUint1Direct{Codes::kUint, 1, 1, Scales::kF16, 128};                             // Q1_0
inline constexpr Layout kUint2Fine{Codes::kUint, 2, 1, Scales::kF16, 64};                                // Q2_0
inline constexpr Layout kUint2Direct{Codes::kUint, 2, 1, Scales::kF16, kSuperblock};                     // TQ1_0, TQ2_0
inline constexpr Layout kUint4Direct{Codes::kUint, 4, 8, Scales::kF16, 32};                              // Q4_0
inline constexpr Layout kUint5Direct{Codes::kUint, 5, 16, Scales::kF16, 32};                             // Q5_0
inline constexpr Layout kUint8Direct{Codes::kUint, 8, 128, Scales::kF16, 32};                            // Q8_0
inline constexpr Layout kUint4Minimum{Codes::kUint, 4, 0, Scales::kF16, 32, Offsets::kMinimum};          // Q4_1
inline constexpr Layout kUint5Minimum{Codes::kUint, 5, 0, Scales::kF16, 32, Offsets::kMinimum};          // Q5_1
inline constexpr Layout kUint4ZeroPoint32{Codes::kUint, 4, 0, Scales::kF16, 32, Offsets::kZeroPoint};    // INT4_G32
inline constexpr Layout kUint4ZeroPoint128{Codes::kUint, 4, 0, Scales::kF32, 128, Offsets::kZeroPoint};  // INT4_G128
inline constexpr Layout kUint8ZeroPoint32{Codes::kUint, 8, 0, Scales::kF32, 32, Offsets::kZeroPoint};    // INT8_G32
// Q2_K
inline constexpr Layout kUint2TwoLevel{Codes::kUint, 2, 0, Scales::kTwoLevel, 16, Offsets::kMinimum, Steps::kFourBits};
// Q3_K
inline constexpr Layout kUint3TwoLevel{Codes::kUint, 3, 4, Scales::kTwoLevel, 16, Offsets::kNone, Steps::kSixBits};
inline constexpr Layout kUint4TwoLevel{Codes::kUint, 4, 0, Scales::kTwoLevel, 32, Offsets::kMinimum};  // Q4_K
inline constexpr Layout kUint5TwoLevel{Codes::kUint, 5, 0, Scales::kTwoLevel, 32, Offsets::kMinimum};  // Q5_K
inline constexpr Layout kUint6TwoLevel{Codes::kUint, 6, 32, Scales::kTwoLevel, 16};                    // Q6_K
inline constexpr Layout kE2m1Direct{Codes::kE2m1, 4, 0, Scales::kE8m0, 32};                            // MXFP4
inline constexpr Layout kE2m1Fine{Codes::kE2m1, 4, 0, Scales::kE4m3, 16};                              // NVFP4
inline constexpr Layout kNonlinearDirect{Codes::kNonlinear, 4, 0, Scales::kF16, 32};                   // IQ4_NL
// IQ4_XS
inline constexpr Layout kNonlinearTwoLevel{Codes::kNonlinear, 4, 0, Scales::kTwoLevel, 32, {}, Steps::kSixBits};
inline constexpr Layout kGridIq2Xxs = grid_layout(8, 32, {Grid::kIq2Xxs, Grid::kSeven, 8, 3});
inline constexpr Layout kGridIq2Xs = grid_layout(9, 16, {Grid::kIq2Xs, Grid::kSeven, 8, 3});
inline constexpr Layout kGridIq2S = grid_layout(10, 16, {Grid::kIq2S, Grid::kEight, 8, 3});
inline constexpr Layout kGridIq3Xxs = grid_layout(8, 32, {Grid::kIq3Xxs, Grid::kSeven, 4, 2});
inline constexpr Layout kGridIq3S = grid_layout(9, 32, {Grid::kIq3S, Grid::kEight, 4, 0});
inline constexpr Layout kGridIq1S = grid_layout(11, 32, {Grid::kIq1, Grid::kShiftByGroup, 8, 3});
inline constexpr Layout kGridIq1M = grid_layout(12, 16, {Grid::kIq1, Grid::kShiftByCode, 8, 3});
inline constexpr Layout kE4m3Direct{Codes::kE4m3, 8, 0, Scales::kF32, 128};  // FP8, F8_E4M3
inline constexpr Layout kE4m3Fine{Codes::kE4m3, 8, 0, Scales::kF32, 32};     // FP8_G32
inline constexpr Layout kFloat16{Codes::kF16, 16};
inline constexpr Layout kBfloat16{Codes::kBf16, 16};
inline constexpr Layout kFloat32{Codes::kF32, 32};

// Every back end builds its kernels from this list.
inline constexpr std::array kLayouts = {
    kUint4Direct,       kUint5Direct,     kUint8Direct, kUint4TwoLevel,    kUint5TwoLevel,     kUint6TwoLevel,
    kE2m1Direct,        kFloat16,         kBfloat16,    kFloat32,          kUint4Minimum,      kUint5Minimum,
    kUint2TwoLevel,     kUint3TwoLevel,   kUint2Direct, kUint4ZeroPoint32, kUint4ZeroPoint128, kNonlinearDirect,
    kNonlinearTwoLevel, kE2m1Fine,        kE4m3Direct,  kGridIq2Xxs,       kGridIq2Xs,         kGridIq2S,
    kGridIq3Xxs,        kGridIq3S,        kGridIq1S,    kGridIq1M,         kUint1Direct,       kUint2Fine,
    kE4m3Fine,          kUint8ZeroPoint32};

// The position in kLayouts, or its size if the layout is not there.
constexpr size_t layout_index(const Layout& layout) {
    size_t index = 0;
    while (index < kLayouts.size() && kLayouts[index] != layout) ++index;
    return index;
}

// For messages: "uint4 with f16 scales per 32".
std::string describe(const Layout& layout);

}  // namespace moeblas::impl
