#include "formats/formats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "base/small_floats.hpp"
#include "layout/codebooks.hpp"

namespace moeblas::impl {
namespace {

template <class T>
T element(const uint8_t* plane, int64_t index) {
    T value;
    std::memcpy(&value, plane + index * sizeof(T), sizeof(T));
    return value;
}

int grid_value(const Layout& layout, const Planes& planes, int64_t k) {
    const Grid& grid = layout.grid;
    const int64_t at = k / grid.width;
    const int code = layout.code_bytes() == 1 ? planes.codes[at] : element<uint16_t>(planes.codes, at);
    EXPECT_LT(code, 1 << layout.bits);
    const int value = codebook(grid.book).value(code % 2048, static_cast<int>(k % grid.width));
    if (grid.signs == Grid::kShiftByCode) return value + (code >= 2048 ? -1 : 1);
    if (grid.signs == Grid::kShiftByGroup) return value + (planes.scales[k / layout.group] >= 8 ? -1 : 1);
    unsigned signs = planes.signs[k / 8];
    if (grid.signs == Grid::kSeven) signs += std::popcount(signs) % 2 * 128;
    return (signs >> k % 8 & 1) != 0 ? -value : value;
}

float code_value(const Layout& layout, const Planes& planes, int64_t k) {
    if (layout.codes == Codes::kGrid) return grid_value(layout, planes, k);
    const uint8_t code = planes.codes[k];
    EXPECT_LT(code, 1 << layout.bits);
    if (layout.codes == Codes::kE2m1) return kE2m1Doubled.at(code);
    if (layout.codes == Codes::kNonlinear) return kNonlinearLevels.at(code);
    if (layout.codes == Codes::kE4m3) return e4m3_to_float(code);
    return (code << layout.code_shift()) -
           (layout.offsets == Offsets::kZeroPoint ? planes.minimums[k / layout.group] : layout.bias);
}

// A group's scale, or its minimum.
float factor(const Layout& layout, const uint8_t* plane, const uint16_t* supers, int64_t k) {
    const int64_t group = k / layout.group;
    if (layout.scales == Scales::kF16) return f16_to_float(element<uint16_t>(plane, group));
    if (layout.scales == Scales::kF32) return element<float>(plane, group);
    if (layout.scales == Scales::kE8m0) return e8m0_half_to_float(plane[group]);
    if (layout.scales == Scales::kE4m3) return e4m3_half_to_float(plane[group]);
    const int s = layout.grid.signs == Grid::kShiftByGroup ? plane[group] % 8 : element<int8_t>(plane, group);
    const int step = layout.steps == Steps::kSixBits ? s - 32 : layout.steps == Steps::kOdd ? 2 * s + 1 : s;
    return std::ldexp(f16_to_float(supers[k / kSuperblock]), -layout.grid.fraction_bits) * step;
}

// A weight as layout.hpp defines it.
float weight(const Layout& layout, const Planes& planes, int64_t k) {
    if (layout.codes == Codes::kF32) return element<float>(planes.codes, k);
    if (layout.is_float())
        return (layout.codes == Codes::kF16 ? f16_to_float : bf16_to_float)(element<uint16_t>(planes.codes, k));
    const float scaled = factor(layout, planes.scales, planes.super_scales, k) * code_value(layout, planes, k);
    if (!layout.has_minimum()) return scaled;
    const float minimum = factor(layout, planes.minimums, planes.super_minimums, k);
    return layout.scales == Scales::kF16 ? scaled + minimum : scaled - minimum;
}

TEST(Formats, PlanesAgreeWithTheOracleAndJoinAgain) {
    std::mt19937 random;
    for (const Format& format : formats()) {
        SCOPED_TRACE(format.name);
        ASSERT_LT(layout_index(format.layout), kLayouts.size());
        const int64_t columns = 64 * kSuperblock + format.columns_multiple();
        std::vector<std::byte> row(format.row_bytes(columns));
        for (std::byte& byte : row) byte = static_cast<std::byte>(random());
        PlaneRows rows(format.layout, 1, columns);
        format.codec.split(row.data(), columns, rows[0]);

        std::vector<float> values(columns);
        format.decode(row.data(), columns, values.data());
        for (int64_t k = 0; k < columns; ++k) {
            const float value = weight(format.layout, rows[0], k);
            ASSERT_TRUE(value == values[k] || (std::isnan(value) && std::isnan(values[k]))) << "column " << k;
        }

        std::vector<std::byte> joined(row.size(), std::byte{0xa5});
        format.codec.join(rows[0], columns, joined.data());
        // Several of TQ1_0's bytes mean the same, and it joins to one of them.
        std::vector<float> again(columns);
        format.decode(joined.data(), columns, again.data());
        EXPECT_EQ(std::memcmp(again.data(), values.data(), values.size() * sizeof(float)), 0);
        EXPECT_TRUE(joined == row || format.type == MOEBLAS_TQ1_0);
    }
}

TEST(Formats, AreFoundByNumberAndName) {
    for (const Format& format : formats()) {
        EXPECT_EQ(find_format(format.type), &format);
        EXPECT_EQ(find_format(format.name), &format);
    }
    EXPECT_EQ(find_format(MOEBLAS_I32), nullptr);
}

}  // namespace
}  // namespace moeblas::impl
