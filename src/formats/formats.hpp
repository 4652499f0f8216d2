// The weight types: how a file stores each, and which layout it has once its bits are in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "layout/planes.hpp"
#include "moeblas/core.h"

namespace moeblas::impl {

struct Format {
    moeblas_type type;
    const char* name;
    int64_t block_values, block_bytes;
    Layout layout;
    RowCodec codec;
    // The oracle's reading of a row. It is written apart from the codec, so that each checks the other.
    void (*decode)(const std::byte* row, int64_t columns, float* values);

    int64_t row_bytes(int64_t columns) const { return codec.bytes(columns); }
    // A row may end inside a group of 128, unless that is one of GGUF's blocks.
    int64_t columns_multiple() const { return layout.group == 128 && type != MOEBLAS_Q1_0 ? 32 : block_values; }
};

std::span<const Format> formats();
// Null if there is no such weight type.
const Format* find_format(moeblas_type type);
const Format* find_format(std::string_view name);
// For messages: "f32, f16, ...".
std::string format_names();

}  // namespace moeblas::impl
