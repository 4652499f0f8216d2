#include "checkpoint/safetensors/config.hpp"

#include "checkpoint/limits.hpp"
#include "checkpoint/safetensors/json.hpp"
#include "os/files.hpp"

namespace moeblas::impl::safetensors {

void Config::add_file(const std::string& path, std::string_view prefix) {
    files_.push_back(path);
    uint64_t values = 0;
    // A value's key repeats those of all that hold it, so keys can take far more than the file does.
    uint64_t key_bytes = 0;
    read_json(path, MappedFile(path).bytes(), [&](JsonKeys keys, const JsonValue& value) {
        if (++values > kMaxConfigValues) refuse_file(path, "is past the limit of {} values", kMaxConfigValues);
        std::string key(prefix);
        for (const std::string& part : keys) {
            if (key.size() + part.size() > kMaxConfigKeyBytes) return;
            key.append(part).push_back('.');
        }
        key.pop_back();
        key_bytes += key.size();
        if (key_bytes > kMaxJsonBytes) refuse_file(path, "is past the limit of {} bytes of dotted keys", kMaxJsonBytes);
        // As in Python, the last of two counts. A slash is the character after a dot.
        if (values_.erase(key) != 0) values_.erase(values_.lower_bound(key + "."), values_.lower_bound(key + "/"));
        values_[key] =
            std::holds_alternative<std::string_view>(value) ? Value(texts_.emplace_back(text_of(value))) : value;
        if (keys.size() == 1) return;
        key.resize(key.size() - keys.back().size() - 1);
        if (List* list = std::get_if<List>(&values_[key])) ++list->length;
    });
}

Config::Config(const std::string& folder) {
    const std::string start = folder.ends_with('/') ? folder : folder + "/";
    if (is_there(start + "config.json")) add_file(start + "config.json", "");
    // Older versions of these tools keep their settings in a file of their own.
    for (const auto& [name, method] : {std::pair{"quantize_config.json", "gptq"},
                                       {"quant_config.json", "awq"},
                                       {"hf_quant_config.json", "modelopt"}}) {
        if (any_starts_with("quantization_config.") || !is_there(start + name)) continue;
        add_file(start + name, "quantization_config.");
        if (!text("quantization_config.quant_method")) values_["quantization_config.quant_method"] = method;
    }
}

std::optional<Keys::Value> Config::find(std::string_view key) const {
    const auto found = values_.find(key);
    return found != values_.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<Keys::Value> Config::elements(std::string_view key, int64_t count) const {
    std::vector<Value> all(count);
    for (int64_t index = 0; index < count; ++index)
        all[index] = find(fmt::format("{}.{}", key, index)).value_or(Null{});
    return all;
}

bool Config::any_starts_with(std::string_view start) const {
    const auto found = values_.lower_bound(start);
    return found != values_.end() && found->first.starts_with(start);
}

std::vector<std::string_view> Config::under(std::string_view start) const {
    std::vector<std::string_view> keys;
    for (auto at = values_.lower_bound(start); at != values_.end() && at->first.starts_with(start); ++at) {
        if (std::holds_alternative<double>(at->second) || std::holds_alternative<std::string_view>(at->second))
            keys.emplace_back(at->first);
    }
    return keys;
}

}  // namespace moeblas::impl::safetensors
