// What every conformance test stands on: targets, guarded device memory, and the error bars.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <sstream>
#include <string>

#include "support/data.hpp"

namespace moeblas::test {

// ---- Targets and parameters

// A device, and the variable that selects its kernels when it is opened.
struct Target {
    const char *device, *variable, *kernels;
};

struct Parameter {
    Target target;
    std::optional<moeblas_precision> precision;
    std::optional<moeblas_type> type;
};
void PrintTo(const Parameter& parameter, std::ostream* out);

// What does not depend on a type's decoder runs on some types: one for each way in which scales apply.
enum class Across : uint8_t { kTargets, kPrecisions, kTypesAndPrecisions, kSomeTypesAndPrecisions };
std::vector<Parameter> parameters(Across across);

// Skips the test where the target is absent.
class Conformance : public testing::TestWithParam<Parameter> {
protected:
    void SetUp() override;
    static moeblas_precision precision() { return GetParam().precision.value_or(MOEBLAS_PRECISION_AUTO); }
    static moeblas_type type() { return GetParam().type.value_or(MOEBLAS_Q4_0); }
};

// Names tests like All/Gemm.HoldsTheBar/cpu_avx2_auto_q4_k.
#define MOEBLAS_INSTANTIATE(Suite, across)                                              \
    INSTANTIATE_TEST_SUITE_P(All, Suite, testing::ValuesIn(parameters(Across::across)), \
                             testing::PrintToStringParamName())
#define MOEBLAS_CONFORMANCE_SUITE(Suite, across) \
    struct Suite : Conformance {};               \
    MOEBLAS_INSTANTIATE(Suite, across)

// The running test's device. Each target is opened once.
const Device& device();
bool on(std::string_view backend);
inline bool on_cpu() { return on("cpu"); }
// For quantized weights.
bool auto_is_int8();
// Whether MOEBLAS_TEST_<name> is set to something other than 0.
bool option(const std::string& name);
// MOEBLAS_TEST_<name> as a number.
uint64_t number_option(const std::string& name, uint64_t otherwise);

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

// What the running test is doing now. Every failure's line includes it.
inline std::string current_case;
// What the current case's data is drawn from. Only the property tests change it.
inline std::optional<uint64_t> current_seed;
inline Random case_random() { return Random(current_seed.value_or(Random::default_seed)); }

// `about`, rounded up to a row length that the type allows.
int64_t whole_blocks(int64_t about, moeblas_type type);

inline bool has_f32_scales(moeblas_type type) {
    return type == MOEBLAS_FP8 || type == MOEBLAS_FP8_G32 || type == MOEBLAS_INT4_G128 || type == MOEBLAS_INT8_G32;
}

// Batch sizes that tend to take different paths.
std::vector<int64_t> hazard_batches();

// ---- Memory

// Device memory whose end cannot be passed unnoticed: on the CPU it meets a guard page, and on CUDA it is an allocation
// of the exact size, which compute-sanitizer watches.
class Memory {
public:
    explicit Memory(int64_t bytes, int64_t alignment = 1);
    moeblas_buffer get() const { return buffer_; }
    void write(std::span<const uint8_t> bytes) const;
    std::vector<uint8_t> read(int64_t offset, int64_t bytes) const;

private:
    std::shared_ptr<void> owner_;
    moeblas_buffer buffer_{};
};

// How a matrix lies in memory. Both counts are in elements.
struct Placement {
    moeblas_type type = MOEBLAS_F32;
    int64_t gap = 0;   // after each row
    int64_t skew = 0;  // from a 16-byte boundary to the first element
};
std::ostream& operator<<(std::ostream& out, const Placement& placement);

// A matrix on the device. Its gaps and its surroundings hold 0xFF, which is NaN or -1.
class Matrix {
public:
    // An input, which ends where its memory does. With no values, it is an operand left out.
    Matrix(const std::vector<float>& values, int64_t columns, Placement placement = {});
    Matrix(const std::vector<int32_t>& values, int64_t columns, Placement placement = {});
    // An output, between guard bytes. It starts as `values`, or else as 0xFF.
    static Matrix output(int64_t rows, int64_t columns, Placement placement = {}, std::span<const float> values = {});

    moeblas_view view(int64_t first_row = 0) const;
    // These fail the test if a byte outside the matrix has changed.
    std::vector<float> floats() const;
    std::vector<int32_t> integers() const;

private:
    Matrix(int64_t rows, int64_t columns, Placement placement, int64_t guard, const void* values);
    std::vector<uint8_t> elements() const;

    int64_t rows_, columns_;
    Placement placement_;
    int64_t element_bytes_, start_, stride_bytes_;
    Memory memory_;
};

// Exactly as many bytes as a plan states, misaligned and full of `fill`. Its destructor checks the guard bytes.
class Workspace {
public:
    explicit Workspace(int64_t bytes, uint8_t fill = 0xff);
    Workspace(const Workspace&) = delete;
    ~Workspace();
    moeblas_buffer get() const;

private:
    int64_t bytes_;
    uint8_t fill_;
    Memory memory_;
};

template <class AnyPlan, class Args>
void run(const AnyPlan& plan, const Args& args, uint8_t fill = 0xff) {
    const Workspace workspace(plan.workspace(args.tokens), fill);
    plan.run(args, workspace.get());
}

// What moeblas_sort writes, left on the device.
struct Sorted {
    Matrix offsets, positions;
};
Sorted sort_pairs(int32_t experts, int32_t top_k, int64_t tokens, const moeblas_view& ids);

// ---- Judging results

// Relative L2 error against f64, as docs/guide/numerics.md states it.
double gemm_bar(moeblas_precision precision, Inputs inputs = Inputs::kGaussian);
double moe_bar(moeblas_precision precision, Inputs inputs = Inputs::kGaussian);

// Whose RMS bounds an element's error. An error follows its own token's size, so the batch's serves only where tokens
// are alike: enough empty ones would fail any kernel.
enum class Rms : uint8_t { kOfBatch, kOfToken };

// Also bounds each element. Where `expected` is NaN, nothing may have been written.
void expect_within_bar(std::span<const float> actual, std::span<const double> expected, int64_t columns, double bar,
                       Rms rms = Rms::kOfBatch);
bool expect_same_bits(std::span<const float> actual, std::span<const float> expected, int64_t columns);

// The oracle's answer for the current case, computed once for all targets and precisions.
const std::vector<double>& remembered(const std::function<std::vector<double>()>& compute);

// A call whose tokens are independent.
struct Batch {
    int64_t tokens, columns;
    // Runs the last `count` tokens alone, and returns their rows.
    std::function<std::vector<float>(int64_t count, const Placement& y)> run;
    Rms rms = Rms::kOfBatch;
};

// The whole batch in f32 must hold the bar. Placed as `y`, it must be that result rounded once; and with `sweep`, so
// must smaller batches, of sizes on either side of each power of two.
void expect_conforms(const Batch& batch, std::span<const double> expected, double bar, const Placement& y, bool sweep);

}  // namespace moeblas::test
