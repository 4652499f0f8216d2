#include "cuda/pack/wiring.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <random>

#include "cuda/pack/strips.hpp"

namespace moeblas::impl::cuda {
namespace {

using TileBytes = std::vector<uint8_t>;
using TileWords = std::vector<uint32_t>;

TileWords pack_tile(const Layout& layout, const RowCodec& codec, const TileBytes& tile) {
    PlaneRows rows(layout, kStripN, kTileK);
    for (int64_t row = 0; row < kStripN; ++row)
        codec.split(reinterpret_cast<const std::byte*>(&tile[row * codec.bytes(kTileK)]), kTileK, rows[row]);
    TileWords words(Geometry(layout).strip_bytes(kTileK) / 4);
    pack_strip(layout, rows, kTileK / kChunkK, reinterpret_cast<uint8_t*>(words.data()));
    return words;
}

// For each packed bit, the number of the tile's bit that it follows, counting from 1; or 0 if it follows none. Probe p
// sets the bits whose numbers have bit p, so some 18 probes trace them all.
std::vector<uint32_t> trace_bits(const Layout& layout, const RowCodec& codec, const TileWords& from_zeros) {
    const auto bits = static_cast<uint32_t>(8 * kStripN * codec.bytes(kTileK));
    std::vector<uint32_t> numbers(32 * from_zeros.size());
    for (uint32_t probe = 1; probe <= bits; probe *= 2) {
        TileBytes tile(bits / 8);
        for (uint32_t bit = 0; bit < bits; ++bit) tile[bit / 8] |= ((bit + 1) & probe) != 0 ? 1 << bit % 8 : 0;
        const TileWords words = pack_tile(layout, codec, tile);
        for (size_t bit = 0; bit < numbers.size(); ++bit)
            numbers[bit] |= ((words[bit / 32] ^ from_zeros[bit / 32]) >> bit % 32 & 1) * probe;
    }
    return numbers;
}

std::vector<Wire> wires_of_word(const uint32_t* numbers, uint32_t from_zeros, uint32_t row_bytes) {
    std::vector<Wire> wires;
    for (uint32_t to = 0; to < 32; ++to) {
        if (numbers[to] == 0) {
            if ((from_zeros >> to & 1) == 0) continue;
            if (to % 8 == 0 || numbers[to - 1] != 0 || (from_zeros >> (to - 1) & 1) == 0)
                wires.push_back({.to = to, .ones = 1});
            ++wires.back().width;
            continue;
        }
        const uint32_t byte = (numbers[to] - 1) / 8, from = (numbers[to] - 1) % 8, inverted = from_zeros >> to & 1;
        if (to > 0 && from > 0 && numbers[to - 1] + 1 == numbers[to] && wires.back().inverted == inverted) {
            ++wires.back().width;
        } else {
            wires.push_back({byte % row_bytes, byte / row_bytes, from, to, 1, inverted});
        }
    }
    return wires;
}

bool packs_as_the_host_does(const Layout& layout, const RowCodec& codec, const Wiring& wiring) {
    WiringTable table = wiring.table;
    table.wires = wiring.wires.data();
    TileBytes tile(size_t{kStripN} * table.tile_row_bytes);
    std::ranges::generate(tile, std::mt19937());
    const TileWords words = pack_tile(layout, codec, tile);
    for (int32_t index = 0; index < table.tile_words; ++index) {
        if (table.packed_word(tile.data(), table.tile_row_bytes, index) != words[index]) return false;
    }
    return true;
}

}  // namespace

std::optional<Wiring> find_wiring(const Layout& layout, const RowCodec& codec) {
    const auto row_bytes = static_cast<int32_t>(codec.bytes(kTileK));
    const TileWords from_zeros = pack_tile(layout, codec, TileBytes(size_t{kStripN} * row_bytes));
    const std::vector<uint32_t> numbers = trace_bits(layout, codec, from_zeros);

    Wiring wiring{{}, {nullptr, 0, static_cast<int32_t>(from_zeros.size()), row_bytes}};
    for (size_t word = 0; word < from_zeros.size(); ++word) {
        const std::vector<Wire> wires = wires_of_word(&numbers[32 * word], from_zeros[word], row_bytes);
        wiring.wires.resize(std::max(wiring.wires.size(), wires.size() * from_zeros.size()));
        for (size_t at = 0; at < wires.size(); ++at) wiring.wires[at * from_zeros.size() + word] = wires[at];
    }
    wiring.table.wires_per_word = static_cast<int32_t>(wiring.wires.size() / from_zeros.size());
    return packs_as_the_host_does(layout, codec, wiring) ? std::optional(std::move(wiring)) : std::nullopt;
}

}  // namespace moeblas::impl::cuda
