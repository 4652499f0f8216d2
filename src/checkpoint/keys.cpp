#include "checkpoint/keys.hpp"

#include <cmath>
#include <limits>

#include "base/error.hpp"

namespace moeblas::impl {
namespace {

template <class T>
std::optional<T> of_kind(const std::optional<Keys::Value>& value, std::string_view key, const char* kind) {
    if (!value || std::holds_alternative<Keys::Null>(*value)) return {};
    if (!std::holds_alternative<T>(*value)) fail(MOEBLAS_BAD_FILE, "key {:?} must be {}", key, kind);
    return std::get<T>(*value);
}

}  // namespace

std::optional<double> Keys::number(std::string_view key) const { return of_kind<double>(find(key), key, "a number"); }

std::optional<std::string_view> Keys::text(std::string_view key) const {
    return of_kind<std::string_view>(find(key), key, "a string");
}

std::optional<int64_t> Keys::integer(std::string_view key) const {
    const std::optional<double> value = number(key);
    if (!value) return {};
    if (std::abs(*value) > 0x1p53 || *value != std::floor(*value))
        fail(MOEBLAS_BAD_FILE, "key {:?} must be an integer below 2^53, but is {}", key, *value);
    return static_cast<int64_t>(*value);
}

std::optional<double> Keys::of_layer(std::string_view key, int64_t layer) const {
    std::optional<Value> value = find(key);
    if (value && std::holds_alternative<List>(*value) && layer < std::get<List>(*value).length)
        value = elements(key, layer + 1).back();
    return of_kind<double>(value, key, "a number, or an array with a number for each layer");
}

int32_t Keys::count_up_to(std::string_view key, int64_t most, int32_t otherwise) const {
    const std::optional<int64_t> stated = integer(key);
    if (!stated && otherwise == 0) fail(MOEBLAS_BAD_FILE, "key {} is missing", key);
    const int64_t count = stated.value_or(otherwise);
    if (count < 1 || count > most) fail(MOEBLAS_BAD_FILE, "{} is {}, where 1 to {} was expected", key, count, most);
    return static_cast<int32_t>(count);
}

void Keys::require_agreement(std::string_view key, int64_t from_tensors) const {
    if (const int64_t stated = integer(key).value_or(from_tensors); stated != from_tensors)
        fail(MOEBLAS_BAD_FILE, "{} is {}, but the experts' tensors have {}", key, stated, from_tensors);
}

float finite_number(std::string_view key, double value, double least) {
    if (!(value >= least && value <= std::numeric_limits<float>::max())) fail(MOEBLAS_BAD_FILE, "{} is {}", key, value);
    return static_cast<float>(value);
}

}  // namespace moeblas::impl
