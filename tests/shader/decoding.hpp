#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "support/data.hpp"

namespace moeblas::test {

// Among random bits, one f16 in 32 is subnormal, and one E4M3 in 16. Only what f32 cannot hold in full is let off.
inline void expect_decodes_any_bits(const Device& device, moeblas_type type) {
    Random random;
    Tensor tensor = Tensor(type, 1, 128, 512).scramble(random);
    const size_t zero_point = type == MOEBLAS_INT4_G32 ? 2 : type == MOEBLAS_INT4_G128 ? 4 : tensor.bytes.size();
    for (size_t at = zero_point; at < tensor.bytes.size(); at += describe_type(type).block_bytes)
        tensor.bytes[at] %= 17;
    const std::vector<float> expected = reference::dequantize(tensor.get());
    const Buffer expanded(device, 4 * std::ssize(expected));
    Weights(device, tensor.get()).expand(0, 1, expanded.view(MOEBLAS_F32));
    const std::vector<float> actual = expanded.read<float>();
    for (size_t i = 0; i < expected.size(); ++i) {
        if (!std::isfinite(expected[i]) || (expected[i] != 0 && std::abs(expected[i]) < 0x1p-116F)) continue;
        ASSERT_EQ(actual[i], expected[i]) << describe_type(type).name << ", weight " << i;
    }
}

}  // namespace moeblas::test
