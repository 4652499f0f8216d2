// The blocks that hold FP8 and integer checkpoints, for which GGUF has no type.
#include "formats/wiring.hpp"

namespace moeblas::impl {
namespace {

// f32 scale, then a group's E4M3 codes.
template <Layout kIs>
struct Fp8 {
    static constexpr Layout kLayout = kIs;
    static constexpr int kValues = kLayout.group, kBytes = 4 + kValues;

    static void wire(auto stored, Planes planes) {
        stored.bytes(0, planes.scales, 4);
        stored.bytes(4, planes.codes, kValues);
    }

    static void decode(In block, float* values) {
        for (int i = 0; i < kValues; ++i) values[i] = load<float>(block) * e4m3_to_float(block[4 + i]);
    }
};

// A scale, a zero point, then 16 bytes of nibbles for each 32 values, ordered as in Q4_0.
template <bool kWide>
struct Int4 {
    static constexpr Layout kLayout = kWide ? kUint4ZeroPoint128 : kUint4ZeroPoint32;
    static constexpr int kZero = kLayout.scale_bytes(), kNibbles = kZero + 1;
    static constexpr int kValues = kLayout.group, kBytes = kNibbles + kValues / 2;

    static void wire(auto stored, Planes planes) {
        stored.bytes(0, planes.scales, kZero);
        stored.bytes(kZero, planes.minimums, 1);
        for (int64_t run = 0; run < kValues / 32; ++run) {
            stored.template nibbles<16>(kNibbles + 16 * run, planes.codes + 32 * run);
        }
    }

    static void decode(In block, float* values) {
        const float scale = kWide ? load<float>(block) : load_f16(block);
        for (int i = 0; i < kValues; ++i) {
            const int code = block[kNibbles + i / 32 * 16 + i % 16] >> i % 32 / 16 * 4 & 15;
            values[i] = scale * static_cast<float>(code - block[kZero]);
        }
    }
};

// f32 scale, a zero point, 32 unsigned bytes.
struct Int8 {
    static constexpr int kValues = 32, kBytes = 37;
    static constexpr Layout kLayout = kUint8ZeroPoint32;

    static void wire(auto stored, Planes planes) {
        stored.bytes(0, planes.scales, 4);
        stored.bytes(4, planes.minimums, 1);
        stored.bytes(5, planes.codes, kValues);
    }

    static void decode(In block, float* values) {
        for (int i = 0; i < kValues; ++i) values[i] = load<float>(block) * static_cast<float>(block[5 + i] - block[4]);
    }
};

}  // namespace

std::vector<Format> own_formats() {
    return {block_format<Wired<Fp8<kE4m3Direct>>>(MOEBLAS_FP8, "fp8"),
            block_format<Wired<Int4<false>>>(MOEBLAS_INT4_G32, "int4_g32"),
            block_format<Wired<Int4<true>>>(MOEBLAS_INT4_G128, "int4_g128"),
            block_format<Wired<Fp8<kE4m3Fine>>>(MOEBLAS_FP8_G32, "fp8_g32"),
            block_format<Wired<Int8>>(MOEBLAS_INT8_G32, "int8_g32")};
}

}  // namespace moeblas::impl
