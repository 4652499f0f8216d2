// What the conformance suite cannot reach: devices that are not here, the cache, and errors.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "shader/compat/compat.hpp"
#include "shader/decoding.hpp"
#include "shader/launch/launchers.hpp"
#include "shader/pack/records.hpp"
#include "shader/runtime/cache.hpp"
#ifdef MOEBLAS_WITH_OPENCL
#include "shader/opencl/source.hpp"
#endif

namespace moeblas::impl::shader {
namespace {

namespace fs = std::filesystem;
using test::status_of;

// An empty cache for the length of a test.
class Shader : public testing::Test {
protected:
    void SetUp() override {
        fs::create_directories(folder);
        setenv("MOEBLAS_CACHE_DIR", folder.c_str(), 1);
    }
    void TearDown() override { fs::remove_all(folder); }

    const fs::path folder = fs::temp_directory_path() / fmt::format("moeblas-shader-{}", getpid());
};

void expect_runnable(const Capabilities& device, const Tiling& tiling) {
    const Constants& c = tiling.program.constants;
    EXPECT_LE(shared_bytes(c), device.shared_bytes);
    EXPECT_LE(c[kThreads], device.most_threads);
    if (tiling.rows == 1) {
        EXPECT_EQ(kStripChannels % tiling.channels, 0U);
        return;
    }
    EXPECT_GE(tiling.channels, kStripChannels);
    EXPECT_EQ(c[kFragmentsM] % c[kRun], 0U);
    if (tiling.program.source == "small_m") {
        EXPECT_EQ(c[kThreads], 32 * c[kStageBlocks]);
        EXPECT_EQ(c[kFragmentsM], tiling.rows);
        return;
    }
    // kernels/gemm/gemm.inc gives each thread one channel to stage, and a whole number of its blocks.
    const uint32_t channels = c[kWarpsN] * c[kFragmentsN] * c[kFragmentN];
    EXPECT_EQ(c[kThreads] % channels, 0U);
    EXPECT_EQ(channels * c[kStageBlocks] % c[kThreads], 0U);
    EXPECT_EQ(c[kWarpsM] * c[kFragmentsM] * c[kFragmentM], tiling.rows);
    EXPECT_LE(c[kFragmentsM] / c[kRun], 4U);
}

TEST_F(Shader, TilesFitEveryKindOfDevice) {
    const std::vector<Fragment> fragments = {{8, 8, 8, 8},     {8, 8, 8, 32},    {16, 8, 16, 32},  {32, 16, 16, 16},
                                             {32, 16, 16, 32}, {64, 16, 16, 16}, {128, 16, 16, 32}};
    for (const auto& [shared, threads] :
         {std::pair{32768U, 64U}, {32768, 128}, {32768, 256}, {32768, 1024}, {49152, 1024}, {65536, 512}}) {
        for (const Fragment& fragment : fragments) {
            if (fragment.lanes > threads) continue;
            for (const Arithmetic arithmetic : {Arithmetic::kFloat, Arithmetic::kDot, Arithmetic::kMatrix}) {
                const Capabilities device{.arithmetic = arithmetic,
                                          .fragment = fragment,
                                          .shared_bytes = shared,
                                          .most_threads = threads,
                                          .multiprocessors = 100};
                for (const Layout& layout : kLayouts) {
                    SCOPED_TRACE(fmt::format("{} bytes, {} threads, {} lanes, arithmetic {}, {}", shared, threads,
                                             fragment.lanes, static_cast<int>(arithmetic), describe(layout)));
                    const Arithmetic chosen = choose_arithmetic(device, layout, Precision::kAuto);
                    for (const auto& tilings :
                         {choose_tilings(device, chosen, layout, 2), choose_tilings(device, chosen, layout, 1, 64)}) {
                        for (const Tiling& tiling : tilings) expect_runnable(device, tiling);
                    }
                    if (arithmetic != Arithmetic::kFloat)
                        expect_runnable(device, choose_tile(device, arithmetic, layout, 32));
                    if (HasFailure()) return;
                }
            }
        }
    }
}

TEST_F(Shader, TilesOfANarrowProductFillTheDevice) {
    const auto tile = [](uint32_t multiprocessors, int64_t tokens, int64_t n) {
        const Capabilities device{.shared_bytes = 49152, .most_threads = 1024, .multiprocessors = multiprocessors};
        const std::vector<Tiling> all = choose_tilings(device, Arithmetic::kFloat, kFloat32, 1, n);
        const Tiling& chosen = all[fill_device(multiprocessors, all, tokens == 1 ? 0 : all.size() - 1, tokens, n)];
        return std::pair<int, int>(chosen.rows, chosen.channels);
    };
    EXPECT_EQ(tile(100, 1, 128), std::pair(1, 8));
    EXPECT_EQ(tile(100, 1, 2048), std::pair(1, 16));
    EXPECT_EQ(tile(100, 1, 8192), std::pair(1, 32));
    EXPECT_EQ(tile(100, 64, 128), std::pair(1, 8));
    EXPECT_EQ(tile(100, 512, 128).first, 16);
    EXPECT_EQ(tile(100, 4096, 128).first, 32);
    EXPECT_EQ(tile(100, 4096, 8192).first, 64);
    EXPECT_EQ(tile(0, 1, 128), std::pair(1, 32));
    EXPECT_EQ(tile(0, 64, 128).first, 64);
}

TEST_F(Shader, GridsCoverTheirGroupsWithinTheLimit) {
    for (const int64_t groups : {1, 65535, 65536, 131071, 1000003, INT32_MAX}) {
        for (const int64_t row : {1, 1000, INT32_MAX}) {
            const Grid2 grid(groups, row);
            EXPECT_TRUE(grid.x <= row || grid.y == Grid2::kLongestSide);
            EXPECT_LE(std::max(grid.x, grid.y), Grid2::kLongestSide);
            EXPECT_GE(int64_t{grid.x} * grid.y, groups);
            EXPECT_LT(int64_t{grid.x} * grid.y, groups + grid.y);
        }
    }
}

// Runs nothing. It reports room for 1024 threads a group, and then allows each kernel only `limit`.
class CrampedDriver final : public Driver {
public:
    struct Launch {
        uint32_t threads;
        int64_t groups;
    };
    CrampedDriver(uint32_t limit, Launch& last) : limit_(limit), last_(last) {}

    const Capabilities& capabilities() const override { return capabilities_; }
    void* allocate(int64_t /*bytes*/) override { return this; }
    void free(void* /*base*/) noexcept override {}
    void write(Address /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
    void read(Address /*from*/, void* /*to*/, int64_t /*bytes*/) override {}
    void wait(Stream /*stream*/) override {}
    void measure_time(const std::function<void(Stream)>& /*work*/, std::span<double> /*seconds*/) override {}
    std::string code(const Program& program) const override { return program.source; }
    std::unique_ptr<Kernel> compile(const Program& program, std::string& /*binary*/) override {
        return std::make_unique<CrampedKernel>(program, *this);
    }

private:
    struct CrampedKernel final : Kernel {
        CrampedKernel(const Program& program, CrampedDriver& driver) : Kernel(program), driver(driver) {}
        uint32_t most_threads() const override { return driver.limit_; }
        void launch(const Params& /*params*/, int64_t groups, int64_t /*operations*/,
                    Stream /*stream*/) const override {
            driver.last_ = {threads(), groups};
        }
        CrampedDriver& driver;
    };

    Capabilities capabilities_{.arithmetic = Arithmetic::kDot, .shared_bytes = 32768, .most_threads = 1024};
    uint32_t limit_;
    Launch& last_;
};

TEST_F(Shader, GroupsShrinkToWhatEachKernelAllows) {
    CrampedDriver::Launch last{};
    for (const auto& [limit, threads] : {std::pair{64U, 64U}, {96, 64}, {192, 128}}) {
        Context context(std::make_unique<CrampedDriver>(limit, last), 1);
        Combiner(context).run({.shape = {1000}, .columns = 4 * 128}, nullptr);
        EXPECT_EQ(last.threads, threads);
        EXPECT_EQ(last.groups * threads, 1000 * 128);
        Sorter(context).sort({1000, 1, 1}, {}, {}, {}, nullptr);
        EXPECT_EQ(last.threads, threads);
        const GemmKernels product(context, 32, [](const Capabilities& device) {
            return choose_tilings(device, Arithmetic::kDot, kUint4Direct, 1);
        });
        product.run(GemmKernels::Tiles{1, 64, 1}, GemmParams{.n = 1024}, nullptr);
        EXPECT_EQ(last.threads, threads);
        EXPECT_EQ(last.groups * threads, 1024);  // these tiles have a channel for each thread
    }
    Context context(std::make_unique<CrampedDriver>(32, last), 1);
    EXPECT_THROW(Sorter{context}, Error);
}

// Each group reads the whole table.
TEST_F(Shader, GroupsThatReadATableDoNotGrowWithIt) {
    CrampedDriver::Launch last{};
    Context context(std::make_unique<CrampedDriver>(1024, last), 1);
    const auto groups = [&](int32_t tokens) {
        make_compat(context)->run(ReadTable{{.tokens = tokens, .top_k = 8}}, nullptr);
        return last.groups;
    };
    EXPECT_EQ(groups(1'000'000), groups(10'000));
}

TEST_F(Shader, TheCacheRefusesDamage) {
    store_cached(7, "a binary");
    EXPECT_EQ(load_cached(7), "a binary");
    const fs::path file = fs::directory_iterator(folder)->path();
    fs::copy(file, folder / "0000000000000008.kernel");
    EXPECT_EQ(load_cached(8), "");
    std::fstream(file).put('A');
    EXPECT_EQ(load_cached(7), "");
    fs::resize_file(file, 3);
    EXPECT_EQ(load_cached(7), "");
    setenv("MOEBLAS_CACHE_DIR", (file / "not a folder").c_str(), 1);
    store_cached(7, "a binary");
    EXPECT_EQ(load_cached(7), "");
}

TEST_F(Shader, AdoptingRefusesMissingHandles) {
    moeblas_device* device = nullptr;
    const moeblas_vulkan_context context{sizeof(context)};
    EXPECT_EQ(moeblas_device_adopt_vulkan(&context, nullptr, &device), MOEBLAS_INVALID_ARGUMENT);
    EXPECT_EQ(moeblas_device_adopt_opencl(nullptr, nullptr, &device), MOEBLAS_INVALID_ARGUMENT);
}

#ifdef MOEBLAS_WITH_OPENCL
// Debian's drivers lack cl_khr_integer_dot_product.
TEST_F(Shader, ClangCompilesTheDotTierOfOpenCl) {
    if (std::string_view(MOEBLAS_CLANG).ends_with("NOTFOUND")) GTEST_SKIP() << "there is no clang";
    const auto expect_call = [&](const Program& program, std::string_view function) {
        std::ofstream(folder / "kernel.cl")
            << opencl::program_text(program, {.tier = "dot", .has_fma = true, .weight_images = true});
        const std::string command = fmt::format(
            "cd '{}' && '{}' -cl-std=CL3.0 -target spir64 -O0 -Dcl_khr_integer_dot_product "
            "-D__opencl_c_integer_dot_product_input_4x8bit_packed -include opencl-c.h -cl-no-stdinc -S -emit-llvm "
            "kernel.cl && grep -q 'call.*{}' kernel.ll",
            folder.string(), MOEBLAS_CLANG, function);
        EXPECT_EQ(std::system(command.c_str()), 0) << command;
    };
    const Capabilities device{.shared_bytes = 32768, .most_threads = 256};
    for (const Tiling& tiling : choose_tilings(device, Arithmetic::kDot, kUint4TwoLevel, 2))
        expect_call(tiling.program, "dot_4x8packed_ss_int");
    const Constants group = group_constants(128, 0, 0, 4096);
    expect_call({"route", kPointersOf<RouteParams>, Arithmetic::kFloat, group}, "sub_group_reduce_max");
    expect_call({"sort", kPointersOf<SortParams>, Arithmetic::kFloat, group}, "sub_group_scan_inclusive_add");
}
#endif

class OnDevice : public Shader, public testing::WithParamInterface<const char*> {
protected:
    void SetUp() override {
        Shader::SetUp();
        moeblas_device* device = nullptr;
        if (moeblas_device_open(GetParam(), nullptr, &device) == MOEBLAS_NO_DEVICE)
            GTEST_SKIP() << moeblas_last_error();
        moeblas_device_close(device);
    }
};
INSTANTIATE_TEST_SUITE_P(All, OnDevice, testing::Values("vulkan", "opencl"));

TEST_P(OnDevice, ADamagedCacheIsRebuilt) {
    const std::vector<float> values = {1, 2, 3};
    const auto round_trip = [&] {
        const moeblas::Device device(GetParam());
        const moeblas::Weights weights(device, {.type = MOEBLAS_F32, .rows = 1, .columns = 3, .data = values.data()});
        const Buffer expanded(device, 12);
        weights.expand(0, 1, expanded.view(MOEBLAS_F32));
        std::vector<float> copy(3);
        expanded.read(copy);
        return copy;
    };
    EXPECT_EQ(round_trip(), values);
    ASSERT_FALSE(fs::is_empty(folder));
    const fs::path file = fs::directory_iterator(folder)->path();
    const uint64_t key = std::stoull(file.stem(), nullptr, 16);
    EXPECT_EQ(round_trip(), values);
    std::fstream(file) << "damage";
    ASSERT_EQ(load_cached(key), "");
    EXPECT_EQ(round_trip(), values);
    EXPECT_NE(load_cached(key), "");
}

TEST_P(OnDevice, EveryTypeDecodesAnyBits) {
    const moeblas::Device device(GetParam());
    for (const moeblas_type_info& info : weight_types()) test::expect_decodes_any_bits(device, info.type);
}

TEST_P(OnDevice, ErrorsLeaveItUsable) {
    const moeblas::Device device(GetParam());
    EXPECT_EQ(status_of([&] { Buffer(device, int64_t{1} << 46); }), MOEBLAS_OUT_OF_MEMORY);
    EXPECT_EQ(status_of([&] {
                  GemmPlan(device, {0, MOEBLAS_FP8, MOEBLAS_PRECISION_FP8, 32, 128});
              }),
              MOEBLAS_UNSUPPORTED);
    setenv("MOEBLAS_GPU_TILES", "64x16/0x16/4", 1);
    EXPECT_EQ(status_of([&] {
                  GemmPlan(device, {0, MOEBLAS_F32, MOEBLAS_PRECISION_F32, 32, 128});
              }),
              MOEBLAS_INVALID_ARGUMENT);
    setenv("MOEBLAS_GPU_TILES", "32x16/16x16/4", 1);
    EXPECT_EQ(status_of([&] {
                  MoePlan(device, {0, 4, 2, 128, 64, MOEBLAS_Q8_0, MOEBLAS_Q8_0, MOEBLAS_Q8_0});
              }),
              MOEBLAS_INVALID_ARGUMENT);
    unsetenv("MOEBLAS_GPU_TILES");
    std::vector<int32_t> copy(1);
    Buffer(device, std::vector<int32_t>{42}).read(copy);
    EXPECT_EQ(copy[0], 42);
}

}  // namespace
}  // namespace moeblas::impl::shader
