// NumPy's .npy files.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moeblas::cli {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// In C order.
template <class T>
struct NpyArray {
    std::vector<int64_t> shape;
    std::vector<T> values;
};

// From f16, f32 or f64, in either byte order and either axis order.
NpyArray<float> read_npy_floats(const std::string& path);
// From any integer type. A value that int32_t cannot hold becomes -1.
NpyArray<int32_t> read_npy_ids(const std::string& path);
// What precedes the values in a file of f32 in C order.
std::string npy_float_header(const std::vector<int64_t>& shape);

}  // namespace moeblas::cli
