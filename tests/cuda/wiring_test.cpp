// The packing kernel's table and its one function, run on the host against the host's packer.
#include "cuda/pack/wiring.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "cuda/pack/strips.hpp"
#include "formats/formats.hpp"

namespace moeblas::impl::cuda {
namespace {

std::vector<uint32_t> packed_by_host(const Format& format, const std::vector<uint8_t>& rows, int64_t columns) {
    const Geometry geometry(format.layout);
    PlaneRows planes(format.layout, kStripN, geometry.chunks(columns) * kChunkK);
    for (int64_t row = 0; row < kStripN; ++row) {
        format.codec.split(reinterpret_cast<const std::byte*>(&rows[row * format.row_bytes(columns)]), columns,
                           planes[row]);
    }
    EXPECT_EQ(geometry.strip_bytes(columns) % 4, 0);
    std::vector<uint32_t> words(geometry.strip_bytes(columns) / 4);
    pack_strip(format.layout, planes, geometry.chunks(columns), reinterpret_cast<uint8_t*>(words.data()));
    return words;
}

TEST(Wiring, PacksEveryFormatAsTheHostDoesWhereverARowEnds) {
    std::mt19937 random(1);
    for (const Format& format : formats()) {
        SCOPED_TRACE(format.name);
        const std::optional<Wiring> wiring = find_wiring(format.layout, format.codec);
        ASSERT_EQ(wiring.has_value(), format.type != MOEBLAS_TQ1_0);
        if (!wiring) continue;
        WiringTable table = wiring->table;
        table.wires = wiring->wires.data();
        for (const int64_t wanted : {1, 97, 2 * kTileK + 33, 2 * kTileK + 130}) {
            const int64_t columns = round_up(wanted, format.columns_multiple());
            std::vector<uint8_t> rows(kStripN * format.row_bytes(columns));
            std::ranges::generate(rows, std::ref(random));
            const std::vector<uint32_t> expected = packed_by_host(format, rows, columns);
            std::vector<uint32_t> words(expected.size());
            for (int32_t index = 0; uint32_t & word : words)
                word = table.packed_word(rows.data(), format.row_bytes(columns), index++);
            EXPECT_TRUE(words == expected) << columns << " columns";
        }
    }
}

}  // namespace
}  // namespace moeblas::impl::cuda
