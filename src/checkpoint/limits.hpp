// What a model's files may hold: far more than any real model's do. docs/guide/models.md lists these.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace moeblas::impl {

inline constexpr uint64_t kMaxFiles = 1 << 12;
inline constexpr uint64_t kMaxLayers = 1 << 12;
inline constexpr uint64_t kMaxTensors = 1 << 20;
inline constexpr uint64_t kMaxAxes = 8;
inline constexpr uint64_t kMaxValues = uint64_t{1} << 48;  // of a tensor
inline constexpr uint64_t kMaxNameBytes = 1 << 12;
inline constexpr int64_t kMaxArrayLength = 1 << 22;  // of those that a caller reads

inline constexpr uint64_t kMaxGgufHeaderBytes = 1 << 28;
inline constexpr uint64_t kMaxGgufKeys = 1 << 16;
inline constexpr int kMaxGgufArrayDepth = 8;
inline constexpr int64_t kMaxAlignment = 1 << 30;

inline constexpr uint64_t kMaxJsonBytes = 100'000'000;
inline constexpr uint64_t kMaxJsonDepth = 32;
inline constexpr uint64_t kMaxConfigValues = 1 << 20;
inline constexpr uint64_t kMaxConfigKeyBytes = 512;
inline constexpr uint64_t kMaxGroupSizes = 64;

// An axis of 0 counts as 1, so that no product of some of the axes can overflow either.
inline bool is_within_limit(std::span<const int64_t> shape) {
    uint64_t values = 1;
    for (const uint64_t length : shape) {
        if (length > kMaxValues / values) return false;
        values *= std::max<uint64_t>(length, 1);
    }
    return true;
}

}  // namespace moeblas::impl
