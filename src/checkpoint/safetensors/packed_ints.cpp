// GPTQ, AWQ, compressed-tensors and Quark: w = scale * (code - zero), packed in three ways.
//
// Each puts eight 4-bit codes into an i32, lowest nibble first. They differ in which eight, for output n and input k:
//
//     GPTQ                 word [k / 8][n]    k+0 k+1 k+2 k+3 k+4 k+5 k+6 k+7
//     AWQ                  word [k][n / 8]    n+0 n+2 n+4 n+6 n+1 n+3 n+5 n+7
//     compressed-tensors   word [n][k / 8]    k+0 k+1 k+2 k+3 k+4 k+5 k+6 k+7
//
// Quark packs groups as AWQ does and whole rows as compressed-tensors does, in either order of the eight.
//
// Other widths are packed alike, and a code may run on from one word into the next. Codes of 2 and 3 bits become 4-bit
// ones, and those of 5 to 7 bits become 8-bit ones. W8A8 and its like store plain bytes.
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

int even_first(int64_t index) { return static_cast<int>(index % 8 / 2 + index % 2 * 4); }

// Value `index` of those that are packed into the words `first`, `first + step` and so on.
int field(const TensorView& words, int64_t first, int64_t step, int64_t bits, int64_t index) {
    const int64_t at = first + index * bits / 32 * step;
    const int64_t shift = index * bits % 32;
    const uint64_t next = shift + bits > 32 ? words.at<uint32_t>(at + step) : 0;
    return static_cast<int>((words.at<uint32_t>(at) | next << 32) >> shift & ((1 << bits) - 1));
}

// All the values in `count` of those words.
void unpack_words(const TensorView& words, int64_t first, int64_t step, int64_t count, int64_t bits, uint8_t* codes) {
    for (int64_t j = 0; bits == 8 && j < count; ++j)
        std::memcpy(codes + 4 * j, words.data() + 4 * (first + j * step), 4);
    for (int64_t k = 0; bits != 4 && bits != 8 && k < count * 32 / bits; ++k)
        codes[k] = field(words, first, step, bits, k);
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
    return bits;
}

struct IntLinear {
    TensorView codes, scales;
    int64_t rows, columns;
    bool scales_by_row;  // [N][groups], or else [groups][N]
    int64_t bits = 4;
    int64_t group = 0, groups = 0;
    std::optional<TensorView> group_index{}, zeros{};
    bool symmetric = false, one_scale = false;
    // A row's codes, rounded up to whole words.
    std::function<void(int64_t row, uint8_t* to)> read_codes{};
    std::function<int(int64_t row, int64_t group)> zero{};  // empty if all are in the middle

    // Takes the one of the sizes that fits the scales' shape. One scale for the whole counts as one for each row.
    void choose_group(const std::vector<int64_t>& sizes) {
        one_scale = scales.of_floats().size() == 1 && scales_by_row;
        const auto fits = [&](int64_t size) {
            group = size > 0 ? std::min(size, columns) : columns;
            groups = ceil_div(columns, group);
            if (groups == 1 && one_scale) return true;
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
    // What is added to narrower codes and their zero points, so that their middle is that of 4 or 8 bits.
    int lift() const { return (bits > 4 ? 128 : 8) - middle(); }

    // Of a group's value in the scales, or in a tensor of their shape.
    int64_t place(int64_t row, int64_t index) const {
        return one_scale ? 0 : scales_by_row ? row * groups + index : index * rows + row;
    }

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
            for (int64_t k = 0; lift() != 0 && k < columns; ++k) planes.codes[k] += lift();
            write_groups(format.layout, values, row, planes);
            format.codec.join(planes, columns, to);
        };
        return {std::move(write_row), taken_out, std::move(sorted)};
    }

    void write_groups(const Layout& layout, const std::vector<float>& values, int64_t row, const Planes& planes) const {
        for (int64_t block = 0; block * layout.group < columns; ++block) {
            const int64_t index = block * layout.group / group;
            const float scale = values[place(row, index)];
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
            if (layout.offsets == Offsets::kZeroPoint) planes.minimums[block] = static_cast<uint8_t>(point + lift());
        }
    }

    moeblas_type type() const {
        if (bits > 4) return symmetric && scales.type() != "f32" ? MOEBLAS_Q8_0 : MOEBLAS_INT8_G32;
        if (groups == 1 || group % 128 == 0) return MOEBLAS_INT4_G128;
        return symmetric ? MOEBLAS_Q4_0 : MOEBLAS_INT4_G32;
    }

    LinearWeight matrix() const {
        const Format* format = find_format(type());
        return {codes, format, rows, columns, [*this, format] { return converter(*format); }};
    }
};

// compressed-tensors stores scales and groups alike, whether or not it packs the codes. So do ModelOpt and Quark.
IntLinear with_weight_scale(const TensorView& codes, int64_t rows, int64_t columns, int64_t bits, bool by_row,
                            const LinearModule& module, const QuantizationConfig& quantization) {
    IntLinear source{codes, module.take("weight_scale"), rows, columns, by_row, bits};
    source.group_index = module.take_if_there("weight_g_idx");
    if (quantization.act_order) source.group_index = module.take("weight_g_idx");
    source.choose_group(quantization.groups);
    return source;
}

// Quark stores the codes and scales of groups with the inputs first, and those of whole rows with the outputs first.
bool is_inputs_first(const LinearModule& module, const QuantizationConfig& quantization) {
    return quantization.method == "quark" && module.take("weight_scale").shape().size() == 2;
}

// Of words [K][N/8]. Eight rows share a column of them, which is gathered once for them all.
std::function<void(int64_t, uint8_t*)> read_across_rows(const TensorView& codes, bool even_rows_first, int flip) {
    const int64_t columns = codes.shape()[0];
    const int64_t words = codes.shape()[1];
    return [=, gathered = int64_t{-1}, column = std::vector<uint32_t>()](int64_t row, uint8_t* to) mutable {
        column.resize(columns);
        for (int64_t k = 0; gathered != row / 8 && k < columns; ++k)
            column[k] = codes.at<uint32_t>(k * words + row / 8);
        gathered = row / 8;
        const int64_t index = even_rows_first ? even_first(row) : row % 8;
        std::ranges::transform(column, to, [=](uint32_t word) { return nibble(word, index) ^ flip; });
    };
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
    source.read_codes = read_across_rows(codes, true, 0);
    source.zero = [=](int64_t row, int64_t group) {
        return nibble(zeros.at<uint32_t>(group * words + row / 8), even_first(row));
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
    const int64_t bits = choose_bits(codes, quantization, {2, 3, 4, 5, 6, 7, 8}, fits);
    if (shape && (axis(0) != rows || !fits(bits))) {
        shape->refuse(MOEBLAS_BAD_FILE, "says {} by {}, but with {} bits a weight there are {} by {}", axis(0), axis(1),
                      bits, rows, words * 32 / bits);
    }
    IntLinear source =
        with_weight_scale(codes, rows, shape ? axis(1) : words * 32 / bits, bits, true, module, quantization);
    source.read_codes = [=](int64_t row, uint8_t* to) { unpack_words(codes, row * words, 1, words, bits, to); };
    source.symmetric = !quantization.asymmetric && !module.has("weight_zero_point");
    if (source.symmetric) return source.matrix();
    const TensorView zeros = module.take("weight_zero_point").of_type({"i32", "i8"});
    const bool packed = zeros.type() == "i32";
    zeros.of_shape({packed ? ceil_div(rows * bits, 32) : rows, source.groups});
    source.zero = [=, groups = source.groups, middle = source.middle()](int64_t row, int64_t group) {
        if (packed) return field(zeros, group, groups, bits, row);
        const int point = zeros.at<int8_t>(row * groups + group) + middle;
        if (point < 0 || point >= 2 * middle)
            zeros.refuse(MOEBLAS_BAD_FILE, "has the zero point {}, which needs more than {} bits", point - middle,
                         bits);
        return point;
    };
    return source.matrix();
}

// For groups, weight is [K][N/8], and weight_zero_point [groups][N/8]. For whole rows they are [N][K/8] and [N/8].
LinearWeight read_quark_int4(const TensorView& codes, const LinearModule& module,
                             const QuantizationConfig& quantization) {
    const bool inputs_first = is_inputs_first(module, quantization);
    const bool reordered = quantization.even_nibbles_first;
    const int flip = quantization.signed_nibbles ? 8 : 0;
    const int64_t words = codes.shape()[1];
    const int64_t rows = inputs_first ? 8 * words : codes.shape()[0];
    const int64_t columns = inputs_first ? codes.shape()[0] : 8 * words;
    IntLinear source = with_weight_scale(codes, rows, columns, 4, !inputs_first, module, quantization);
    if (inputs_first) {
        source.read_codes = read_across_rows(codes, reordered, flip);
    } else {
        source.read_codes = [=](int64_t row, uint8_t* to) {
            for (int64_t k = 0; k < columns; ++k)
                to[k] = nibble(codes.at<uint32_t>(row * words + k / 8), reordered ? even_first(k) : k % 8) ^ flip;
        };
    }
    source.symmetric = quantization.symmetric;
    if (source.symmetric && !module.has("weight_zero_point")) return source.matrix();
    const int64_t zero_words = source.one_scale ? 1 : ceil_div(rows, 8);
    const TensorView zeros = module.take("weight_zero_point").of_type({"i32"}).of_shape({source.groups, zero_words});
    source.zeros = zeros;
    source.zero = [=, one = source.one_scale](int64_t row, int64_t group) {
        if (one) return nibble(zeros.at<uint32_t>(0), 0) ^ flip;
        return nibble(zeros.at<uint32_t>(group * zero_words + row / 8), reordered ? even_first(row) : row % 8) ^ flip;
    };
    return source.matrix();
}

// weight is bytes, whatever the width of its values, and weight_zero_point has their type and the scales' shape.
// Symmetric files may keep zero points that are all 0.
LinearWeight read_int_bytes(const TensorView& codes, const LinearModule& module,
                            const QuantizationConfig& quantization) {
    const bool inputs_first = is_inputs_first(module, quantization);
    const int64_t rows = codes.shape()[inputs_first ? 1 : 0];
    const int64_t columns = codes.shape()[inputs_first ? 0 : 1];
    const uint8_t flip = codes.type() == "i8" ? 0x80 : 0;
    IntLinear source = with_weight_scale(codes, rows, columns, 8, !inputs_first, module, quantization);
    source.read_codes = [=](int64_t row, uint8_t* to) {
        for (int64_t k = 0; inputs_first && k < columns; ++k) to[k] = codes.at<uint8_t>(k * rows + row) ^ flip;
        for (int64_t k = 0; !inputs_first && k < columns; ++k) to[k] = codes.at<uint8_t>(row * columns + k) ^ flip;
    };
    const bool has_zeros = quantization.asymmetric || flip == 0 || module.has("weight_zero_point");
    source.symmetric = quantization.symmetric || !has_zeros;
    if (!has_zeros) return source.matrix();
    const TensorView zeros = module.take("weight_zero_point").of_type({codes.type()});
    if (source.one_scale) zeros.of_shape({});
    if (!source.one_scale) zeros.of_shape({inputs_first ? source.groups : rows, inputs_first ? rows : source.groups});
    source.zeros = zeros;
    source.zero = [=](int64_t row, int64_t group) { return zeros.at<uint8_t>(source.place(row, group)) ^ flip; };
    return source.matrix();
}

}  // namespace moeblas::impl::safetensors
