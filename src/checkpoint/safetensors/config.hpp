#pragma once

#include <deque>
#include <map>

#include "checkpoint/keys.hpp"

namespace moeblas::impl::safetensors {

// config.json, with nested keys joined by dots: "quantization_config.bits", "swiglu_limits.3".
class Config : public Keys {
public:
    // Empty if the folder has none.
    explicit Config(const std::string& folder);
    Config(const Config&) = delete;
    Config& operator=(const Config&) = delete;

    std::optional<Value> find(std::string_view key) const override;
    std::vector<Value> elements(std::string_view key, int64_t count) const override;

    bool any_starts_with(std::string_view start) const;
    // The keys of numbers and strings that start so, in order.
    std::vector<std::string_view> under(std::string_view start) const;
    // That it was read from.
    const std::vector<std::string>& files() const { return files_; }

private:
    void add_file(const std::string& path, std::string_view prefix);

    std::map<std::string, Value, std::less<>> values_;
    std::deque<std::string> texts_;  // that the values point into
    std::vector<std::string> files_;
};

}  // namespace moeblas::impl::safetensors
