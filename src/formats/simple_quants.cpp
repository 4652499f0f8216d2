// Q4_0, Q5_0 and Q8_0: 32 values under one f16 scale.
#include <array>

#include "formats/block.hpp"

namespace moeblas::impl {
namespace {

// f16 scale, 16 bytes of nibbles.
struct Q40 {
    static constexpr int kValues = 32, kBytes = 18;
    static constexpr Layout kLayout = kUint4Direct;

    static void split(In block, Planes planes) {
        std::memcpy(planes.scales, block, 2);
        split_nibbles<16>(block + 2, planes.codes);
    }
    static void join(Planes planes, Out block) {
        std::memcpy(block, planes.scales, 2);
        join_nibbles<16>(planes.codes, block + 2);
    }

    static void decode(In block, float* values) {
        const float scale = load_f16(block);
        for (int j = 0; j < 16; ++j) {
            values[j] = scale * static_cast<float>(block[2 + j] % 16 - 8);
            values[j + 16] = scale * static_cast<float>((block[2 + j] >> 4) - 8);
        }
    }
};

// Bit i of the index, moved to bit 4 of byte i.
constexpr auto kFifthBits = [] {
    std::array<uint64_t, 256> table{};
    for (uint64_t index = 0; index < table.size(); ++index) {
        for (int i = 0; i < 8; ++i) table[index] |= (index >> i & 1) << (8 * i + 4);
    }
    return table;
}();

// f16 scale, 32 fifth bits, 16 bytes of nibbles.
struct Q50 {
    static constexpr int kValues = 32, kBytes = 22;
    static constexpr Layout kLayout = kUint5Direct;

    static void split(In block, Planes planes) {
        std::memcpy(planes.scales, block, 2);
        // SSE2 cannot spread bits over bytes, so this one works on words.
        for (int64_t word = 0; word < 4; ++word) {
            const uint64_t nibbles = load<uint64_t>(block + 6 + word % 2 * 8) >> word / 2 * 4 & 0x0f0f0f0f0f0f0f0f;
            const uint64_t codes = nibbles | kFifthBits[block[2 + word]];
            std::memcpy(planes.codes + word * 8, &codes, 8);
        }
    }
    static void join(Planes planes, Out block) {
        std::memcpy(block, planes.scales, 2);
        uint32_t fifth_bits = 0;
        for (int i = 0; i < 32; ++i) fifth_bits |= (planes.codes[i] >> 4 & 1U) << i;
        std::memcpy(block + 2, &fifth_bits, 4);
        join_nibbles<16>(planes.codes, block + 6);
    }

    static void decode(In block, float* values) {
        const float scale = load_f16(block);
        for (int i = 0; i < 32; ++i) {
            const int low = i < 16 ? block[6 + i] % 16 : block[6 + i - 16] / 16;
            const int high = block[2 + i / 8] >> i % 8 & 1;
            values[i] = scale * static_cast<float>(low + 16 * high - 16);
        }
    }
};

// f16 scale, 32 signed bytes. Flipping the sign bit adds the layout's bias of 128.
struct Q80 {
    static constexpr int kValues = 32, kBytes = 34;
    static constexpr Layout kLayout = kUint8Direct;

    static void flip_signs(In from, Out to) {
        for (int i = 0; i < 32; ++i) to[i] = from[i] ^ 0x80;
    }
    static void split(In block, Planes planes) {
        std::memcpy(planes.scales, block, 2);
        flip_signs(block + 2, planes.codes);
    }
    static void join(Planes planes, Out block) {
        std::memcpy(block, planes.scales, 2);
        flip_signs(planes.codes, block + 2);
    }

    static void decode(In block, float* values) {
        const float scale = load_f16(block);
        for (int i = 0; i < 32; ++i) values[i] = scale * static_cast<float>(static_cast<int8_t>(block[2 + i]));
    }
};

}  // namespace

Format q4_0_format() { return block_format<Q40>(MOEBLAS_Q4_0, "q4_0"); }
Format q5_0_format() { return block_format<Q50>(MOEBLAS_Q5_0, "q5_0"); }
Format q8_0_format() { return block_format<Q80>(MOEBLAS_Q8_0, "q8_0"); }

}  // namespace moeblas::impl
