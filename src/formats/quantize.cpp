// Each quantizer fills one block's planes, and the format's own codec joins them. They minimize the squared error: they
// try a few scales around the obvious one, and choose codes only once the scale has been rounded to its stored form.
#include "formats/quantize.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/error.hpp"
#include "formats/block.hpp"
#include "formats/rounding.hpp"
#include "os/parallel.hpp"

namespace moeblas::impl {
namespace {

constexpr float kLargestF16 = 65504;
// Leaves room to round up without reaching infinity.
constexpr float kLargestF32 = 0x1p125F;

float as_f16(float value) { return f16_to_float(float_to_f16(std::clamp(value, -kLargestF16, kLargestF16))); }

template <class T>
void store(T value, uint8_t* to) {
    std::memcpy(to, &value, sizeof(T));
}

// Given the signs, the mean magnitude is the best scale.
void quantize_q1_0(const float* values, Planes planes) {
    float sum = 0;
    for (int i = 0; i < 128; ++i) {
        sum += std::abs(values[i]);
        planes.codes[i] = values[i] >= 0 ? 1 : 0;
    }
    store(float_to_f16(sum / 128), planes.scales);
}

// With the peak at the level 1, ternary weights are exact. Other weights gain from the level 2, and from clipping.
void quantize_q2_0(const float* values, Planes planes) {
    constexpr Integers kLevels{-1, 2};
    const Group<64> group(values);
    Fit found;
    for (const float reach : {2.0F, 2.7F, 3.5F, -2.0F, -2.7F})
        found.improve(group.refit_scale({group.peak() / reach}, kLevels));
    found.improve(group.refit_scale(found.line, kLevels));
    Fit best = group.judge({as_f16(std::abs(group.peak()))}, kLevels);
    best.improve(group.judge({as_f16(found.line.scale)}, kLevels));
    store(float_to_f16(best.line.scale), planes.scales);
    group.encode(best.line, kLevels, planes.codes);
}

// The peak takes the level -8, which has no positive twin, so the scale has the other sign.
void quantize_q4_0(const float* values, Planes planes) {
    constexpr Integers kLevels{-8, 7};
    const Group<32> group(values);
    Fit found;
    for (const float reach : {-8.0F, -8.6F, -7.4F}) found.improve(group.refit_scale({group.peak() / reach}, kLevels));
    Fit best = group.judge({as_f16(group.peak() / -8)}, kLevels);
    best.improve(group.judge({as_f16(found.line.scale)}, kLevels));
    store(float_to_f16(best.line.scale), planes.scales);
    group.encode(best.line, kLevels, planes.codes);
}

// Without the code -128, which some other libraries' kernels cannot negate.
void quantize_q8_0(const float* values, Planes planes) {
    const Group<32> group(values);
    const Line line{as_f16(std::abs(group.peak()) / 127)};
    store(float_to_f16(line.scale), planes.scales);
    group.encode(line, Integers{-127, 127}, planes.codes);
    for (int i = 0; i < 32; ++i) ++planes.codes[i];
}

// Clipping the ends of the range buys finer steps for the rest.
template <int kCount>
void quantize_int4(const float* values, Planes planes) {
    const auto stored = [](float scale) { return kCount == 32 ? as_f16(scale) : scale; };
    const Group<kCount> group(values);
    const float range = group.most() - group.least();
    const auto levels_for = [&](float steps) {
        const float zero =
            range > 0 ? Integers{0, 15}.nearest(7.5F - (group.most() + group.least()) / range * steps / 2) : 8;
        return Integers{-zero, 15 - zero};
    };
    Fit found;
    float found_steps = 15;
    for (const float steps : {15.0F, 14.5F, 15.6F, 16.3F, 17.2F}) {
        if (found.improve(group.refit_scale({range / steps}, levels_for(steps)))) found_steps = steps;
    }
    Integers levels = levels_for(15);
    Fit best = group.judge({stored(range / 15)}, levels);
    if (best.improve(group.judge({stored(found.line.scale)}, levels_for(found_steps))))
        levels = levels_for(found_steps);
    if constexpr (kCount == 32) {
        store(float_to_f16(best.line.scale), planes.scales);
    } else {
        store(best.line.scale, planes.scales);
    }
    planes.minimums[0] = static_cast<uint8_t>(-levels.least);
    group.encode(best.line, levels, planes.codes);
}

void quantize_fp8(const float* values, Planes planes) {
    const Group<128> group(values);
    const Line line{std::max(std::abs(group.peak()) / 448, std::numeric_limits<float>::min())};
    store(line.scale, planes.scales);
    group.encode(line, E4m3{}, planes.codes);
}

// The usual exponent puts the peak between 4 and 8, and clips it to 6. The next one clips nothing.
void quantize_mxfp4(const float* values, Planes planes) {
    const Group<32> group(values);
    const uint32_t usual = std::max(std::bit_cast<uint32_t>(std::abs(group.peak())) >> 23, 3U) - 2;
    Fit best;
    for (const uint32_t exponent : {usual, usual + 1}) {
        if (best.improve(group.judge({std::bit_cast<float>(exponent << 23)}, E2m1{}))) planes.scales[0] = exponent;
    }
    group.encode(best.line, E2m1{}, planes.codes);
}

// A superblock's scale, rounded up where f16 is coarse, so that its largest step still reaches `largest`.
float unit_for(float largest, float steps) {
    const float unit = as_f16(largest / steps);
    return unit * steps < largest * 0.999F && unit < 0x1p-14F ? unit + 0x1p-24F : unit;
}

int steps_of(float value, float unit, Integers steps) {
    return unit != 0 ? static_cast<int>(steps.nearest(value / unit)) : 0;
}

void quantize_q4_k(const float* values, Planes planes) {
    constexpr Integers kLevels{0, 15};
    std::array<Line, 8> wanted;
    Line largest;
    for (int64_t g = 0; g < 8; ++g) {
        const Group<32> group(values + 32 * g);
        Fit fit;
        for (const float steps : {15.0F, 14.2F, 14.6F, 15.4F, 15.8F}) {
            const float scale = (group.most() - group.least()) / steps;
            const float spare = (15 - steps) / 2 * scale;
            fit.improve(
                group.refit_line({scale, group.least() < 0 ? std::max(spare - group.least(), 0.0F) : 0}, kLevels));
        }
        // The better line may move a few codes, and then there is a better one still.
        for (int round = 0; round < 2; ++round) fit.improve(group.refit_line(fit.line, kLevels));
        wanted[g] = fit.line;
        largest = {std::max(largest.scale, fit.line.scale), std::max(largest.minimum, fit.line.minimum)};
    }
    const Line unit{unit_for(largest.scale, 63), unit_for(largest.minimum, 63)};
    planes.super_scales[0] = float_to_f16(unit.scale);
    planes.super_minimums[0] = float_to_f16(unit.minimum);
    for (int64_t g = 0; g < 8; ++g) {
        const Group<32> group(values + 32 * g);
        const int scale = steps_of(wanted[g].scale, unit.scale, {1, 62});
        const int minimum = steps_of(wanted[g].minimum, unit.minimum, {1, 62});
        Fit best;
        for (int s = std::max(scale - 1, 0); s <= scale + 1; ++s) {
            for (int m = std::max(minimum - 1, 0); m <= minimum + 1; ++m) {
                if (!best.improve(group.judge({unit.scale * s, unit.minimum * m}, kLevels))) continue;
                planes.scales[g] = s;
                planes.minimums[g] = m;
            }
        }
        group.encode(best.line, kLevels, planes.codes + 32 * g);
    }
}

// With 64 levels for 16 values, the best step is a matter of luck, so it tries many.
void quantize_q6_k(const float* values, Planes planes) {
    constexpr Integers kLevels{-32, 31};
    const float unit = unit_for(std::abs(Group<kSuperblock>(values).peak()) / 32, 120);
    planes.super_scales[0] = float_to_f16(unit);
    for (int64_t g = 0; g < 16; ++g) {
        const Group<16> group(values + 16 * g);
        const int first = std::max(steps_of(std::abs(group.peak()) / 32, unit, {0, 120}) - 2, 0);
        const int sign = group.peak() > 0 ? -1 : 1;
        Fit best;
        for (int step = first; step < first + 10; ++step) {
            if (best.improve(group.judge({unit * (sign * step)}, kLevels))) planes.scales[g] = sign * step;
        }
        group.encode(best.line, kLevels, planes.codes + 16 * g);
    }
}

struct Quantizer {
    moeblas_type type;
    void (*block)(const float* values, Planes planes);
    float largest;  // weight
};

constexpr auto kQuantizers = std::to_array<Quantizer>({
    {MOEBLAS_Q1_0, quantize_q1_0, kLargestF16},
    {MOEBLAS_Q2_0, quantize_q2_0, kLargestF16},
    {MOEBLAS_Q4_0, quantize_q4_0, 8 * kLargestF16},
    {MOEBLAS_Q8_0, quantize_q8_0, 127 * kLargestF16},
    {MOEBLAS_Q4_K, quantize_q4_k, 63 * kLargestF16},
    {MOEBLAS_Q6_K, quantize_q6_k, 32 * 120 * kLargestF16},
    {MOEBLAS_MXFP4, quantize_mxfp4, kLargestF32},
    {MOEBLAS_INT4_G32, quantize_int4<32>, 7 * kLargestF16},
    {MOEBLAS_INT4_G128, quantize_int4<128>, kLargestF32},
    {MOEBLAS_FP8, quantize_fp8, kLargestF32},
});

const Quantizer& find_quantizer(moeblas_type type) {
    std::vector<std::string_view> names;
    for (const Quantizer& quantizer : kQuantizers) {
        if (quantizer.type == type) return quantizer;
        names.emplace_back(find_format(quantizer.type)->name);
    }
    const Format* format = find_format(type);
    fail(MOEBLAS_UNSUPPORTED, "there is no quantizer for {} (there is for {})",
         format != nullptr ? format->name : fmt::format("type {}", type), fmt::join(names, ", "));
}

void check_row(const std::vector<float>& values, const Shape& shape, int64_t row, const Format& format, float largest) {
    const auto fits = [&](float value) { return std::abs(value) <= largest; };
    int misfits = 0;
    for (const float value : values) misfits += fits(value) ? 0 : 1;
    if (misfits == 0) return;
    const auto misfit = std::ranges::find_if_not(values, fits);
    fail(MOEBLAS_INVALID_ARGUMENT, "the weight at {}row {}, column {} is {}, and {}",
         shape.experts > 1 ? fmt::format("expert {}, ", row / shape.rows) : "", row % shape.rows,
         misfit - values.begin(), *misfit,
         std::isfinite(*misfit) ? fmt::format("{} holds none beyond {}", format.name, largest)
                                : "only finite weights can be quantized");
}

}  // namespace

const Format& quantized_format(moeblas_type type) { return *find_format(find_quantizer(type).type); }

void quantize(const StoredTensor& from, const Format& format, int threads, std::byte* to) {
    const Quantizer& quantizer = find_quantizer(format.type);
    const Shape& shape = from.shape;
    const int64_t rows = shape.experts * shape.rows;
    const int64_t rows_a_task = ceil_div(int64_t{1} << 16, shape.columns);
    for (const bool writes : {false, true}) {
        for_each_index(ceil_div(rows, rows_a_task), threads, [&](int64_t task) {
            std::vector<float> values(round_up(shape.columns, format.block_values));
            PlaneRows planes(format.layout, 1, shape.columns);
            for (int64_t row = task * rows_a_task; row < std::min(rows, (task + 1) * rows_a_task); ++row) {
                from.format->decode(from.row(row / shape.rows, row % shape.rows), shape.columns, values.data());
                if (!writes) {
                    check_row(values, shape, row, format, quantizer.largest);
                    continue;
                }
                Planes block = planes[0];
                for (int64_t column = 0; column < shape.columns; column += format.block_values) {
                    quantizer.block(&values[column], block);
                    block = planes_at(format.layout, block, format.block_values);
                }
                format.codec.join(planes[0], shape.columns, to + row * format.row_bytes(shape.columns));
            }
        });
    }
}

}  // namespace moeblas::impl
