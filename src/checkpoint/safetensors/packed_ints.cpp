// GPTQ, AWQ and compressed-tensors: w = scale * (code - zero), packed in three ways.
//
// Each puts eight 4-bit codes into an i32, lowest nibble first. They differ in which eight, for output n and input k:
//
//     GPTQ                 word [k / 8][n]    k+0 k+1 k+2 k+3 k+4 k+5 k+6 k+7
//     AWQ                  word [k][n / 8]    n+0 n+2 n+4 n+6 n+1 n+3 n+5 n+7
//     compressed-tensors   word [n][k / 8]    k+0 k+1 k+2 k+3 k+4 k+5 k+6 k+7
//
// Other widths are packed alike, and codes of 3 bits run on from one word into the next. Those of 2 and 3 bits become
// 4-bit ones, and symmetric ones of 8 bits become Q8_0. So do the plain signed bytes of W8A8.
//
// So a dialect only says how to get a row's codes and zero points. IntLinear puts those into planes, and the target
// format's own codec joins the planes into blocks. No weight is rounded on the way.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/small_floats.hpp"
#include "checkpoint/safetensors/linear.hpp"

namespace moeblas::impl::safetensors {
namespace {

int nibble(uint32_t word, int64_t index) { return static_cast<int>(word >> 4 * index & 15); }

// Value `index` of those that are packed into the words `first`, `first + step` and so on.
int field(const TensorView& words, int64_t first, int64_t step, int64_t bits, int64_t index) {
    const int64_t at = first + index * bits / 32 * step;
    const int64_t shift = index * bits % 32;
    const uint64_t next = shift + bits > 32 ? words.at<uint32_t>(at + step) : 0;
    return static_cast<int>((words.at<uint32_t>(at) | next << 32) >> shift & ((1 << bits) - 1));
}

// All the values in `count` of those words.
void unpack_words(const TensorView& words, int64_t first, int64_t step, int64_t count, int64_t bits, uint8_t* codes) {
    for (int64_t k = 0; bits != 4 && k < count * 32 / bits; ++k) codes[k] = field(words, first, step, bits, k);
    for (int64_t j = 0; bits == 4 && j < count; ++j) {
        uint64_t spread = words.at<uint32_t>(first + j * step);
        spread = (spread | spread << 16) & 0x0000ffff0000ffff;
        spread = (spread | spread << 8) & 0x00ff00ff00ff00ff;
        spread = (spread | spread << 4) & 0x0f0f0f0f0f0f0f0f;
        std::memcpy(codes + 8 * j, &spread, 8);
    }
}

// The one of the config's widths that `fits` the tensors' shapes, or else its first, so that a message names the
// misfit.
int64_t choose_bits(const TensorView& codes, const QuantizationConfig& quantization,
                    std::initializer_list<int64_t> supported, const std::function<bool(int64_t)>& fits) {
    const auto is_supported = [&](int64_t bits) { return std::ranges::count(supported, bits) > 0; };
    const auto found =
        std::ranges::find_if(quantization.bits, [&](int64_t bits) { return bits > 0 && bits <= 32 && fits(bits); });
    const int64_t bits = found != quantization.bits.end() ? *found : quantization.bits[0];
    if (!is_supported(bits))
        codes.refuse(MOEBLAS_UNSUPPORTED, "has {} bits a weight, and {} are supported", bits,
                     fmt::join(supported, " or "));
    if (bits == 8 && quantization.asymmetric)
        codes.refuse(MOEBLAS_UNSUPPORTED, "has 8 bits a weight, which are supported only if they are symmetric");
    return bits;
}

struct IntLinear {
    TensorView codes, scales;
    int64_t rows, columns;
    bool scales_by_row;  // [N][groups], or else [groups][N]
    int64_t bits = 4;
    int64_t group = 0, groups = 0;
    std::optional<TensorView> group_index{}, zeros{};
    bool symmetric = false;
    // A row's codes, rounded up to whole words.
    std::function<void(int64_t row, uint8_t* to)> read_codes{};
    std::function<int(int64_t row, int64_t group)> zero{};  // empty if all are in the middle

    // Takes the one of the sizes that fits the scales' shape.
    void choose_group(const std::vector<int64_t>& sizes) {
        scales.of_floats();
        const auto fits = [&](int64_t size) {
            group = size > 0 ? std::min(size, columns) : columns;
            groups = ceil_div(columns, group);
            return scales_by_row ? scales.has_shape({rows, groups}) : scales.has_shape({groups, rows});
        };
        std::optional<int64_t> chosen;
        for (const int64_t size : sizes) {
            if (!fits(size)) continue;
            if (chosen.value_or(group) != group)
                scales.refuse(MOEBLAS_UNSUPPORTED, "fits groups of both {} and {}, and config.json has both", *chosen,
                              group);
            chosen = group;
        }
        if (!fits(chosen.value_or(sizes[0])))
            scales.refuse_shape(fmt::format("{}, {}", scales_by_row ? rows : groups, scales_by_row ? groups : rows));
        if (groups > 1 && group % 32 != 0)
            scales.refuse(MOEBLAS_UNSUPPORTED, "has a scale for every {} weights, which is no multiple of 32", group);
        if (group_index) group_index->of_type({"i32"}).of_shape({columns});
    }

    // The columns, sorted by group; or none if they are already.
    std::vector<int32_t> order() const {
        if (!group_index) return {};
        std::vector<int32_t> sorted(columns);
        std::vector<int64_t> filled(groups);
        for (int32_t k = 0; k < columns; ++k) {
            const auto index = group_index->at<int32_t>(k);
            if (index < 0 || index >= groups)
                group_index->refuse(MOEBLAS_BAD_FILE, "puts column {} in group {}, and there are {} groups", k, index,
                                    groups);
            const int64_t room = std::min(group, columns - index * group);
            if (filled[index] == room)
                group_index->refuse(MOEBLAS_BAD_FILE, "puts more than {} columns in group {}", room, index);
            sorted[index * group + filled[index]++] = k;
        }
        return std::ranges::is_sorted(sorted) ? std::vector<int32_t>() : sorted;
    }

    // Makes every value an f16 by taking out a power of two, which it returns. bf16 scales need that for their range.
    float narrow(std::vector<float>& values) const {
        const auto error = [](float value) { return std::abs(f16_to_float(float_to_f16(value)) - value); };
        if (scales.type() == "f16" || std::ranges::none_of(values, [&](float value) { return error(value) > 0; }))
            return 1;
        float largest = 0;
        for (const float value : values) largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
        const int exponent = std::max(std::ilogb(largest) - 14, -126);
        const float factor = std::ldexp(1.0F, -exponent);
        for (float& value : values) {
            // Only a scale that is 2^28 times smaller than the largest may be rounded.
            if (std::abs(value * factor) >= 0x1p-14F && error(value * factor) > 0) {
                scales.refuse(MOEBLAS_UNSUPPORTED,
                              "has the scale {}, which is finer than the f16 that groups of {} keep", value, group);
            }
            value *= factor;
        }
        return std::ldexp(1.0F, exponent);
    }

    int middle() const { return 1 << (bits - 1); }
    // What is added to narrower codes and their zero points, so that their middle is that of 4 bits.
    int lift() const { return std::max(8 - middle(), 0); }

    RowConverter converter(const Format& format) const {
        const Layout& layout = format.layout;
        std::vector<float> values = scales.floats();
        const float taken_out = layout.scales == Scales::kF16 ? narrow(values) : 1;
        std::vector<int32_t> sorted = order();
        auto write_row = [*this, &format, values = std::move(values), sorted, scratch = PlaneRows(layout, 1, columns),
                          natural = std::vector<uint8_t>(round_up(columns, 32))](int64_t row, std::byte* to) mutable {
            const Planes planes = scratch[0];
            read_codes(row, sorted.empty() ? planes.codes : natural.data());
            for (size_t k = 0; k < sorted.size(); ++k) planes.codes[k] = natural[sorted[k]];
            for (int64_t k = 0; bits < 4 && k < columns; ++k) planes.codes[k] += lift();
            write_groups(format.layout, values, row, planes);
            format.codec.join(planes, columns, to);
        };
        return {std::move(write_row), taken_out, std::move(sorted)};
    }

    void write_groups(const Layout& layout, const std::vector<float>& values, int64_t row, const Planes& planes) const {
        for (int64_t block = 0; block * layout.group < columns; ++block) {
            const int64_t index = block * layout.group / group;
            const float scale = values[scales_by_row ? row * groups + index : index * rows + row];
            if (layout.scales == Scales::kF16) {
                const uint16_t half = float_to_f16(scale);
                std::memcpy(planes.scales + 2 * block, &half, 2);
            } else {
                std::memcpy(planes.scales + 4 * block, &scale, 4);
            }
            const int point = zero ? zero(row, index) : middle();
            if (symmetric && point != middle()) {
                zeros->refuse(
                    MOEBLAS_BAD_FILE,
                    "has the zero point {}, and config.json says that all are {} (is its checkpoint_format right?)",
                    point, middle());
            }
            if (bits == 8 && point != middle())
                zeros->refuse(MOEBLAS_UNSUPPORTED, "has the zero point {}, and 8-bit weights must be symmetric", point);
            if (layout.offsets == Offsets::kZeroPoint) planes.minimums[block] = static_cast<uint8_t>(point + lift());
        }
    }

    LinearWeight matrix() const {
        const bool wide = groups == 1 || group % 128 == 0;
        const Format* format = find_format(bits == 8   ? MOEBLAS_Q8_0
                                           : wide      ? MOEBLAS_INT4_G128
                                           : symmetric ? MOEBLAS_Q4_0
                                                       : MOEBLAS_INT4_G32);
        return {codes, format, rows, columns, [*this, format] { return converter(*format); }};
    }
};

// compressed-tensors stores scales and groups alike, whether or not it packs the codes.
IntLinear compressed_linear(const TensorView& codes, int64_t columns, int64_t bits, const LinearModule& module,
                            const QuantizationConfig& quantization) {
    IntLinear source{codes, module.take("weight_scale"), codes.shape()[0], columns, true, bits};
    source.group_index = module.take_if_there("weight_g_idx");
    if (quantization.act_order) source.group_index = module.take("weight_g_idx");
    source.choose_group(quantization.groups);
    return source;
}

}  // namespace

// With 4 bits, qweight is [K/8][N], and qzeros [groups][N/8].
LinearWeight read_gptq(const TensorView& codes, const LinearModule& module, const QuantizationConfig& quantization) {
    const int64_t words = codes.shape()[0];
    const int64_t rows = codes.shape()[1];
    const TensorView zeros = module.take("qzeros").of_type({"i32"});
    const int64_t bits = choose_bits(codes, quantization, {2, 3, 4, 8}, [&](int64_t width) {
        return !zeros.shape().empty() && zeros.shape().back() == ceil_div(rows * width, 32);
    });
    const int64_t zero_words = ceil_div(rows * bits, 32);
    IntLinear source{codes, module.take("scales"), rows, words * 32 / bits, false, bits};
    source.group_index = module.take_if_there("g_idx");
    if (quantization.act_order) source.group_index = module.take("g_idx");
    source.choose_group(quantization.groups);
    source.zeros = zeros.of_shape({source.groups, zero_words});
    source.symmetric = quantization.symmetric;
    source.read_codes = [=](int64_t row, uint8_t* to) { unpack_words(codes, row, rows, words, bits, to); };
    // The first format stores one less, so 0 becomes all ones. GPTQModel subtracts from whole words, and then also
    // borrows from the next value.
    source.zero = [=, less_one = quantization.zeros_less_one, borrow = quantization.zeros_borrow](int64_t row,
                                                                                                  int64_t group) {
        const int ones = (1 << bits) - 1;
        const int stored = field(zeros, group * zero_words, 1, bits, row);
        if (!less_one) return stored;
        if (!borrow || bits == 3) {
            if (borrow && stored == ones)
                zeros.refuse(MOEBLAS_UNSUPPORTED, "has a zero point of 0, which GPTQModel's 3-bit words do not keep");
            return (stored + 1) & ones;
        }
        const uint32_t word = zeros.at<uint32_t>(group * zero_words + row * bits / 32) + UINT32_MAX / ones;
        return static_cast<int>(word >> row * bits % 32) & ones;
    };
    return source.matrix();
}

// qweight is [K][N/8], and qzeros [groups][N/8], both with the even rows first in a word.
LinearWeight read_awq(const TensorView& codes, const LinearModule& module, const QuantizationConfig& quantization) {
    const int64_t columns = codes.shape()[0];
    const int64_t words = codes.shape()[1];
    choose_bits(codes, quantization, {4}, [](int64_t /*width*/) { return true; });
    IntLinear source{codes, module.take("scales"), 8 * words, columns, false};
    source.choose_group(quantization.groups);
    const TensorView zeros = module.take("qzeros").of_type({"i32"}).of_shape({source.groups, words});
    const auto place = [](int64_t row) { return row % 8 / 2 + row % 2 * 4; };
    // Eight rows share a column of words, which is gathered once for them all.
    source.read_codes = [=, gathered = int64_t{-1}, column = std::vector<uint32_t>()](int64_t row,
                                                                                      uint8_t* to) mutable {
        column.resize(columns);
        for (int64_t k = 0; gathered != row / 8 && k < columns; ++k)
            column[k] = codes.at<uint32_t>(k * words + row / 8);
        gathered = row / 8;
        std::ranges::transform(column, to, [index = place(row)](uint32_t word) { return nibble(word, index); });
    };
    source.zero = [=](int64_t row, int64_t group) {
        return nibble(zeros.at<uint32_t>(group * words + row / 8), place(row));
    };
    return source.matrix();
}

// With 4 bits, weight_packed is [N][K/8], and weight_zero_point [N/8][groups], or in older files signed bytes
// [N][groups].
LinearWeight read_pack_quantized(const TensorView& codes, const LinearModule& module,
                                 const QuantizationConfig& quantization) {
    const int64_t rows = codes.shape()[0];
    const int64_t words = codes.shape()[1];
    const std::optional<TensorView> shape = module.take_if_there("weight_shape");
    const auto axis = [&](int64_t index) {
        shape->of_type({"i32", "i64"}).of_shape({2});
        return shape->type() == "i32" ? shape->at<int32_t>(index) : shape->at<int64_t>(index);
    };
    const auto fits = [&](int64_t width) {
        return shape ? axis(1) <= words * 32 / width && axis(1) > (words - 1) * 32 / width : width == 4;
    };
    const int64_t bits = choose_bits(codes, quantization, {4, 8}, fits);
    if (shape && (axis(0) != rows || !fits(bits))) {
        shape->refuse(MOEBLAS_BAD_FILE, "says {} by {}, but with {} bits a weight there are {} by {}", axis(0), axis(1),
                      bits, rows, words * 32 / bits);
    }
    IntLinear source = compressed_linear(codes, shape ? axis(1) : words * 32 / bits, bits, module, quantization);
    source.read_codes = [=](int64_t row, uint8_t* to) { unpack_words(codes, row * words, 1, words, bits, to); };
    source.symmetric = !quantization.asymmetric && !module.has("weight_zero_point");
    if (source.symmetric) return source.matrix();
    const TensorView zeros = module.take("weight_zero_point").of_type({"i32", "i8"});
    if (bits == 8) zeros.refuse(MOEBLAS_UNSUPPORTED, "has zero points, and 8-bit weights must be symmetric");
    const bool packed = zeros.type() == "i32";
    zeros.of_shape({packed ? ceil_div(rows, 8) : rows, source.groups});
    source.zero = [=, groups = source.groups](int64_t row, int64_t group) {
        if (packed) return nibble(zeros.at<uint32_t>(row / 8 * groups + group), row % 8);
        const int point = zeros.at<int8_t>(row * groups + group) + 8;
        if (point < 0 || point > 15)
            zeros.refuse(MOEBLAS_BAD_FILE, "has the zero point {}, which needs more than 4 bits", point - 8);
        return point;
    };
    return source.matrix();
}

// weight is signed bytes, [N][K], whatever the width of its values. Older files keep zero points that are all 0.
LinearWeight read_int_quantized(const TensorView& codes, const LinearModule& module,
                                const QuantizationConfig& quantization) {
    const int64_t columns = codes.shape()[1];
    IntLinear source = compressed_linear(codes, columns, 8, module, quantization);
    source.read_codes = [=](int64_t row, uint8_t* to) {
        for (int64_t k = 0; k < columns; ++k) to[k] = codes.at<uint8_t>(row * columns + k) ^ 0x80;
    };
    if (quantization.asymmetric || module.has("weight_zero_point")) {
        const TensorView zeros =
            module.take("weight_zero_point").of_type({"i8"}).of_shape({source.rows, source.groups});
        source.zeros = zeros;
        source.zero = [=, groups = source.groups](int64_t row, int64_t group) {
            return zeros.at<int8_t>(row * groups + group) + 128;
        };
    }
    return source.matrix();
}

}  // namespace moeblas::impl::safetensors
