#include "conformance/harness.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <map>

namespace moeblas::test {
namespace {

constexpr std::array<Target, 16> kTargets = {{
    {"cpu", "MOEBLAS_ISA", "portable"},
    {"cpu", "MOEBLAS_ISA", "avx2"},
    {"cpu", "MOEBLAS_ISA", "avx-vnni"},
    {"cpu", "MOEBLAS_ISA", "avx512"},
    {"cpu", "MOEBLAS_ISA", "amx"},
    {"cpu", "MOEBLAS_ISA", "neon"},
    {"cpu", "MOEBLAS_ISA", "neon-i8mm"},
    {"cuda", "MOEBLAS_CUDA_KERNELS", "wgmma"},
    {"cuda", "MOEBLAS_CUDA_KERNELS", "mma"},
    {"cuda", "MOEBLAS_CUDA_KERNELS", "imma"},
    {"vulkan", "MOEBLAS_VULKAN_KERNELS", "matrix"},
    {"vulkan", "MOEBLAS_VULKAN_KERNELS", "dot"},
    {"vulkan", "MOEBLAS_VULKAN_KERNELS", "plain"},
    {"opencl", "MOEBLAS_OPENCL_KERNELS", "ptx"},
    {"opencl", "MOEBLAS_OPENCL_KERNELS", "dot"},
    {"opencl", "MOEBLAS_OPENCL_KERNELS", "portable"},
}};

struct Opened {
    std::optional<Device> device;
    std::string why_not;
};

const Opened& open_once(const Target& target) {
    // Never destroyed: a GPU driver may have shut down by then.
    static auto& opened = *new std::map<std::string, Opened>;
    setenv(target.variable, target.kernels, 1);
    const std::string key = text(target.device, '_', target.kernels);
    if (!opened.contains(key)) {
        try {
            opened.emplace(key, Opened{Device(target.device)});
        } catch (const Error& error) {
            if (error.status() != MOEBLAS_UNSUPPORTED && error.status() != MOEBLAS_NO_DEVICE) throw;
            opened[key].why_not = text(key, ": ", error.what());
        }
    }
    return opened[key];
}

const Device* current_device = nullptr;

}  // namespace

void PrintTo(const Parameter& parameter, std::ostream* out) {
    std::string kernels = parameter.target.kernels;
    std::erase(kernels, '-');
    *out << parameter.target.device << '_' << kernels;
    if (parameter.precision) *out << std::array{"_auto", "_f32", "_fp8", "_int8", "_bf16"}.at(*parameter.precision);
    if (parameter.type) *out << '_' << describe_type(*parameter.type).name;
}

std::vector<Parameter> parameters(Across across) {
    std::vector<Parameter> all;
    for (const Target& target : kTargets) {
        if (across == Across::kTargets) all.push_back({target});
        // Their f32 kernels are those of avx512.
        const bool has_bf16 = std::string_view(target.kernels) == "amx";
        for (const moeblas_precision precision :
             {MOEBLAS_PRECISION_AUTO, has_bf16 ? MOEBLAS_PRECISION_BF16 : MOEBLAS_PRECISION_F32}) {
            // These differ from the mma kernels in `auto` alone.
            if (precision == MOEBLAS_PRECISION_F32 && std::string_view(target.kernels) == "imma") continue;
            if (across == Across::kPrecisions) all.push_back({target, precision});
            for (const moeblas_type type : {MOEBLAS_Q4_0, MOEBLAS_Q4_K, MOEBLAS_Q6_K, MOEBLAS_FP8, MOEBLAS_BF16}) {
                if (across == Across::kSomeTypesAndPrecisions) all.push_back({target, precision, type});
            }
            if (across != Across::kTypesAndPrecisions) continue;
            for (const moeblas_type_info& info : weight_types()) all.push_back({target, precision, info.type});
        }
        if (across >= Across::kTypesAndPrecisions && std::string_view(target.kernels) == "wgmma") {
            for (const moeblas_type type : {MOEBLAS_FP8, MOEBLAS_INT4_G128, MOEBLAS_MXFP4})
                all.push_back({target, MOEBLAS_PRECISION_FP8, type});
            for (const moeblas_type type : {MOEBLAS_Q4_0, MOEBLAS_Q4_K, MOEBLAS_Q6_K, MOEBLAS_BF16})
                all.push_back({target, MOEBLAS_PRECISION_INT8, type});
        }
    }
    return all;
}

void Conformance::SetUp() {
    current_case.clear();
    current_seed.reset();
    const Opened& opened = open_once(GetParam().target);
    if (!opened.device) GTEST_SKIP() << opened.why_not;
    current_device = &*opened.device;
    ASSERT_STREQ(device().info().kernels, GetParam().target.kernels);
}

const Device& device() { return *current_device; }

bool on(std::string_view backend) { return std::string_view(device().info().name).starts_with(backend); }

bool auto_is_int8() { return !on("cuda") || std::string_view(device().info().kernels) == "imma"; }

uint64_t number_option(const std::string& name, uint64_t otherwise) {
    const char* value = std::getenv(("MOEBLAS_TEST_" + name).c_str());
    return value != nullptr ? std::stoull(value) : otherwise;
}

bool option(const std::string& name) { return number_option(name, 0) != 0; }

int64_t whole_blocks(int64_t about, moeblas_type type) {
    const int64_t block = describe_type(type).columns_multiple;
    return (about + block - 1) / block * block;
}

std::vector<int64_t> hazard_batches() {
    if (option("BRIEF")) return {1, 33};
    return {1, 2, 9, 33, 257};
}

Sorted sort_pairs(int32_t experts, int32_t top_k, int64_t tokens, const moeblas_view& ids) {
    Sorted sorted{Matrix::output(1, experts + 1, {MOEBLAS_I32}), Matrix::output(1, tokens * top_k, {MOEBLAS_I32})};
    run(SortPlan(device(), {.experts = experts, .top_k = top_k, .max_tokens = tokens}),
        moeblas_sort_args{
            .tokens = tokens, .ids = ids, .offsets = sorted.offsets.view(), .positions = sorted.positions.view()});
    return sorted;
}

double gemm_bar(moeblas_precision precision, Inputs inputs) {
    if (precision == MOEBLAS_PRECISION_FP8) return 4e-2;
    return precision == MOEBLAS_PRECISION_F32 ? 1e-5 : inputs == Inputs::kOutliers ? 1.3e-2 : 6e-3;
}

double moe_bar(moeblas_precision precision, Inputs inputs) {
    if (precision == MOEBLAS_PRECISION_FP8) return 7e-2;
    return precision == MOEBLAS_PRECISION_F32 ? 2e-5 : inputs == Inputs::kOutliers ? 2.2e-2 : 1.3e-2;
}

void expect_within_bar(std::span<const float> actual, std::span<const double> expected, int64_t columns, double bar,
                       Rms rms) {
    ASSERT_EQ(actual.size(), expected.size());
    const auto element = [&](size_t i) {
        return text("y[", i / columns, "][", i % columns, "] = ", actual[i], ", not ", expected[i]);
    };
    double errors = 0;
    double squares = 0;
    double count = 0;
    std::vector<double> token_squares(actual.size() / columns);
    for (size_t i = 0; i < actual.size(); ++i) {
        if (std::isnan(expected[i]) && std::isnan(actual[i])) continue;
        const double error = std::abs(actual[i] - expected[i]);
        if (!std::isfinite(error)) FAIL() << element(i);
        errors += error * error;
        squares += expected[i] * expected[i];
        count += 1;
        token_squares[i / columns] += expected[i] * expected[i];
    }
    ASSERT_GT(squares, 0) << "the case has nothing to compare";
    const double relative = std::sqrt(errors / squares);
    double worst_in_bars = 0;
    size_t worst_at = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
        const double mean_square = rms == Rms::kOfToken ? token_squares[i / columns] / columns : squares / count;
        const double bars = std::abs(actual[i] - expected[i]) / (bar * std::sqrt(mean_square));
        if (bars > worst_in_bars) std::tie(worst_in_bars, worst_at) = std::pair(bars, i);
    }
    const std::string report = text("error ", relative, " (bar ", bar, "), worst element ", worst_in_bars, " bars (8)");
    if (relative > bar || worst_in_bars > 8) ADD_FAILURE() << report << ": " << element(worst_at);
    if (option("ERRORS")) {
        std::printf("%s [%s] %s\n", testing::UnitTest::GetInstance()->current_test_info()->name(), current_case.c_str(),
                    report.c_str());
    }
}

bool expect_same_bits(std::span<const float> actual, std::span<const float> expected, int64_t columns) {
    EXPECT_EQ(actual.size(), expected.size());
    size_t differing = 0;
    size_t first = 0;
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
        const bool same = std::bit_cast<uint32_t>(actual[i]) == std::bit_cast<uint32_t>(expected[i]) ||
                          (std::isnan(actual[i]) && std::isnan(expected[i]));
        if (!same && differing++ == 0) first = i;
    }
    if (differing > 0) {
        ADD_FAILURE() << "bits differ in " << differing << " of " << actual.size() << " elements, first y["
                      << first / columns << "][" << first % columns << "] = " << actual[first] << ", not "
                      << expected[first];
    }
    return differing == 0;
}

const std::vector<double>& remembered(const std::function<std::vector<double>()>& compute) {
    static std::map<std::string, std::vector<double>> answers;
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    const std::string key = text(test.file(), test.line(), ' ', current_seed.value_or(0), ' ', current_case);
    if (!answers.contains(key)) answers.emplace(key, compute());
    return answers[key];
}

void expect_conforms(const Batch& batch, std::span<const double> expected, double bar, const Placement& y, bool sweep) {
    std::vector<float> whole = batch.run(batch.tokens, {});
    expect_within_bar(whole, expected, batch.columns, bar, batch.rms);
    whole = rounded(std::move(whole), y.type);

    std::vector<int64_t> counts;
    if (y.type != MOEBLAS_F32 || y.gap != 0 || y.skew != 0) counts = {batch.tokens, 1};
    if (sweep && option("BRIEF")) {
        counts.insert(counts.end(), {0, 1, 9, 33});
    } else if (sweep) {
        counts.insert(counts.end(),
                      {0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257});
    }
    const std::string name = current_case;
    const size_t per_token = whole.size() / batch.tokens;
    for (const int64_t count : counts) {
        if (count > batch.tokens) continue;
        current_case = text(name, "; the last ", count, " tokens alone, y ", y);
        if (!expect_same_bits(batch.run(count, y), std::span(whole).last(count * per_token), batch.columns)) break;
    }
    current_case = name;
}

}  // namespace moeblas::test
