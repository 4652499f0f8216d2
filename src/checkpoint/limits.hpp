// What a model's files may hold: far more than any real model's do. docs/models.md lists these.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace moeblas::impl {

inline constexpr uint64_t kMostFiles = 1 << 12;
inline constexpr uint64_t kMostLayers = 1 << 12;
inline constexpr uint64_t kMostTensors = 1 << 20;
inline constexpr uint64_t kMostAxes = 8;
inline constexpr uint64_t kMostValues = uint64_t{1} << 48;  // of a tensor
inline constexpr uint64_t kLongestName = 1 << 12;
inline constexpr int64_t kLongestArray = 1 << 22;  // of those that a caller reads

inline constexpr uint64_t kLargestGgufHeader = 1 << 28;
inline constexpr uint64_t kMostGgufKeys = 1 << 16;
inline constexpr int kDeepestGgufArray = 8;
inline constexpr int64_t kLargestAlignment = 1 << 30;

inline constexpr uint64_t kLargestJson = 100'000'000;
inline constexpr uint64_t kDeepestJson = 32;
inline constexpr uint64_t kMostConfigValues = 1 << 20;
inline constexpr uint64_t kLongestConfigKey = 512;
inline constexpr uint64_t kMostGroupSizes = 64;

// An axis of 0 counts as 1, so that no product of some of the axes can overflow either.
inline bool is_within_limit(std::span<const int64_t> shape) {
    uint64_t values = 1;
    for (const uint64_t length : shape) {
        if (length > kMostValues / values) return false;
        values *= std::max<uint64_t>(length, 1);
    }
    return true;
}

}  // namespace moeblas::impl
