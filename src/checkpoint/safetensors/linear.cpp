#include "checkpoint/safetensors/linear.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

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

// A scale for each block, for each row, or for the whole. Transposed weights have transposed scales.
LinearWeight read_fp8(const TensorView& weight, const TensorView& scales, const QuantizationConfig& quantization,
                      bool transposed) {
    const Format* format = find_format(MOEBLAS_FP8);
    const int64_t rows = weight.shape()[transposed ? 1 : 0];
    const int64_t columns = weight.shape()[transposed ? 0 : 1];
    int64_t height = quantization.block_rows;
    int64_t width = quantization.block_columns;
    scales.of_type({"f32", "f16", "bf16", "f8_e8m0"});
    std::array blocks{ceil_div(rows, height), ceil_div(columns, width)};
    if (transposed) std::swap(blocks[0], blocks[1]);
    if (scales.has_shape({blocks[0], blocks[1]})) {
        if (width < columns && width % format->block_values != 0)
            scales.refuse(MOEBLAS_UNSUPPORTED, "has a scale for every {} columns, which is no multiple of 128", width);
    } else if (scales.has_shape({rows}) || scales.size() == 1) {
        height = scales.size() == 1 ? rows : 1;
        width = columns;
    } else {
        scales.refuse_shape(fmt::format("{}, {}", blocks[0], blocks[1]));
    }
    const auto convert = [=] {
        return RowConverter{[=, values = scales.floats()](int64_t row, std::byte* to) {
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

// MXFP4 and NVFP4: E2M1 codes with the even one in the low nibble, and a scale byte for each group.
LinearWeight read_fp4(const TensorView& codes, const TensorView& scales, moeblas_type type,
                      std::function<float()> tensor_scale) {
    const Format* format = find_format(type);
    const int64_t rows = codes.shape()[0];
    const int64_t columns = codes.size() / rows * 2;
    if (columns % format->layout.group != 0)
        codes.refuse(MOEBLAS_BAD_FILE, "has rows of {} values, which end inside a group", columns);
    const int64_t groups = columns / format->layout.group;
    scales.of_shape({rows, groups});
    const auto convert = [=, tensor_scale = std::move(tensor_scale)] {
        // GGUF's blocks have no NaN and no negative scale, and would take these bytes for something else.
        const uint8_t first_odd = type == MOEBLAS_MXFP4 ? 0xff : 0x7f;
        for (int64_t at = 0; at < rows * groups; ++at) {
            if (scales.at<uint8_t>(at) >= first_odd)
                scales.refuse(MOEBLAS_BAD_FILE, "has a scale that is NaN or negative in row {}, group {}", at / groups,
                              at % groups);
        }
        PlaneRows scratch(format->layout, 1, round_up(columns, format->block_values));
        const auto write_row = [=](int64_t row, std::byte* to) mutable {
            const Planes planes = scratch[0];
            const auto* __restrict pairs = reinterpret_cast<const uint8_t*>(codes.data()) + row * columns / 2;
            for (int64_t j = 0, count = columns / 2; j < count; ++j) {
                planes.codes[2 * j] = pairs[j] & 15;
                planes.codes[2 * j + 1] = pairs[j] >> 4;
            }
            std::memcpy(planes.scales, scales.data() + row * groups, groups);
            format->codec.join(planes, columns, to);
        };
        return RowConverter{write_row, tensor_scale()};
    };
    return {codes, format, rows, columns, convert};
}

LinearWeight read_nibble_pairs(const LinearModule& module, const TensorView& codes) {
    const TensorView scales = take_scales(module);
    if (scales.type() == "u8" || scales.type() == "f8_e8m0")
        return read_fp4(codes, scales, MOEBLAS_MXFP4, [] { return 1.0F; });
    if (scales.type() != "f8_e4m3") {
        codes.refuse(MOEBLAS_UNSUPPORTED,
                     "is {} with {} scales: 8-bit integers are not supported in this dialect, and FP4 has 8-bit scales",
                     codes.type(), scales.type());
    }
    const bool divides = module.has("weight_packed");
    const TensorView whole = module.take(divides ? "weight_global_scale" : "weight_scale_2").of_shape({}).of_floats();
    return read_fp4(codes, scales, MOEBLAS_NVFP4, [=] { return divides ? 1 / whole.floats()[0] : whole.floats()[0]; });
}

}  // namespace

std::string LinearModule::name(std::string_view role) const {
    std::string dotted = fmt::format("{}.{}", stem_, role);
    if (tensors_->contains(dotted) || !(tensors_->contains(stem_) || tensors_->contains(stem_ + "_blocks")))
        return dotted;
    if (role.starts_with("weight")) return stem_ + std::string(role.substr(std::string_view("weight").size()));
    return fmt::format("{}_{}", stem_, role);
}

TensorView LinearModule::take(std::string_view role) const {
    const TensorView array = tensors_->take(name(role));
    return experts_ != 0 ? array.part(expert_, experts_) : array;
}

std::optional<TensorView> LinearModule::take_if_there(std::string_view role) const {
    return has(role) ? std::optional(take(role)) : std::nullopt;
}

LinearWeight read_linear(const LinearModule& module, const QuantizationConfig& quantization, bool transposed) {
    // These only say how the checkpoint's makers would round activations.
    for (const char* role : {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"})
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
    if (role == "weight" && weight.type() == "i8" && quantization.method == "compressed-tensors")
        return read_int_quantized(weight, module, quantization);
    if (role != "qweight" && (weight.type() == "u8" || weight.type() == "i8")) return read_nibble_pairs(module, weight);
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
