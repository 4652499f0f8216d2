// AMX's loop on any processor: plain C++ stands in for its instructions, beside the kernels of a set that runs here.
#include "cpu/simd/matrix_kernel.hpp"

#include <gtest/gtest.h>

#include "fixtures.hpp"

namespace moeblas::impl::cpu {
namespace {

// Follows Intel's manual, and throws where the processor would fault.
struct PlainTiles {
    static inline TileConfig config{};
    static inline std::byte tiles[8][16][64];
    static inline int64_t products = 0;

    static void load_config(const TileConfig& from) {
        config = from;
        std::memset(tiles, 0, sizeof(tiles));
    }
    static void store_config(TileConfig& to) { to = config; }

    template <int kTile>
    static void zero() {
        require_shape(kTile);
        std::memset(tiles[kTile], 0, sizeof(tiles[kTile]));
    }
    template <int kTile>
    [[gnu::noinline]] static void load(const void* from, int64_t stride) {
        zero<kTile>();
        for (int row = 0; row < config.rows[kTile]; ++row) {
            std::memcpy(tiles[kTile][row], static_cast<const std::byte*>(from) + row * stride, config.row_bytes[kTile]);
        }
    }
    template <int kTile>
    [[gnu::noinline]] static void store(void* to, int64_t stride) {
        require_shape(kTile);
        for (int row = 0; row < config.rows[kTile]; ++row) {
            std::memcpy(static_cast<std::byte*>(to) + row * stride, tiles[kTile][row], config.row_bytes[kTile]);
        }
    }
    template <int kSums, int kLeft, int kRight, bool kRightIsSigned>
    static void add_products() {
        static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
        multiply(kSums, kLeft, kRight, kRightIsSigned);
    }

private:
    static void require_shape(int tile) {
        const int rows = config.rows[tile], bytes = config.row_bytes[tile];
        if (config.palette != 1 || rows < 1 || rows > 16 || bytes < 4 || bytes > 64 || bytes % 4 != 0)
            throw std::logic_error("a tile has no valid shape");
    }

    static void multiply(int sums, int left, int right, bool right_is_signed) {
        for (const int tile : {sums, left, right}) require_shape(tile);
        if (config.rows[sums] != config.rows[left] || config.row_bytes[sums] != config.row_bytes[right] ||
            config.row_bytes[left] != 4 * config.rows[right])
            throw std::logic_error("the tiles' shapes do not fit together");
        ++products;
        for (int m = 0; m < config.rows[sums]; ++m) {
            for (int n = 0; n < config.row_bytes[sums]; n += 4) {
                auto sum = cpu::load<int32_t>(&tiles[sums][m][n]);
                for (int k = 0; k < config.row_bytes[left]; ++k) {
                    const std::byte code = tiles[right][k / 4][n + k % 4];
                    sum += static_cast<int8_t>(tiles[left][m][k]) *
                           (right_is_signed ? static_cast<int8_t>(code) : static_cast<int>(code));
                }
                cpu::store(&tiles[sums][m][n], sum);
            }
        }
    }
};

// AVX-512's width, with 8-bit codes as this processor's kernels stage them.
struct WideVectors {
    using F = VectorOf<float, 64>::Type;
    using U = VectorOf<uint32_t, 64>::Type;
    using I = VectorOf<int32_t, 64>::Type;

    static constexpr int kLanes = 16;
    static constexpr bool kFusedMultiplyAdd = true;
#ifdef __x86_64__
    static constexpr bool kUnsignedBytes = true;
#else
    static constexpr bool kUnsignedBytes = false;
#endif
    static constexpr int code_limit(int /*largest*/) { return kUnsignedBytes ? 255 : 127; }

    [[gnu::noinline]] static F fma(F a, F b, F c) {
        for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
        return c;
    }
};

class MatrixKernelTest : public testing::TestWithParam<Format> {
protected:
    void SetUp() override {
        for (const InstructionSet& set : instruction_sets()) {
            const std::string_view name = set.name;
            if (set.available && (name == "avx2" || name == "neon")) vectors_ = set;
        }
        if (vectors_.kernels == nullptr) GTEST_SKIP() << "this processor and build have neither avx2 nor neon";
        kernels_ = *vectors_.kernels;
        // The unit cannot share masked inputs with AVX2's kernels, so it then takes every batch.
        Pipeline& pipeline = kernels_.pipelines[layout_index(GetParam().layout)][static_cast<size_t>(Precision::kAuto)];
        takes_all_ = std::exchange(pipeline.input.masked, false);
        if (takes_all_) pipeline.packed.direct_tokens = pipeline.staged.tokens = 0;
        kernels_ = MatrixKernelTable<WideVectors, PlainTiles>::add_to(kernels_);
    }

    InstructionSet vectors_{};
    Kernels kernels_{};
    bool takes_all_ = false;
};

// 13 to 16 tokens are one tile, 17 and 22 are two smaller ones, and 71 are two batches.
TEST_P(MatrixKernelTest, GivesTheBitsOfTheVectorKernels) {
    const Format& format = GetParam();
    constexpr int64_t kRows = 37, kMostTokens = 71;
    const int64_t columns = 512 + (format.block_values == kSuperblock ? 1 : 3) * format.block_values;
    const Matrices matrix(format, {1, kRows, columns});
    std::vector<float> x = gaussian(kMostTokens * columns);
    for (size_t at = 0; at < x.size(); at += 1001) x[at] = 1000;
    const auto gemm = [&](const InstructionSet& set, const CpuWeights& weights, int64_t tokens) {
        const auto plan = make_plan({set, 1}, GemmProblem{format.layout, kRows, columns, Precision::kAuto});
        std::vector<float> y(tokens * kRows);
        plan->run({tokens, {&weights}, view(x.data(), columns), view(y.data(), kRows), 1, 0},
                  Workspace(plan->workspace_bytes(tokens)).address(), nullptr);
        return y;
    };
    const std::vector<float> all = gemm(vectors_, *matrix.pack(vectors_), kMostTokens);

    // As if another library had left its shapes behind.
    const TileConfig others{.palette = 1, .row_bytes = {8}, .rows = {3}};
    for (const auto& [tokens, borrow] :
         {std::pair{1, false}, {4, true}, {7, true}, {13, false}, {16, true}, {17, false}, {22, false}, {71, false}}) {
        SCOPED_TRACE(tokens);
        PlainTiles::config = others;
        PlainTiles::products = 0;
        const std::vector<float> some =
            gemm({"tiles", true, &kernels_}, *matrix.pack(vectors_, {.borrow = borrow}), tokens);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin()));
        EXPECT_EQ(PlainTiles::products > 0, takes_all_ || tokens > 4);
        EXPECT_EQ(std::memcmp(&PlainTiles::config, &others, sizeof(others)), 0);
    }
}

std::vector<Format> integer_formats() {
    std::vector<Format> some;
    std::ranges::copy_if(formats(), std::back_inserter(some),
                         [](const Format& f) { return has_integer_codes(f.layout); });
    return some;
}

INSTANTIATE_TEST_SUITE_P(Cpu, MatrixKernelTest, testing::ValuesIn(integer_formats()),
                         [](const auto& info) { return std::string(info.param.name); });

TEST(MatrixUnit, IsNeverChosenUnlessNamed) { EXPECT_STRNE(choose_instruction_set().name, "amx"); }

}  // namespace
}  // namespace moeblas::impl::cpu
