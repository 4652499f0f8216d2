// The CPU's kernels from inside, for every instruction set that this processor has, every format and both precisions.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "cpu/pack/packing.hpp"
#include "fixtures.hpp"

namespace moeblas::impl {
std::vector<Format> example_formats();
}  // namespace moeblas::impl

namespace moeblas::impl::cpu {
namespace {

class KernelsTest : public testing::TestWithParam<std::tuple<InstructionSet, Format>> {
protected:
    void SetUp() override {
        if (!set_.make_ready()) GTEST_SKIP() << "this processor has no " << set_.name;
    }

    std::vector<float> gemm(const CpuWeights& weights, const Matrices& matrix, Precision precision, const float* x,
                            int64_t tokens) const {
        const auto [experts, rows, columns] = matrix.tensor().shape;
        const auto plan = make_plan({set_, 1}, GemmProblem{format_.layout, rows, columns, precision});
        std::vector<float> y(tokens * rows);
        plan->run({tokens, {&weights}, view(x, columns), view(y.data(), rows), 1, 0},
                  Workspace(plan->workspace_bytes(tokens)).address(), nullptr);
        return y;
    }

    // More than one chunk, with a partial last step or group where the format allows one.
    int64_t awkward_columns() const {
        return format_.layout.is_float() ? 301 : 512 + (format_.layout.group == 128 ? 160 : format_.block_values);
    }

    const InstructionSet set_ = std::get<0>(GetParam());
    const Format format_ = std::get<1>(GetParam());
};

TEST_P(KernelsTest, EveryTileGivesTheSameRightBits) {
    constexpr int64_t kTokens = 67;
    const Matrices matrix(format_, {1, 45, awkward_columns()});
    const auto packed = matrix.pack(set_);
    const auto borrowed = matrix.pack(set_, {.borrow = true});
    const std::vector<float> x = gaussian(kTokens * awkward_columns());
    const std::vector<double> exact = matrix.product(x);
    for (const Precision precision : {Precision::kAuto, Precision::kF32}) {
        const std::vector<float> all = gemm(*packed, matrix, precision, x.data(), kTokens);
        EXPECT_LT(relative_error(all, exact), precision == Precision::kAuto ? 6e-3 : 1e-5);
        for (int64_t tokens = 1; tokens <= 14; ++tokens) {
            for (const CpuWeights* weights : {packed.get(), borrowed.get()}) {
                const std::vector<float> some = gemm(*weights, matrix, precision, x.data(), tokens);
                EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin())) << tokens << " tokens";
            }
        }
        EXPECT_EQ(gemm(*borrowed, matrix, precision, x.data(), kTokens), all);
    }
}

// Each row repeats one code, and each token is all 127 or all -127, so every 16-bit sum reaches its bound.
TEST_P(KernelsTest, NoCodeSaturates) {
    if (!has_integer_codes(format_.layout)) GTEST_SKIP() << "floats have no integer sums";
    constexpr int64_t kTokens = 13;
    const Layout& layout = format_.layout;
    Matrices matrix(format_, {1, int64_t{1} << std::min(layout.bits, 9), kSuperblock});
    matrix.edit([&](int64_t row, const Planes& planes) {
        for (int64_t code = 0; code < kSuperblock / layout.grid.width; ++code) {
            std::memcpy(planes.codes + code * layout.code_bytes(), &row, layout.code_bytes());
        }
        if (layout.grid.has_signs()) std::fill_n(planes.signs, kSuperblock / 8, 0);
    });
    std::vector<float> x(kTokens * kSuperblock);
    for (size_t i = 0; i < x.size(); ++i) x[i] = i / kSuperblock % 2 == 0 ? 127 : -127;
    const auto weights = matrix.pack(set_);
    for (int64_t tokens = 1; tokens <= kTokens; ++tokens) {
        const std::vector<float> y = gemm(*weights, matrix, Precision::kAuto, x.data(), tokens);
        EXPECT_LT(relative_error(y, matrix.product(std::span(x).first(tokens * kSuperblock))), 1e-6) << tokens;
        if (tokens == 1) {
            EXPECT_EQ(gemm(*matrix.pack(set_, {.borrow = true}), matrix, Precision::kAuto, x.data(), 1), y);
        }
    }
}

TEST_P(KernelsTest, TheFastPackerAgreesWithThePlainOneOnRandomBits) {
    Matrices matrix(format_, {2, 45, awkward_columns()});
    matrix.randomize_bits();
    const FastPaths found = find_fast_paths(format_.layout, format_.codec, *set_.kernels);
    ASSERT_TRUE(found.transposition || found.blocks != nullptr);
    const auto fast = matrix.pack(set_);
    const FastPaths none;
    const CpuWeights plain(matrix.tensor(), {}, none, *set_.kernels, 1);
    ASSERT_EQ(fast->bytes(), plain.bytes());
    EXPECT_EQ(std::memcmp(fast->packed(0, 0, 0), plain.packed(0, 0, 0), plain.bytes()), 0);

    if (format_.type == MOEBLAS_TQ1_0) return;  // several of its bytes have the same digits
    Matrices unpacked(format_, matrix.tensor().shape);
    fast->unpack(unpacked.mutable_tensor());
    EXPECT_EQ(unpacked.bytes(), matrix.bytes());
}

// The example has the layout and the size of Q4_0, in another order.
TEST_P(KernelsTest, BlockKernelsServeTheFormatsThatHaveTheirOrder) {
    const bool is_example = std::string_view(format_.name) == "q4_pairs";
    EXPECT_EQ(find_fast_paths(format_.layout, format_.codec, *set_.kernels).blocks != nullptr,
              has_integer_codes(format_.layout) && !is_example);
}

// A second term multiplies one step, from the middle of a block.
TEST_P(KernelsTest, BorrowedWeightsMeetOutliersInEveryStep) {
    if (!has_integer_codes(format_.layout)) GTEST_SKIP() << "floats need no second term";
    const Matrices matrix(format_, {1, 45, awkward_columns()});
    std::vector<float> x = gaussian(2 * awkward_columns());
    for (size_t at = 5; at < x.size(); at += kStep) x[at] = 1000;
    const auto borrowed = matrix.pack(set_, {.borrow = true});
    const std::vector<float> both = gemm(*matrix.pack(set_), matrix, Precision::kAuto, x.data(), 2);
    EXPECT_LT(relative_error(both, matrix.product(x)), 1e-4);
    EXPECT_EQ(gemm(*borrowed, matrix, Precision::kAuto, x.data(), 2), both);
    EXPECT_EQ(gemm(*borrowed, matrix, Precision::kAuto, x.data(), 1), std::vector(both.begin(), both.begin() + 45));
}

// With random bits, so with every code and every kind of scale.
TEST_P(KernelsTest, ExpandsToTheDecodedValues) {
    constexpr int64_t kRows = 45;
    const int64_t columns = awkward_columns();
    Matrices matrix(format_, {3, kRows, columns});
    matrix.randomize_bits();
    // The stated limits: zero points fit their codes, and f32 scales are below 2^103.
    matrix.edit([&, &layout = format_.layout](int64_t /*row*/, const Planes& planes) {
        for (int64_t group = 0; group < ceil_div(columns, layout.group); ++group) {
            if (layout.offsets == Offsets::kZeroPoint) planes.minimums[group] %= (1 << layout.bits) + 1;
            if (layout.scales == Scales::kF32) planes.scales[4 * group + 3] &= 0xef;
        }
    });
    std::vector<float> exact(round_up(columns, format_.block_values));
    for (const bool borrow : {false, true}) {
        std::vector<float> all(2 * kRows * columns);
        matrix.pack(set_, {.borrow = borrow})->dequantize(1, 2, view(all.data(), columns), nullptr);
        for (int64_t row = 0; row < 2 * kRows; ++row) {
            format_.decode(matrix.tensor().row(1, row), columns, exact.data());
            ASSERT_TRUE(std::equal(exact.begin(), exact.begin() + columns, all.begin() + row * columns,
                                   [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }))
                << "row " << row;
        }
    }
}

std::vector<Format> tested_formats() {
    std::vector<Format> all = example_formats();
    all.insert(all.end(), formats().begin(), formats().end());
    return all;
}

INSTANTIATE_TEST_SUITE_P(Cpu, KernelsTest,
                         testing::Combine(testing::ValuesIn(instruction_sets()), testing::ValuesIn(tested_formats())),
                         [](const auto& info) {
                             return test_name(std::get<0>(info.param)) + "_" + std::get<1>(info.param).name;
                         });

TEST(Transposition, IsRefusedToAFormatThatComputes) {
    RowCodec adding = find_format("q8_0")->codec;
    adding.split = [](const std::byte* row, int64_t columns, const Planes& planes) {
        find_format("q8_0")->codec.split(row, columns, planes);
        planes.codes[5] += planes.codes[6];
    };
    EXPECT_FALSE(find_transposition(kUint8Direct, adding));
}

}  // namespace
}  // namespace moeblas::impl::cpu
