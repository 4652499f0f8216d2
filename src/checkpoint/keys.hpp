// What a model says about itself: GGUF's metadata, or config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace moeblas::impl {

class Keys {
public:
    struct Null {};
    struct Object {};
    struct List {
        int64_t length = 0;
    };
    using Value = std::variant<Null, double, std::string_view, List, Object>;  // true is 1

    virtual ~Keys() = default;

    virtual std::optional<Value> find(std::string_view key) const = 0;
    // Of a key whose value is a List of at least `count`.
    virtual std::vector<Value> elements(std::string_view key, int64_t count) const = 0;

    // Each of these gives nothing for a key that is missing or null, and fails for a value of another kind.
    std::optional<int64_t> integer(std::string_view key) const;
    std::optional<double> number(std::string_view key) const;
    std::optional<std::string_view> text(std::string_view key) const;
    // Of a list with a number for each layer, or the one number that they all have.
    std::optional<double> of_layer(std::string_view key, int64_t layer) const;

    int32_t count_up_to(std::string_view key, int64_t most, int32_t otherwise = 0) const;
    void require_agreement(std::string_view key, int64_t from_tensors) const;
};

float finite_number(std::string_view key, double value, double least);

}  // namespace moeblas::impl
