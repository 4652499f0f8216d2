// JSON as a stream of values. No tree is built, so memory goes only to what a reader keeps.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace moeblas::impl {

struct JsonValue {
    enum Kind : uint8_t { kNull, kNumber, kString, kArray, kObject };

    Kind kind;
    double number = 0;  // true is 1
    std::string_view text{};
};

// The keys that lead to a value, outermost first. An array's keys are "0", "1" and so on.
using JsonKeys = std::span<const std::string>;

// Visits all that is inside the object that `text` must be; an array or object comes before its contents. Python's NaN
// and Infinity, which JSON lacks, are strings. `path` is for messages.
void read_json(const std::string& path, std::string_view text,
               const std::function<void(JsonKeys, const JsonValue&)>& visit);

}  // namespace moeblas::impl
