// The shapes that `moeblas bench` knows by name: experts, experts a token, hidden size and width; or N and K.
// bench/shapes.py reads the rows of this table too.
#pragma once

#include <array>
#include <string_view>
#include <utility>

namespace moeblas::cli {

inline constexpr auto kNamedShapes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"qwen3-30b-a3b", "128/8/2048/768"},
    {"gpt-oss-20b", "32/4/2880/2880"},
    {"mixtral-8x7b", "8/2/4096/14336"},
    {"deepseek-v3", "256/8/7168/2048"},
    {"dense", "14336/4096"},
});

}  // namespace moeblas::cli
