#include "formats/nibble_planes.hpp"

#include <algorithm>
#include <cstring>

#include "os/parallel.hpp"

namespace moeblas::impl {
namespace {

constexpr int64_t kBlockValues = 32, kBlockBytes = 18;
constexpr uint64_t kLowNibbles = 0x0f0f0f0f0f0f0f0f;

// Between the low nibbles of eight bytes and one word.
uint32_t gather(uint64_t bytes) {
    bytes = (bytes | bytes >> 4) & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffff;
    return static_cast<uint32_t>(bytes | bytes >> 16);
}

uint64_t spread(uint64_t word) {
    word = (word | word << 16) & 0x0000ffff0000ffff;
    word = (word | word << 8) & 0x00ff00ff00ff00ff;
    return (word | word << 4) & kLowNibbles;
}

// Calls visit(expert, row, block, the index of its scale, that of its first word). A band of rows fills whole cache
// lines of the planes.
template <class Visit>
void for_each_block(const Shape& shape, const Visit& visit) {
    constexpr int64_t kBand = 32;
    const int64_t bands = ceil_div(shape.rows, kBand);
    const int64_t blocks = shape.columns / kBlockValues;
    const bool large = shape.experts * shape.rows * blocks > (1 << 16);
    for_each_index(shape.experts * bands, large ? 0 : 1, [&](int64_t index) {
        const int64_t expert = index / bands;
        const int64_t first = index % bands * kBand;
        for (int64_t block = 0; block < blocks; ++block) {
            const int64_t line = (expert * blocks + block) * shape.rows;
            for (int64_t row = first; row < std::min(first + kBand, shape.rows); ++row)
                visit(expert, row, block, line + row, 4 * line + row);
        }
    });
}

}  // namespace

void to_nibble_planes(const HostTensor& tensor, uint16_t* scales, uint32_t* codes) {
    for_each_block(tensor.shape, [&](int64_t expert, int64_t row, int64_t block, int64_t scale, int64_t word) {
        const std::byte* from = tensor.row(expert, row) + block * kBlockBytes;
        uint64_t halves[2];
        std::memcpy(scales + scale, from, 2);
        std::memcpy(halves, from + 2, sizeof(halves));
        for (int i = 0; i < 4; ++i)
            codes[word + i * tensor.shape.rows] = gather(halves[i % 2] >> i / 2 * 4 & kLowNibbles);
    });
}

void from_nibble_planes(const Shape& shape, const uint16_t* scales, const uint32_t* codes, std::byte* blocks) {
    for_each_block(shape, [&](int64_t expert, int64_t row, int64_t block, int64_t scale, int64_t word) {
        std::byte* to = blocks + ((expert * shape.rows + row) * (shape.columns / kBlockValues) + block) * kBlockBytes;
        uint64_t halves[2] = {};
        for (int i = 0; i < 4; ++i) halves[i % 2] |= spread(codes[word + i * shape.rows]) << i / 2 * 4;
        std::memcpy(to, scales + scale, 2);
        std::memcpy(to + 2, halves, sizeof(halves));
    });
}

}  // namespace moeblas::impl
