// JSON as a stream of values. No tree is built, so memory goes only to what a reader keeps.
#pragma once

#include <functional>
#include <span>

#include "checkpoint/keys.hpp"

namespace moeblas::impl {

using JsonValue = Keys::Value;  // a List has no length yet when it is visited

// "" for a value of another kind.
inline std::string_view text_of(const JsonValue& value) {
    return std::holds_alternative<std::string_view>(value) ? std::get<std::string_view>(value) : "";
}

// The keys that lead to a value, outermost first. An array's keys are "0", "1" and so on.
using JsonKeys = std::span<const std::string>;

// Visits all that is inside the object that `text` must be; an array or object comes before its contents. Python's NaN
// and Infinity, which JSON lacks, are strings. `path` is for messages.
void read_json(const std::string& path, std::string_view text,
               const std::function<void(JsonKeys, const JsonValue&)>& visit);

}  // namespace moeblas::impl
