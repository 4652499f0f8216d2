#include "checkpoint/config.hpp"

#include <cmath>

#include "checkpoint/json.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/mapped_file.hpp"

namespace moeblas::impl::safetensors {
namespace {

void add_file(const std::string& path, std::string_view prefix, Config& config) {
    config.files.push_back(path);
    uint64_t values = 0;
    // A value's key repeats those of all that hold it, so keys can take far more than the file does.
    uint64_t key_bytes = 0;
    read_json(path, MappedFile(path).bytes(), [&](JsonKeys keys, const JsonValue& value) {
        if (++values > kMostConfigValues) refuse_file(path, "is past the limit of {} values", kMostConfigValues);
        std::string key(prefix);
        for (const std::string& part : keys) {
            if (key.size() + part.size() > kLongestConfigKey) return;
            key.append(part).push_back('.');
        }
        key.pop_back();
        key_bytes += key.size();
        if (key_bytes > kLargestJson) refuse_file(path, "is past the limit of {} bytes of dotted keys", kLargestJson);
        config.values.erase(key);  // as in Python, the last of two counts
        if (value.kind == JsonValue::kNumber) config.values.emplace(key, value.number);
        if (value.kind == JsonValue::kString) config.values.emplace(key, std::string(value.text));
    });
}

}  // namespace

Config::Config(const std::string& folder) {
    const std::string start = folder.ends_with('/') ? folder : folder + "/";
    if (is_there(start + "config.json")) add_file(start + "config.json", "", *this);
    // Older GPTQ and AWQ tools keep their settings in a file of their own.
    for (const auto& [name, method] : {std::pair{"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}}) {
        if (any_starts_with("quantization_config.") || !is_there(start + name)) continue;
        add_file(start + name, "quantization_config.", *this);
        values.emplace("quantization_config.quant_method", method);
    }
}

std::optional<double> Config::number(std::string_view key) const {
    const auto found = values.find(key);
    if (found == values.end() && !any_starts_with(std::string(key) + ".")) return {};
    if (found == values.end() || !std::holds_alternative<double>(found->second))
        fail(MOEBLAS_BAD_FILE, "{:?} in config.json must be a number", key);
    return std::get<double>(found->second);
}

std::optional<int64_t> Config::integer(std::string_view key) const {
    const std::optional<double> value = number(key);
    if (!value) return {};
    if (std::abs(*value) > 0x1p53 || *value != std::floor(*value))
        fail(MOEBLAS_BAD_FILE, "{:?} in config.json must be an integer, but is {}", key, *value);
    return static_cast<int64_t>(*value);
}

std::optional<std::string_view> Config::text(std::string_view key) const {
    const auto found = values.find(key);
    if (found == values.end()) return {};
    if (!std::holds_alternative<std::string>(found->second))
        fail(MOEBLAS_BAD_FILE, "{:?} in config.json must be a string", key);
    return std::get<std::string>(found->second);
}

std::optional<double> Config::of_layer(std::string_view key, int64_t layer) const {
    return values.contains(key) ? number(key) : number(fmt::format("{}.{}", key, layer));
}

bool Config::any_starts_with(std::string_view start) const {
    const auto found = values.lower_bound(start);
    return found != values.end() && found->first.starts_with(start);
}

std::vector<std::string_view> Config::under(std::string_view start) const {
    std::vector<std::string_view> keys;
    for (auto at = values.lower_bound(start); at != values.end() && at->first.starts_with(start); ++at)
        keys.emplace_back(at->first);
    return keys;
}

}  // namespace moeblas::impl::safetensors
