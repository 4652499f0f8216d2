#include "shader/pack/records.hpp"

#include <array>
#include <cstring>

#include "layout/codebooks.hpp"

namespace moeblas::impl::shader {
namespace {

// A record or a head, with a spare word for fields that straddle the last.
using Bits = std::array<uint32_t, 34>;

constexpr uint32_t mask(int bits) { return static_cast<uint32_t>((uint64_t{1} << bits) - 1); }

// Packing and unpacking are one walk, in which each step moves bits between planes and a record, one way or the other.
template <bool kPacks>
struct Walk {
    // A field, and its `bytes` in a plane.
    static void field(Bits& bits, int at, int width, void* plane, int bytes) {
        uint32_t* words = &bits[at / 32];
        uint16_t narrow = 0;
        if constexpr (kPacks) {
            uint32_t value = *static_cast<uint8_t*>(plane);
            if (bytes == 2) value = *static_cast<uint16_t*>(std::memcpy(&narrow, plane, 2));
            if (bytes == 4) std::memcpy(&value, plane, 4);
            const uint64_t shifted = uint64_t{value & mask(width)} << at % 32;
            words[0] |= static_cast<uint32_t>(shifted);
            words[1] |= static_cast<uint32_t>(shifted >> 32);
        } else {
            const uint32_t value = (words[0] | uint64_t{words[1]} << 32) >> at % 32 & mask(width);
            std::memcpy(plane, &value, bytes);
        }
    }

    static void fields(Bits& bits, int at, int width, int count, uint8_t* plane, int bytes) {
        for (int i = 0; width > 0 && i < count; ++i) field(bits, at + i * width, width, plane + i * bytes, bytes);
    }

    template <int kWidth>
    static void bit_plane(Bits& bits, int low, std::array<uint32_t, 8>& fours) {
        constexpr uint32_t kMask = mask(kWidth) * 0x01010101U;
        for (int four = 0; four < 8; ++four) {
            uint32_t& word = bits[low + four * kWidth / 8];
            if constexpr (kPacks) word |= (fours[four] >> low & kMask) << four * kWidth % 8;
            if constexpr (!kPacks) fours[four] |= (word >> four * kWidth % 8 & kMask) << low;
        }
    }

    static void codes(const Layout& layout, Bits& bits, uint8_t* plane) {
        if (layout.codes == Codes::kGrid)
            return fields(bits, 0, layout.bits, kBlockValues / layout.grid.width, plane, layout.code_bytes());
        if (layout.bits >= 8) {
            if constexpr (kPacks) std::memcpy(bits.data(), plane, 4 * layout.bits);
            if constexpr (!kPacks) std::memcpy(plane, bits.data(), 4 * layout.bits);
            return;
        }
        std::array<uint32_t, 8> fours{};
        if constexpr (kPacks) std::memcpy(fours.data(), plane, kBlockValues);
        if ((layout.bits & 4) != 0) bit_plane<4>(bits, 0, fours);
        if ((layout.bits & 2) != 0) bit_plane<2>(bits, layout.bits & 4, fours);
        if ((layout.bits & 1) != 0) bit_plane<1>(bits, layout.bits & 6, fours);
        if constexpr (!kPacks) std::memcpy(plane, fours.data(), kBlockValues);
    }

    static void record(const Records& r, Bits& bits, const Planes& row, int64_t block) {
        const Layout& layout = r.layout;
        codes(layout, bits, row.codes + block * (kBlockValues / layout.grid.width) * layout.code_bytes());
        fields(bits, r.signs_at, r.sign_bits, kBlockValues / 8, row.signs + block * (kBlockValues / 8), 1);
        const int groups = layout.group == 16 ? 2 : 1;
        const int scale_bytes = layout.scale_bytes();
        const int offset_bytes = layout.offset_bytes();
        if (r.scale_bits > 0)
            fields(bits, r.scales_at, r.scale_bits, groups, row.scales + block * groups * scale_bytes, scale_bytes);
        if (r.offset_bits > 0)
            fields(bits, r.offsets_at, r.offset_bits, groups, row.minimums + block * groups * offset_bytes,
                   offset_bytes);
    }

    static void head(const Layout& layout, Bits& bits, const Planes& row, int64_t period) {
        if (layout.scales == Scales::kTwoLevel) {
            field(bits, 0, 16, row.super_scales + period, 2);
            if (layout.has_minimum()) field(bits, 16, 16, row.super_minimums + period, 2);
            return;
        }
        const int bytes = layout.scale_bytes();
        field(bits, 0, 8 * bytes, row.scales + period * bytes, bytes);
        if (layout.offsets == Offsets::kZeroPoint) field(bits, 8 * bytes, 8, row.minimums + period, 1);
    }

    // Between one channel's bits and their places among the 32 that start at `words`.
    template <class Word>
    static void interleave(Bits& bits, int count, int channel, Word* words) {
        const int whole = count / 32;
        for (int i = 0; i < whole; ++i) {
            Word& word = words[i < whole / 4 * 4 ? i / 4 * 128 + 4 * channel + i % 4 : 32 * i + channel];
            if constexpr (kPacks) word = bits[i];
            if constexpr (!kPacks) bits[i] = word;
        }
        const int tail = count % 32;
        if (tail == 0) return;
        Word* word = words + 32 * whole + channel * tail / 32;
        const int shift = channel * tail % 32;
        const bool straddles = shift + tail > 32;
        if constexpr (kPacks) {
            word[0] |= bits[whole] << shift;
            if (straddles) word[1] |= bits[whole] >> (32 - shift);
        } else {
            bits[whole] = word[0] >> shift | (straddles ? word[1] << (32 - shift) : 0);
        }
    }

    template <class Word>
    static void channel(const Records& r, const Planes& row, int64_t columns, int channel, Word* words) {
        Bits bits{};
        const auto move = [&](int count, const auto& with_planes) {
            // Whole bytes are copied over what is there, and only the rest is or-ed in.
            if constexpr (kPacks) std::memset(bits.data(), 0, 12 * sizeof(uint32_t));
            if constexpr (kPacks) with_planes();
            interleave(bits, count, channel, words);
            if constexpr (!kPacks) with_planes();
            words += count;
        };
        const int64_t periods = ceil_div(columns, kBlockValues * r.period);
        for (int64_t period = 0; period < periods; ++period) {
            if (r.head_bits > 0) move(r.head_bits, [&] { head(r.layout, bits, row, period); });
            for (int i = 0; i < r.period; ++i)
                move(r.record_bits, [&] { record(r, bits, row, period * r.period + i); });
        }
    }
};

}  // namespace

Records::Records(const Layout& layout) : layout(layout) {
    if (layout.grid.has_signs()) sign_bits = layout.grid.signs == Grid::kSeven ? 7 : 8;
    if (layout.scales == Scales::kTwoLevel) {
        scale_bits = layout.steps == Steps::kSigned ? 8 : layout.steps == Steps::kSixBits ? 6 : 4;
        offset_bits = layout.has_minimum() ? scale_bits : 0;
        head_bits = layout.has_minimum() ? 32 : 16;
        period = kSuperblock / kBlockValues;
    } else if (layout.group > kBlockValues) {
        head_bits = 8 * (layout.scale_bytes() + layout.offset_bytes());
        period = layout.group / kBlockValues;
    } else {
        scale_bits = 8 * layout.scale_bytes();
        offset_bits = 8 * layout.offset_bytes();
    }
    const int groups = layout.group == 16 ? 2 : 1;
    signs_at = kBlockValues / layout.grid.width * layout.bits;
    scales_at = signs_at + kBlockValues / 8 * sign_bits;
    offsets_at = scales_at + groups * scale_bits;
    record_bits = round_up(offsets_at + groups * offset_bits, 4);
}

void pack_channel(const Records& records, const Planes& row, int64_t columns, int channel, uint32_t* strip) {
    Walk<true>::channel(records, row, columns, channel, strip);
}

void unpack_channel(const Records& records, const uint32_t* strip, int64_t columns, int channel, const Planes& row) {
    Walk<false>::channel(records, row, columns, channel, strip);
}

std::vector<uint32_t> decoder_table(const Layout& layout) {
    const auto byte = [](int value) { return static_cast<uint32_t>(value) & 0xff; };
    std::vector<uint32_t> table;
    for (size_t pair = 0; layout.codes == Codes::kNonlinear && pair < 256; ++pair)
        table.push_back(byte(kNonlinearLevels[pair % 16]) | byte(kNonlinearLevels[pair / 16]) << 16);
    if (layout.codes != Codes::kGrid) return table;
    const Codebook& book = codebook(layout.grid.book);
    const int shift = layout.grid.has_signs() ? 0 : 1;
    table.resize(book.entries.size() * book.width / 4);
    for (size_t i = 0; i < 4 * table.size(); ++i)
        table[i / 4] |= byte(book.value(i / book.width, static_cast<int>(i % book.width)) + shift) << 8 * (i % 4);
    return table;
}

}  // namespace moeblas::impl::shader
