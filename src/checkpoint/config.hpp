#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/keys.hpp"

namespace moeblas::impl::safetensors {

// config.json, with nested keys joined by dots: "quantization_config.bits", "swiglu_limits.3". A null is missing.
class Config : public Keys {
public:
    using Value = std::variant<double, std::string>;

    // Empty if the folder has none.
    explicit Config(const std::string& folder);

    std::optional<int64_t> integer(std::string_view key) const override;
    std::optional<double> number(std::string_view key) const override;
    std::optional<std::string_view> text(std::string_view key) const override;
    std::optional<double> of_layer(std::string_view key, int64_t layer) const override;

    bool any_starts_with(std::string_view start) const;
    // The keys that start so, in order.
    std::vector<std::string_view> under(std::string_view start) const;

    std::map<std::string, Value, std::less<>> values;
    std::vector<std::string> files;  // that it was read from
};

}  // namespace moeblas::impl::safetensors
