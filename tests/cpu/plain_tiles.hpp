// AMX on any processor: plain C++ stands in for its instructions.
#pragma once

#include <stdexcept>

#include "base/small_floats.hpp"
#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

// Follows Intel's manual, and throws where the processor would fault.
struct PlainTiles {
    static inline TileConfig config{};
    static inline std::byte tiles[8][16][64];
    static inline int64_t products = 0;

    static void load_config(const TileConfig& from) {
        config = from;
        std::memset(tiles, 0, sizeof(tiles));
    }
    static void store_config(TileConfig& to) { to = config; }

    template <int kTile>
    [[gnu::noinline]] static void load(const void* from, int64_t stride) {
        require_shape(kTile);
        for (int row = 0; row < config.rows[kTile]; ++row) {
            std::memcpy(tiles[kTile][row], static_cast<const std::byte*>(from) + row * stride, config.row_bytes[kTile]);
        }
    }
    template <int kTile>
    static void stream(const void* from, int64_t stride) {
        load<kTile>(from, stride);
    }
    template <int kTile>
    [[gnu::noinline]] static void store(void* to, int64_t stride) {
        require_shape(kTile);
        for (int row = 0; row < config.rows[kTile]; ++row) {
            std::memcpy(static_cast<std::byte*>(to) + row * stride, tiles[kTile][row], config.row_bytes[kTile]);
        }
    }
    template <int kSums, int kLeft, int kRight>
    static void add_products() {
        static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
        multiply(kSums, kLeft, kRight);
    }

    template <int kFrom, int kTo, int kCount, class U>
    static U move_bytes(U into, U words) {
        constexpr uint32_t kMask = (1U << 8 * kCount) - 1;
        return (into & ~(kMask << 8 * kTo)) | (words >> 8 * kFrom & kMask) << 8 * kTo;
    }

private:
    static void require_shape(int tile) {
        const int rows = config.rows[tile], bytes = config.row_bytes[tile];
        if (config.palette != 1 || rows < 1 || rows > 16 || bytes < 4 || bytes > 64 || bytes % 4 != 0)
            throw std::logic_error("a tile has no valid shape");
    }

    static void multiply(int sums, int left, int right) {
        for (const int tile : {sums, left, right}) require_shape(tile);
        if (config.rows[sums] != config.rows[left] || config.row_bytes[sums] != config.row_bytes[right] ||
            config.row_bytes[left] != 4 * config.rows[right])
            throw std::logic_error("the tiles' shapes do not fit together");
        ++products;
        for (int m = 0; m < config.rows[sums]; ++m) {
            for (int n = 0; n < config.row_bytes[sums]; n += 4) {
                float halves[2] = {};
                for (int k = 0; k < config.row_bytes[left] / 2; ++k)
                    halves[k % 2] += bf16_at(&tiles[left][m][2 * k]) * bf16_at(&tiles[right][k / 2][n + k % 2 * 2]);
                cpu::store(&tiles[sums][m][n], cpu::load<float>(&tiles[sums][m][n]) + (halves[0] + halves[1]));
            }
        }
    }

    static float bf16_at(const std::byte* at) { return bf16_to_float(cpu::load<uint16_t>(at)); }
};

// The best set that runs here, with the stand-in for a matrix unit.
const InstructionSet& with_plain_tiles();

}  // namespace moeblas::impl::cpu
