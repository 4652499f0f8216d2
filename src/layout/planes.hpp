// Where formats and packers meet: a format splits a row into planes, and a packer orders planes for its kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "layout/layout.hpp"

namespace moeblas::impl {

// One row, each plane in natural order along K. Planes that the layout lacks are not touched.
struct Planes {
    uint8_t* codes;            // Layout::code_bytes() a value
    uint8_t* scales;           // Layout::scale_bytes() a group
    uint8_t* minimums;         // one a group
    uint16_t* super_scales;    // one f16 a superblock
    uint16_t* super_minimums;  // one f16 a superblock
};

// A format's bit order. `columns` is a whole number of its blocks; `join` undoes `split` bit for bit.
struct RowCodec {
    void (*split)(const std::byte* row, int64_t columns, const Planes& planes);
    void (*join)(const Planes& planes, int64_t columns, std::byte* row);
    int64_t block_values, block_bytes;

    constexpr int64_t bytes(int64_t columns) const { return columns / block_values * block_bytes; }
};

struct Shape {
    int64_t experts, rows, columns;
};

// A stack of matrices in host memory, in some format.
template <class Byte>
struct BasicHostTensor {
    Layout layout;
    RowCodec codec;
    Shape shape;
    Byte* data;
    int64_t row_stride, expert_stride;  // in bytes

    Byte* row(int64_t expert, int64_t index) const { return data + expert * expert_stride + index * row_stride; }
};
using HostTensor = BasicHostTensor<const std::byte>;
using MutableHostTensor = BasicHostTensor<std::byte>;

// Zeroed planes for a few rows.
class PlaneRows {
public:
    PlaneRows(const Layout& layout, int64_t rows, int64_t columns)
        : code_bytes_(columns * layout.code_bytes()),
          groups_(layout.is_float() ? 0 : columns / layout.group),
          scale_bytes_(groups_ * layout.scale_bytes()),
          superblocks_(columns / kSuperblock),
          bytes_(static_cast<size_t>(rows * (code_bytes_ + scale_bytes_ + groups_))),
          halves_(static_cast<size_t>(rows * 2 * superblocks_)) {}

    Planes operator[](int64_t row) {
        uint8_t* codes = bytes_.data() + row * (code_bytes_ + scale_bytes_ + groups_);
        uint16_t* supers = halves_.data() + row * 2 * superblocks_;
        return {codes, codes + code_bytes_, codes + code_bytes_ + scale_bytes_, supers, supers + superblocks_};
    }

private:
    int64_t code_bytes_, groups_, scale_bytes_, superblocks_;
    std::vector<uint8_t> bytes_;
    std::vector<uint16_t> halves_;
};

}  // namespace moeblas::impl
