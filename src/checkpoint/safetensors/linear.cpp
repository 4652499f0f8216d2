#include "checkpoint/safetensors/linear.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace moeblas::impl::safetensors {
namespace {

template <class Bits>
RowConverter transposition(const TensorView& stored) {
    return {[stored, columns = stored.shape()[0], rows = stored.shape()[1]](int64_t row, std::byte* to) {
        for (int64_t k = 0; k < columns; ++k)
            std::memcpy(to + k * sizeof(Bits), stored.data() + (k * rows + row) * sizeof(Bits), sizeof(Bits));
    }};
}

LinearWeight read_floats(const TensorView& weight, bool transposed) {
    const std::span shape = weight.shape();
    if (!transposed) return LinearWeight::as_stored(weight, shape[0], shape[1]);
    LinearWeight matrix = LinearWeight::as_stored(weight, shape[1], shape[0]);
    matrix.convert = [weight] {
        return weight.type() == "f32" ? transposition<uint32_t>(weight) : transposition<uint16_t>(weight);
    };
    return matrix;
}

// Despite its name, weight_scale_inv multiplies too.
TensorView take_scales(const LinearModule& module) {
    for (const char* role : {"weight_scale_inv", "weight_scale", "scale", "scales"}) {
        if (module.has(role)) return module.take(role);
    }
    return module.take("weight_scale");
}

bool is_e8m0(const TensorView& scales) { return scales.type() == "u8" || scales.type() == "f8_e8m0"; }

// The rows and columns that share a scale: one of the config's blocks or groups, MXFP8's 32, a row, or the whole.
std::array<int64_t, 2> choose_fp8_block(const TensorView& scales, int64_t rows, int64_t columns,
                                        const QuantizationConfig& quantization, bool transposed) {
    const auto shape_for = [&](std::array<int64_t, 2> block) {
        const std::array shape{ceil_div(rows, block[0]), ceil_div(columns, block[1])};
        return transposed ? std::array{shape[1], shape[0]} : shape;
    };
    std::vector<std::array<int64_t, 2>> blocks = quantization.blocks;
    for (const int64_t group : quantization.groups) {
        if (group > 0) blocks.push_back({1, group});
    }
    if (is_e8m0(scales)) blocks.push_back({1, 32});
    std::optional<std::array<int64_t, 2>> chosen;
    for (std::array block : blocks) {
        block = {std::min(block[0], rows), std::min(block[1], columns)};
        if (!scales.has_shape({shape_for(block)[0], shape_for(block)[1]})) continue;
        if (chosen.value_or(block) != block) {
            scales.refuse(MOEBLAS_UNSUPPORTED, "fits blocks of both {} and {}, and config.json has both",
                          fmt::join(*chosen, " by "), fmt::join(block, " by "));
        }
        chosen = block;
    }
    if (chosen) return *chosen;
    if (scales.size() == 1) return {rows, columns};
    if (scales.has_shape({rows})) return {1, columns};
    scales.refuse_shape(fmt::format("{}", fmt::join(shape_for(blocks[0]), ", ")));
}

std::vector<float> read_fp8_scales(const TensorView& scales) {
    std::vector<float> values = scales.floats();
    if (scales.type() != "u8") return values;
    for (float& value : values) value = value == 255 ? NAN : std::ldexp(1.0F, static_cast<int>(value) - 127);
    return values;
}

// Transposed weights have transposed scales.
LinearWeight read_fp8(const TensorView& weight, const TensorView& scales, const QuantizationConfig& quantization,
                      bool transposed) {
    const int64_t rows = weight.shape()[transposed ? 1 : 0];
    const int64_t columns = weight.shape()[transposed ? 0 : 1];
    scales.of_type({"f32", "f16", "bf16", "f8_e8m0", "u8"});
    const std::array sizes = choose_fp8_block(scales, rows, columns, quantization, transposed);
    const int64_t height = sizes[0];
    const int64_t width = sizes[1];
    if (width < columns && width % 32 != 0)
        scales.refuse(MOEBLAS_UNSUPPORTED, "has a scale for every {} columns, which is no multiple of 32", width);
    const Format* format = find_format(width == columns || width % 128 == 0 ? MOEBLAS_FP8 : MOEBLAS_FP8_G32);
    const auto convert = [=] {
        return RowConverter{[=, values = read_fp8_scales(scales)](int64_t row, std::byte* to) {
            for (int64_t k = 0; k < columns; k += format->block_values, to += format->block_bytes) {
                const int64_t count = std::min(format->block_values, columns - k);
                const int64_t block = transposed ? k / width * ceil_div(rows, height) + row / height
                                                 : row / height * ceil_div(columns, width) + k / width;
                std::memcpy(to, &values[block], sizeof(float));
                if (!transposed) std::memcpy(to + sizeof(float), weight.data() + row * columns + k, count);
                for (int64_t j = 0; transposed && j < count; ++j)
                    to[sizeof(float) + j] = weight.data()[(k + j) * rows + row];
                std::memset(to + sizeof(float) + count, 0, format->block_values - count);
            }
        }};
    };
    return {weight, format, rows, columns, convert};
}

// Of a matrix of bytes whose rows are `length` long.
void copy_row(const TensorView& bytes, bool transposed, int64_t row, int64_t length, uint8_t* to) {
    if (!transposed) std::memcpy(to, bytes.data() + row * length, length);
    for (int64_t j = 0, rows = bytes.bytes() / length; transposed && j < length; ++j)
        to[j] = bytes.at<uint8_t>(j * rows + row);
}

// MXFP4 and NVFP4: E2M1 codes with the even one in the low nibble, and a scale byte for each group.
// Transposed, the codes are [K/2][N], and a byte still holds two neighbours of one row.
LinearWeight read_fp4(const TensorView& codes, const TensorView& scales, moeblas_type type, bool transposed,
                      std::function<float()> tensor_scale) {
    const Format* format = find_format(type);
    const int64_t rows = codes.shape()[transposed ? 1 : 0];
    const int64_t columns = codes.size() / rows * 2;
    if (columns % format->layout.group != 0)
        codes.refuse(MOEBLAS_BAD_FILE, "has rows of {} values, which end inside a group", columns);
    const int64_t groups = columns / format->layout.group;
    scales.of_shape({transposed ? groups : rows, transposed ? rows : groups});
    const auto convert = [=, tensor_scale = std::move(tensor_scale)] {
        // GGUF's blocks have no NaN and no negative scale, and would take these bytes for something else.
        const uint8_t first_odd = type == MOEBLAS_MXFP4 ? 0xff : 0x7f;
        for (int64_t at = 0; at < rows * groups; ++at) {
            if (scales.at<uint8_t>(at) >= first_odd)
                scales.refuse(MOEBLAS_BAD_FILE, "has a scale that is NaN or negative in row {}, group {}",
                              transposed ? at % rows : at / groups, transposed ? at / rows : at % groups);
        }
        PlaneRows scratch(format->layout, 1, round_up(columns, format->block_values));
        const auto write_row = [=, gathered = std::vector<uint8_t>(columns / 2)](int64_t row, std::byte* to) mutable {
            const Planes planes = scratch[0];
            copy_row(codes, transposed, row, columns / 2, gathered.data());
            const uint8_t* __restrict pairs = gathered.data();
            for (int64_t j = 0, count = columns / 2; j < count; ++j) {
                planes.codes[2 * j] = pairs[j] & 15;
                planes.codes[2 * j + 1] = pairs[j] >> 4;
            }
            copy_row(scales, transposed, row, groups, planes.scales);
            format->codec.join(planes, columns, to);
        };
        return RowConverter{write_row, tensor_scale()};
    };
    return {codes, format, rows, columns, convert};
}

LinearWeight read_nibble_pairs(const LinearModule& module, const TensorView& codes, bool transposed) {
    const TensorView scales = take_scales(module);
    if (is_e8m0(scales)) return read_fp4(codes, scales, MOEBLAS_MXFP4, transposed, [] { return 1.0F; });
    if (scales.type() != "f8_e4m3") {
        codes.refuse(
            MOEBLAS_UNSUPPORTED,
            "is {} with {} scales: integers of that kind are not supported in this dialect, and FP4 has 8-bit scales",
            codes.type(), scales.type());
    }
    const bool divides = module.has("weight_packed");
    const TensorView whole = module.take(divides ? "weight_global_scale" : "weight_scale_2").of_shape({}).of_floats();
    return read_fp4(codes, scales, MOEBLAS_NVFP4, transposed,
                    [=] { return divides ? 1 / whole.floats()[0] : whole.floats()[0]; });
}

// Bytes hold either one integer or two FP4 codes, whose scales are bytes too.
bool holds_int_bytes(const TensorView& weight, const LinearModule& module, const QuantizationConfig& quantization) {
    if (quantization.method == "quark")
        return (weight.type() == "i8" || weight.type() == "u8") && take_scales(module).is_float();
    return weight.type() == "i8" && (quantization.method == "compressed-tensors" || quantization.method == "modelopt");
}

}  // namespace

std::string LinearModule::name(std::string_view role) const {
    std::string dotted = fmt::format("{}.{}", stem_, role);
    if (tensors_->contains(dotted) || !(tensors_->contains(stem_) || tensors_->contains(stem_ + "_blocks")))
        return dotted;
    std::string joined = fmt::format("{}_{}", stem_, role);
    if (tensors_->contains(joined) || !role.starts_with("weight")) return joined;
    return stem_ + std::string(role.substr(std::string_view("weight").size()));
}

TensorView LinearModule::take(std::string_view role) const {
    const TensorView array = tensors_->take(name(role));
    const bool shared =
        role.starts_with("weight_") && role.find("_scale") != std::string_view::npos && array.size() == 1;
    return experts_ != 0 && !shared ? array.part(expert_, experts_) : array;
}

std::optional<TensorView> LinearModule::take_if_there(std::string_view role) const {
    return has(role) ? std::optional(take(role)) : std::nullopt;
}

// [2I][H] and [H][I], or transposed [H][2I] and [I][H]. No sizes fit both. Pairs of FP4 halve the inputs' axis.
bool are_transposed(const LinearModule& gate_and_up, const LinearModule& down, const QuantizationConfig& quantization) {
    if (!gate_and_up.has("weight") || !down.has("weight")) return false;
    const TensorView first = gate_and_up.take("weight").of_rank(2, "outputs, inputs");
    const TensorView second = down.take("weight").of_rank(2, "outputs, inputs");
    const auto values_each = [&](const TensorView& weight) {
        if (weight.is_float() || weight.type() == "f8_e4m3") return 1;
        return weight.type() == "u8" && quantization.method != "quark" ? 2 : 0;
    };
    return values_each(first) != 0 && first.shape()[1] == 2 * second.shape()[0] * values_each(second);
}

LinearWeight read_linear(const LinearModule& module, const QuantizationConfig& quantization, bool transposed) {
    // These only say how the checkpoint's makers would round activations.
    for (const char* role :
         {"input_scale", "input_scale_2", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"})
        module.ignore(role);
    const std::string_view role = module.has("qweight")         ? "qweight"
                                  : module.has("weight_packed") ? "weight_packed"
                                  : module.has("blocks")        ? "blocks"
                                                                : "weight";
    const TensorView weight = module.take(role);
    if (role == "blocks") {
        weight.of_rank(3, "outputs, inputs / 32, 16").of_type({"u8"});
    } else {
        weight.of_rank(2, "outputs, inputs");
    }
    if (weight.is_float() && role == "weight") return read_floats(weight, transposed);
    if (!quantization.why_unsupported.empty())
        weight.refuse(MOEBLAS_UNSUPPORTED, "is quantized in a way that is not supported: {}",
                      quantization.why_unsupported);
    if (weight.type() == "f8_e4m3") return read_fp8(weight, take_scales(module), quantization, transposed);
    if (role == "weight" && holds_int_bytes(weight, module, quantization))
        return read_int_bytes(weight, module, quantization);
    if (role == "weight" && weight.type() == "i32" && quantization.method == "quark")
        return read_quark_int4(weight, module, quantization);
    if (role != "qweight" && (weight.type() == "u8" || weight.type() == "i8"))
        return read_nibble_pairs(module, weight, transposed);
    if (weight.type() != "i32" || role == "weight")
        weight.refuse(MOEBLAS_UNSUPPORTED, "has type {}, which is not supported", weight.type());
    if (role == "qweight" && quantization.method == "gptq") return read_gptq(weight, module, quantization);
    if (role == "qweight" && quantization.method == "awq") return read_awq(weight, module, quantization);
    if (role == "weight_packed" && quantization.method == "compressed-tensors")
        return read_pack_quantized(weight, module, quantization);
    weight.refuse(MOEBLAS_BAD_FILE, "is packed, but config.json does not say how: its quant_method is {:?}",
                  quantization.method);
}

}  // namespace moeblas::impl::safetensors
