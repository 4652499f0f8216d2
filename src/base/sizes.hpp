// Arithmetic on sizes. It has no dependencies, so that device code can include it.
#pragma once

#include <cstdint>

namespace moeblas::impl {

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
    return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
    return static_cast<T>(ceil_div(value, multiple) * multiple);
}

}  // namespace moeblas::impl
