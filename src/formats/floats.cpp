// F32, F16, BF16 and F8_E4M3: a row is its own plane of codes.
#include "formats/block.hpp"

namespace moeblas::impl {
namespace {

template <class Bits>
void split(const std::byte* row, int64_t columns, const Planes& planes) {
    std::memcpy(planes.codes, row, static_cast<size_t>(columns) * sizeof(Bits));
}

template <class Bits>
void join(const Planes& planes, int64_t columns, std::byte* row) {
    std::memcpy(row, planes.codes, static_cast<size_t>(columns) * sizeof(Bits));
}

template <class Bits, float (*kWiden)(Bits)>
void decode(const std::byte* row, int64_t columns, float* values) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(row);
    for (int64_t k = 0; k < columns; ++k) values[k] = kWiden(load<Bits>(bytes + k * sizeof(Bits)));
}

template <class Bits, float (*kWiden)(Bits)>
Format float_format(moeblas_type type, const char* name, const Layout& layout) {
    return {type, name, 1, sizeof(Bits), layout, {split<Bits>, join<Bits>, 1, sizeof(Bits)}, decode<Bits, kWiden>};
}

// F8_E4M3 has no scales. With scales of 1 it has the layout of FP8, and so all of its kernels.
void split_e4m3(const std::byte* row, int64_t columns, const Planes& planes) {
    constexpr float kOne = 1;
    split<uint8_t>(row, columns, planes);
    for (int64_t group = 0; group < ceil_div(columns, kE4m3Direct.group); ++group)
        std::memcpy(planes.scales + group * sizeof(kOne), &kOne, sizeof(kOne));
}

float f32_to_float(uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace

std::vector<Format> float_formats() {
    return {float_format<uint32_t, f32_to_float>(MOEBLAS_F32, "f32", kFloat32),
            float_format<uint16_t, f16_to_float>(MOEBLAS_F16, "f16", kFloat16),
            float_format<uint16_t, bf16_to_float>(MOEBLAS_BF16, "bf16", kBfloat16),
            {MOEBLAS_F8_E4M3,
             "f8_e4m3",
             1,
             1,
             kE4m3Direct,
             {split_e4m3, join<uint8_t>, 1, 1},
             decode<uint8_t, e4m3_to_float>}};
}

}  // namespace moeblas::impl
