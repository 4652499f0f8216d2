#include "checkpoint/safetensors/quantization.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "checkpoint/limits.hpp"

namespace moeblas::impl::safetensors {
namespace {

std::string lower_case(std::string_view text) {
    std::string lower;
    for (const unsigned char letter : text.substr(0, 64)) lower += static_cast<char>(std::tolower(letter));
    return lower;
}

template <class T>
void add_choice(std::vector<T>& choices, std::type_identity_t<T> value) {
    if (std::ranges::count(choices, value) == 0) choices.push_back(value);
    if (choices.size() > kMaxGroupSizes)
        fail(MOEBLAS_UNSUPPORTED, "it has over {} group sizes or widths", kMaxGroupSizes);
}

// `key` is that of a list of two numbers, or of nothing.
void add_block(const Config& config, std::string_view key, QuantizationConfig& to) {
    const std::optional<int64_t> rows = config.integer(fmt::format("{}.0", key));
    if (!rows) return;
    const int64_t columns = config.integer(fmt::format("{}.1", key)).value_or(0);
    if (*rows < 1 || columns < 1) fail(MOEBLAS_UNSUPPORTED, "its blocks are {} by {}", *rows, columns);
    add_choice(to.blocks, {*rows, columns});
}

// GPTQModel's and AutoRound's settings for the modules that match a pattern.
void read_overrides(const Config& config, const std::string& section, QuantizationConfig& to) {
    for (const std::string_view key : config.under(section)) {
        if (key.ends_with(".bits")) add_choice(to.bits, *config.integer(key));
        if (key.ends_with(".group_size")) add_choice(to.groups, *config.integer(key));
        if (key.ends_with(".group_size") && config.integer(key) < 0) to.act_order = false;
        if (key.ends_with(".desc_act") && config.integer(key) == 0) to.act_order = false;
        if (key.ends_with(".sym")) (config.integer(key) == 0 ? to.symmetric : to.asymmetric) = false;
    }
}

// AutoRound writes the tensors of GPTQ, in either format, or those of AWQ.
void read_auto_round(const Config& config, const std::string& prefix, QuantizationConfig& to) {
    const std::string type = lower_case(config.text(prefix + "data_type").value_or("int"));
    if (type != "int") fail(MOEBLAS_UNSUPPORTED, "its data_type is {:?}, not int", type);
    const std::string packing = lower_case(config.text(prefix + "packing_format").value_or("auto_round:auto_gptq"));
    to.zeros_less_one = packing == "auto_round:auto_gptq" || packing == "auto_round:gptq";
    if (packing == "auto_round:auto_awq" || packing == "auto_round:awq") {
        to.method = "awq";
    } else if (to.zeros_less_one || packing == "auto_round" || packing == "auto_round:gptqmodel") {
        to.method = "gptq";
    } else {
        fail(MOEBLAS_UNSUPPORTED, "its packing_format is {:?}, which is neither GPTQ's nor AWQ's", packing);
    }
    to.symmetric = to.method == "gptq" && config.integer(prefix + "sym").value_or(0) != 0;
    read_overrides(config, prefix + "extra_config.", to);
}

// compressed-tensors may treat groups of layers differently. ModelOpt describes its layers in the same way.
void read_config_groups(const Config& config, const std::string& prefix, QuantizationConfig& to) {
    std::vector<int64_t> bits;
    std::vector<int64_t> symmetric;
    size_t reordered = 0;
    for (const std::string_view key : config.under(prefix + "config_groups.")) {
        const size_t start = key.rfind(".weights.");
        if (start == std::string_view::npos) continue;
        const auto is = [&](std::string_view field) { return key.substr(start + std::strlen(".weights.")) == field; };
        const auto value = [&] { return config.integer(key).value_or(0); };
        if (is("num_bits")) bits.push_back(value());
        if (is("symmetric")) symmetric.push_back(value());
        if (is("actorder") && std::holds_alternative<std::string_view>(*config.find(key)) &&
            config.text(key) == "group")
            ++reordered;
        if (is("group_size")) add_choice(to.groups, value());
        if (is("block_structure.0")) add_block(config, key.substr(0, key.rfind('.')), to);
    }
    if (!bits.empty()) to.bits.clear();
    for (const int64_t width : bits) add_choice(to.bits, width);
    to.asymmetric = !symmetric.empty() && std::ranges::count(symmetric, 0) == std::ssize(symmetric);
    to.symmetric = !symmetric.empty() && std::ranges::count(symmetric, 0) == 0;
    to.act_order = reordered > 0 && reordered == bits.size();
    to.groups.push_back(-1);
}

void read_modelopt(const Config& config, const std::string& prefix, QuantizationConfig& to) {
    for (const std::string_view key : config.under(prefix)) {
        if (key.ends_with(".group_size") && key.find(".config_groups.") == std::string_view::npos)
            add_choice(to.groups, *config.integer(key));
    }
    read_config_groups(config, prefix, to);
}

// Quark has an object for each kind of weight, or a list of them for weights that are quantized twice.
void read_quark_weights(const Config& config, const std::string& start, QuantizationConfig& to) {
    const auto one_of = [&](const char* key, std::initializer_list<std::string_view> known) {
        std::string value = lower_case(config.text(start + key).value_or(*known.begin()));
        if (std::ranges::count(known, value) == 0)
            fail(MOEBLAS_UNSUPPORTED, "its weights' {} is {:?}, not one of {}", key, value, fmt::join(known, ", "));
        return value;
    };
    one_of("dtype", {"int4", "uint4", "int8", "uint8", "fp8_e4m3", "fp4", "float16", "bfloat16"});
    one_of("scale_format", {"float32", "e8m0", "e4m3"});
    const std::string scheme = one_of("qscheme", {"per_tensor", "per_channel", "per_group", "per_block"});
    const int64_t axis = config.integer(start + "ch_axis").value_or(scheme == "per_group" ? 1 : 0);
    if ((scheme == "per_channel" && axis != 0 && axis != -2) || (scheme == "per_group" && axis != 1 && axis != -1))
        fail(MOEBLAS_UNSUPPORTED, "its {} scales have the ch_axis {}", scheme, axis);
    if (scheme == "per_group") add_choice(to.groups, config.integer(start + "group_size").value_or(-1));
    if (scheme == "per_block") add_block(config, start + "block_size", to);
}

void read_quark(const Config& config, const std::string& prefix, QuantizationConfig& to) {
    bool unsigned_nibbles = false;
    to.symmetric = true;
    for (const std::string_view key : config.under(prefix)) {
        if (key.starts_with(prefix + "algo_config.") && key.ends_with(".name") &&
            (config.text(key) == "rotation" || config.text(key) == "quarot"))
            fail(MOEBLAS_UNSUPPORTED, "its algo_config rotates weights or activations");
        if (!key.ends_with(".weight.dtype") && !key.ends_with(".weight.0.dtype") && !key.ends_with(".weight.1.dtype"))
            continue;
        const std::string start(key.substr(0, key.rfind('.') + 1));
        read_quark_weights(config, start, to);
        to.signed_nibbles = to.signed_nibbles || config.text(key) == "int4";
        unsigned_nibbles = unsigned_nibbles || config.text(key) == "uint4";
        if (config.text(key)->starts_with("uint") || config.integer(start + "symmetric") == 0) to.symmetric = false;
    }
    if (to.signed_nibbles && unsigned_nibbles)
        fail(MOEBLAS_UNSUPPORTED, "it has both int4 and uint4 weights, whose tensors look alike");
    const std::string packing = lower_case(config.text(prefix + "export.pack_method").value_or("reorder"));
    if (packing != "reorder" && packing != "order")
        fail(MOEBLAS_UNSUPPORTED, "its pack_method is {:?}, not reorder or order", packing);
    to.even_nibbles_first = packing == "reorder";
    to.groups.push_back(-1);
}

}  // namespace

std::string quantization_prefix(const Config& config) {
    for (const char* prefix : {"quantization_config.", "text_config.quantization_config."}) {
        if (config.any_starts_with(prefix)) return prefix;
    }
    return "compression_config.";
}

QuantizationConfig::QuantizationConfig(const Config& config) {
    try {
        read(config);
    } catch (const Error& error) {
        why_unsupported = error.what();
    }
}

void QuantizationConfig::read(const Config& config) {
    const std::string prefix = quantization_prefix(config);
    const auto text = [&](const char* key, std::string_view otherwise) {
        return lower_case(config.text(prefix + key).value_or(otherwise));
    };
    const auto integer = [&](const char* key, int64_t otherwise) {
        return config.integer(prefix + key).value_or(otherwise);
    };
    method = text("quant_method", "");
    add_block(config, prefix + "weight_block_size", *this);
    if (method == "gptq" || method == "awq" || method == "auto-round") {
        bits = {integer("bits", integer("w_bit", 4))};
        groups = {integer("group_size", integer("q_group_size", 128))};
    }
    if (method == "gptq") {
        const std::string format = text("checkpoint_format", text("format", "gptq"));
        if (format != "gptq" && format != "gptq_v2")
            why_unsupported = fmt::format("its format is {:?}, not gptq or gptq_v2", format);
        if (integer("is_marlin_format", 0) != 0) why_unsupported = "it is in Marlin's order";
        symmetric = integer("sym", 0) != 0;
        asymmetric = integer("sym", 1) == 0;
        act_order = integer("desc_act", 0) != 0 && integer("static_groups", 0) == 0 && groups[0] > 0;
        zeros_less_one = format == "gptq";
        read_overrides(config, prefix + "dynamic.", *this);
        for (const std::string_view key : config.under(prefix + "meta.quantizer"))
            zeros_borrow = zeros_borrow || config.text(key).value_or("").starts_with("gptqmodel");
    } else if (method == "awq") {
        const std::string version = text("version", text("format", "gemm"));
        if (version != "gemm") why_unsupported = fmt::format("its version is {:?}, not gemm", version);
    } else if (method == "auto-round") {
        read_auto_round(config, prefix, *this);
    } else if (method == "compressed-tensors") {
        read_config_groups(config, prefix, *this);
    } else if (method.starts_with("modelopt")) {
        method = "modelopt";
        read_modelopt(config, prefix, *this);
    } else if (method == "quark") {
        read_quark(config, prefix, *this);
    } else if (!method.empty() && method != "fp8" && method != "fbgemm_fp8" && method != "mxfp4" && method != "mxfp8") {
        why_unsupported = fmt::format(
            "its quant_method is {:?}, not fp8, gptq, awq, auto-round, compressed-tensors, modelopt, quark, mxfp4 or "
            "mxfp8",
            method);
    }
    if (blocks.empty()) blocks = {{128, 128}};
}

}  // namespace moeblas::impl::safetensors
