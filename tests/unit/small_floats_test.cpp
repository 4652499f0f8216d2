#include "base/small_floats.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace moeblas::impl {
namespace {

struct Narrow {
    int mantissa_bits, bias;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);

    int infinity() const { return (2 * bias + 1) << mantissa_bits; }
    // By IEEE 754's definition, with infinity as the next power of two.
    double value(int magnitude) const {
        const int exponent = magnitude >> mantissa_bits;
        const int mantissa = magnitude % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
        return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    }
};

using SmallFloats = testing::TestWithParam<Narrow>;
INSTANTIATE_TEST_SUITE_P(All, SmallFloats,
                         testing::Values(Narrow{10, 15, f16_to_float, float_to_f16},
                                         Narrow{7, 127, bf16_to_float, float_to_bf16}),
                         [](const auto& test) { return test.index == 0 ? "f16" : "bf16"; });

TEST_P(SmallFloats, EveryFiniteValueSurvivesBothWays) {
    const Narrow& type = GetParam();
    for (int bits = 0; bits < type.infinity(); ++bits) {
        ASSERT_EQ(type.widen(bits), type.value(bits));
        ASSERT_EQ(type.widen(bits | 0x8000), -type.value(bits));
        ASSERT_EQ(type.narrow(type.widen(bits)), bits);
        ASSERT_EQ(type.narrow(type.widen(bits | 0x8000)), bits | 0x8000);
    }
}

TEST_P(SmallFloats, RoundToNearestAndTiesToEven) {
    const Narrow& type = GetParam();
    for (int bits = 0; bits < type.infinity(); ++bits) {
        const auto middle = static_cast<float>((type.value(bits) + type.value(bits + 1)) / 2);
        ASSERT_EQ(type.narrow(std::nextafter(middle, 0.0F)), bits);
        ASSERT_EQ(type.narrow(middle), bits + bits % 2);
        ASSERT_EQ(type.narrow(std::nextafter(middle, INFINITY)), bits + 1);
    }
}

TEST_P(SmallFloats, KeepInfinityAndNan) {
    const Narrow& type = GetParam();
    EXPECT_EQ(type.widen(type.infinity()), INFINITY);
    EXPECT_EQ(type.narrow(-INFINITY), type.infinity() | 0x8000);
    EXPECT_EQ(type.narrow(3.4e38F), type.infinity());
    for (int bits = type.infinity() + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(type.widen(bits)));
    for (const uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
        EXPECT_TRUE(std::isnan(type.widen(type.narrow(std::bit_cast<float>(nan)))));
    }
}

TEST(E8m0, EveryByteIsAPowerOfTwo) {
    for (int bits = 0; bits < 256; ++bits) ASSERT_EQ(e8m0_half_to_float(bits), std::ldexp(1.0, bits - 128));
}

}  // namespace
}  // namespace moeblas::impl
