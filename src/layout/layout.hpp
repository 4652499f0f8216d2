// What a back end knows about a weight type: how codes and scales decode, and nothing of a file's bit order.
// Every quantized layout decodes to w = scale[group] * q - minimum[group], with q an int8.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace moeblas::impl {

enum class Codes : uint8_t {
    kUint,  // q = code - bias
    kE2m1,  // q = kE2m1Doubled[code]
    kF16,
    kBf16,
    kF32,
};

enum class Scales : uint8_t {
    kNone,
    kF16,       // one f16 a group
    kE8m0,      // one byte a group: e8m0_half_to_float
    kTwoLevel,  // one f16 a superblock times one int8 a group; a minimum has the same form
};

inline constexpr int kSuperblock = 256;
inline constexpr std::array<int8_t, 16> kE2m1Doubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// A structural type, so that kernels can take one as a template argument.
struct Layout {
    Codes codes = Codes::kF32;
    int bits = 32;  // of a code
    int bias = 0;
    Scales scales = Scales::kNone;
    int group = 1;  // values that share a scale
    bool has_minimum = false;

    constexpr bool operator==(const Layout&) const = default;
    constexpr bool is_float() const { return scales == Scales::kNone; }
    // Bytes that one code, and one group's scale, take in Planes.
    constexpr int code_bytes() const { return (bits + 7) / 8; }
    constexpr int scale_bytes() const { return is_float() ? 0 : scales == Scales::kF16 ? 2 : 1; }
};

inline constexpr Layout kUint4Direct{Codes::kUint, 4, 8, Scales::kF16, 32};
inline constexpr Layout kUint5Direct{Codes::kUint, 5, 16, Scales::kF16, 32};
inline constexpr Layout kUint8Direct{Codes::kUint, 8, 128, Scales::kF16, 32};
inline constexpr Layout kUint4TwoLevel{Codes::kUint, 4, 0, Scales::kTwoLevel, 32, true};
inline constexpr Layout kUint5TwoLevel{Codes::kUint, 5, 0, Scales::kTwoLevel, 32, true};
inline constexpr Layout kUint6TwoLevel{Codes::kUint, 6, 32, Scales::kTwoLevel, 16};
inline constexpr Layout kE2m1Direct{Codes::kE2m1, 4, 0, Scales::kE8m0, 32};
inline constexpr Layout kFloat16{Codes::kF16, 16};
inline constexpr Layout kBfloat16{Codes::kBf16, 16};
inline constexpr Layout kFloat32{Codes::kF32, 32};

// Every back end builds its kernels from this list.
inline constexpr std::array kLayouts = {kUint4Direct,   kUint5Direct, kUint8Direct, kUint4TwoLevel, kUint5TwoLevel,
                                        kUint6TwoLevel, kE2m1Direct,  kFloat16,     kBfloat16,      kFloat32};

// The position in kLayouts, or its size if the layout is not there.
constexpr size_t layout_index(const Layout& layout) {
    size_t index = 0;
    while (index < kLayouts.size() && kLayouts[index] != layout) ++index;
    return index;
}

// For messages: "uint4 with f16 scales per 32".
std::string describe(const Layout& layout);

}  // namespace moeblas::impl
