// The CPU's kernels from inside, for every instruction set that this processor has, every format and both precisions.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "cpu/packing.hpp"
#include "fixtures.hpp"

namespace moeblas::impl::cpu {
namespace {

class KernelsTest : public testing::TestWithParam<std::tuple<InstructionSet, Format>> {
protected:
    void SetUp() override {
        if (!set_.available) GTEST_SKIP() << "this processor has no " << set_.name;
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

    // More than two chunks, with a partial last step where the format allows one.
    int64_t awkward_columns() const { return format_.block_values == 1 ? 301 : 1024 + format_.block_values; }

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
    if (format_.layout.is_float()) GTEST_SKIP() << "floats have no integer sums";
    constexpr int64_t kTokens = 13;
    Matrices matrix(format_, {1, int64_t{1} << format_.layout.bits, kSuperblock});
    matrix.edit([](int64_t row, const Planes& planes) { std::fill_n(planes.codes, kSuperblock, row); });
    std::vector<float> x(kTokens * kSuperblock);
    for (size_t i = 0; i < x.size(); ++i) x[i] = i / kSuperblock % 2 == 0 ? 127 : -127;
    const auto weights = matrix.pack(set_);
    for (int64_t tokens = 1; tokens <= kTokens; ++tokens) {
        const std::vector<float> y = gemm(*weights, matrix, Precision::kAuto, x.data(), tokens);
        EXPECT_LT(relative_error(y, matrix.product(std::span(x).first(tokens * kSuperblock))), 1e-6) << tokens;
    }
}

TEST_P(KernelsTest, TheFastPackerAgreesWithThePlainOneOnRandomBits) {
    Matrices matrix(format_, {2, 45, awkward_columns()});
    matrix.randomize_bits();
    const Transpositions found = find_transpositions(format_.layout, format_.codec);
    ASSERT_TRUE(found.exact);
    EXPECT_EQ(found.loose.has_value(), format_.layout.scales == Scales::kTwoLevel);
    const auto fast = matrix.pack(set_);
    const Transpositions none;
    const CpuWeights plain(matrix.tensor(), {}, none, *set_.kernels, 1);
    ASSERT_EQ(fast->bytes(), plain.bytes());
    EXPECT_EQ(std::memcmp(fast->packed(0, 0, 0), plain.packed(0, 0, 0), plain.bytes()), 0);

    Matrices unpacked(format_, matrix.tensor().shape);
    fast->unpack(unpacked.mutable_tensor());
    EXPECT_EQ(unpacked.bytes(), matrix.bytes());
}

INSTANTIATE_TEST_SUITE_P(Cpu, KernelsTest,
                         testing::Combine(testing::ValuesIn(instruction_sets()),
                                          testing::ValuesIn(formats().begin(), formats().end())),
                         [](const auto& info) {
                             return test_name(std::get<0>(info.param)) + "_" + std::get<1>(info.param).name;
                         });

TEST(Transposition, IsRefusedToAFormatThatComputes) {
    RowCodec adding = find_format("q8_0")->codec;
    adding.split = [](const std::byte* row, int64_t columns, const Planes& planes) {
        find_format("q8_0")->codec.split(row, columns, planes);
        planes.codes[5] += planes.codes[6];
    };
    EXPECT_FALSE(find_transpositions(kUint8Direct, adding).exact);
}

}  // namespace
}  // namespace moeblas::impl::cpu
