// The types of ternary and binary models: TQ1_0, TQ2_0, Q2_0 and Q1_0. A block is values of -1, 0 or 1, and an f16
// scale.
#include <array>

#include "formats/wiring.hpp"

namespace moeblas::impl {
namespace {

// A byte is a fraction of 256, and its first digits in base 3 are codes. Several bytes can have the same digits, and
// `join` writes the one that quantizers do.
struct Tq1 {
    static constexpr int kValues = 256, kBytes = 54;
    static constexpr Layout kLayout = kUint2Direct;

    // Digit d of byte j belongs to value kCount * d + j.
    template <int kCount, int kDigits>
    static void split_run(In bytes, Out codes) {
        for (int j = 0; j < kCount; ++j) {
            int fraction = bytes[j];
            for (int digit = 0; digit < kDigits; ++digit) {
                codes[kCount * digit + j] = static_cast<uint8_t>(fraction * 3 >> 8);
                fraction = fraction * 3 & 255;
            }
        }
    }
    template <int kCount, int kDigits>
    static void join_run(In codes, Out bytes) {
        for (int j = 0; j < kCount; ++j) {
            int number = 0;
            for (int digit = 0; digit < 5; ++digit)
                number = 3 * number + (digit < kDigits ? codes[kCount * digit + j] : 0);
            bytes[j] = static_cast<uint8_t>(ceil_div(number * 256, 243));
        }
    }
    static void split(In block, Planes planes) {
        split_run<32, 5>(block, planes.codes);
        split_run<16, 5>(block + 32, planes.codes + 160);
        split_run<4, 4>(block + 48, planes.codes + 240);
        std::memcpy(planes.scales, block + 52, 2);
    }
    static void join(Planes planes, Out block) {
        join_run<32, 5>(planes.codes, block);
        join_run<16, 5>(planes.codes + 160, block + 32);
        join_run<4, 4>(planes.codes + 240, block + 48);
        std::memcpy(block + 52, planes.scales, 2);
    }

    static void decode(In block, float* values) {
        static constexpr std::array kPowers = {3, 9, 27, 81, 243};
        const float scale = load_f16(block + 52);
        for (int i = 0; i < kValues; ++i) {
            const int byte = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
            const int digit = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
            const int code = block[byte] * kPowers[digit] / 256 % 3;
            values[i] = scale * static_cast<float>(code - 1);
        }
    }
};

struct Tq2 {
    static constexpr int kValues = 256, kBytes = 66;
    static constexpr Layout kLayout = kUint2Direct;

    static void wire(auto stored, Planes planes) {
        stored.bit_pairs(0, planes.codes);
        stored.bytes(64, planes.scales, 2);
    }

    static void decode(In block, float* values) {
        const float scale = load_f16(block + 64);
        for (int i = 0; i < kValues; ++i) values[i] = scale * static_cast<float>(bit_pair(block, i) - 1);
    }
};

// Q1_0 and Q2_0: the scale, then 16 bytes of codes in their natural order, from the lowest bit up.
template <Layout kIs>
struct BitString {
    static constexpr Layout kLayout = kIs;
    static constexpr int kBits = kLayout.bits, kValues = kLayout.group, kBytes = 18;

    static void wire(auto stored, Planes planes) {
        stored.bytes(0, planes.scales, 2);
        for (int64_t byte = 0; byte < 16; ++byte) {
#pragma GCC unroll 8
            for (int bit = 0; bit < 8; bit += kBits)
                stored.field(2 + byte, bit, {planes.codes + (8 * byte + bit) / kBits, kBits});
        }
    }

    static void decode(In block, float* values) {
        const float scale = load_f16(block);
        for (int i = 0; i < kValues; ++i) {
            const int code = block[2 + i * kBits / 8] >> i * kBits % 8 & ((1 << kBits) - 1);
            values[i] = kBits == 2 ? scale * static_cast<float>(code - 1) : code != 0 ? scale : -scale;
        }
    }
};

}  // namespace

std::vector<Format> ternary_formats() {
    return {block_format<Tq1>(MOEBLAS_TQ1_0, "tq1_0"), block_format<Wired<Tq2>>(MOEBLAS_TQ2_0, "tq2_0"),
            block_format<Wired<BitString<kUint1Direct>>>(MOEBLAS_Q1_0, "q1_0"),
            block_format<Wired<BitString<kUint2Fine>>>(MOEBLAS_Q2_0, "q2_0")};
}

}  // namespace moeblas::impl
