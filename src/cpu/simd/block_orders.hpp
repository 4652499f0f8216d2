// Where the fields of a file's blocks lie, for the kernels that read borrowed weights in place (file_blocks.hpp).
//
// An order names no format. It is used for any format with its layout and its size of block, once it has given the
// results of pack_row on random blocks (pack/fast_paths.hpp). So a wrong order costs speed, and never a right answer.
//
// `in(first, index)` is the word at byte first + 4 * index of a block, with one row in each lane. An order has
//
//     codes(in, step, quad)     the codes of four neighbouring columns, one a byte
//     cell(in, plane, index)    what a packed chunk has in that cell (panel.hpp). A byte comes with its sign,
//                               but bits that the decoder or the packer masks may hold anything
//
// Every order can pack a chunk, and one with `codes` is also multiplied where it lies. A grid has none, so its `cell`
// covers the plane of codes too.
#pragma once

#include <tuple>

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu::block_orders {

template <Layout kIs, int kBlockBytes>
struct Order {
    static constexpr Layout kLayout = kIs;
    static constexpr int kBytes = kBlockBytes;
    static constexpr int kSteps = kLayout.scales == Scales::kTwoLevel ? kSuperblockSteps : stored_steps(kLayout, 1);
    static constexpr int kLoneHalf = -1;  // where the block's only f16 is, if nothing else needs the words around it
    static constexpr bool kHasBitPairs = false;   // whether `codes` takes the bit that they are to start at
    static constexpr bool kHasFractions = false;  // whether its codes are the digits in base 3 of `fractions`
};

// Moves the `width` bits from bit `from` of each byte to bit `to`, and clears the others.
template <class U>
MOEBLAS_INLINE U bits(U words, int from, int width, int to = 0) {
    return shift_right(words, from - to) & ((1U << width) - 1) * 0x01010101U << to;
}

template <class U>
MOEBLAS_INLINE U signed_byte(U words, int byte) {
    return as<U>(as<typename VectorOf<int32_t, sizeof(U)>::Type>(words << (24 - 8 * byte)) >> 24);
}

template <class U>
MOEBLAS_INLINE U exchange(U words, int distance, uint32_t mask) {
    const U different = (words >> distance ^ words) & mask;
    return words ^ different ^ different << distance;
}

// A string with a bit for each column of a step gets the order of GridOrder::sign_bit, in which a shift finds a quad.
template <class U>
MOEBLAS_INLINE U spread_bits(U string) {
    return exchange(exchange(string, 7, 0x00aa00aaU), 14, 0x0000ccccU);
}

// A step's 16 bytes have its first half in their low nibbles.
MOEBLAS_INLINE auto nibbles(auto in, int first, int step, int quad) {
    return bits(in(first, 4 * step + quad % 4), quad / 4 * 4, 4);
}

// Each 32 bytes have a pair of bits for four steps.
MOEBLAS_INLINE auto bit_pairs(auto in, int first, int step, int quad, int to = 0) {
    return bits(in(first, step / 4 * kQuads + quad), step % 4 * 2, 2, to);
}

// A group's scale, its offset if any, the fifth bits if any, and its codes: Q4_0 to Q8_0, Q1_0, Q2_0, IQ4_NL, MXFP4,
// and the integer checkpoints.
template <Layout kLayout, int kHeader = kLayout.scale_bytes() + kLayout.offset_bytes()>
struct OneGroup : Order<kLayout, kHeader + kLayout.group * kLayout.bits / 8> {
    static constexpr int kLoneHalf = kHeader == 2 && kLayout.bits != 5 ? 0 : -1;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        if constexpr (kLayout.bits == 1) {
            return bits(spread_bits(in(kHeader, step)), GridOrder::sign_bit(4 * quad), 1, kLayout.code_shift());
        } else if constexpr (kLayout.bits == 2) {
            const auto pairs = exchange(in(kHeader, 2 * step + quad / 4), 6, 0x00cc00ccU);
            return bits(exchange(pairs, 12, 0x0000f0f0U), quad % 4 * 2, 2);
        } else if constexpr (kLayout.bits == 4) {
            return nibbles(in, kHeader, step, quad);
        } else if constexpr (kLayout.bits == 5) {
            const auto fifth = kHeader == 4 ? in(0, 1) : in(0, 0) >> 16 | in(0, 1) << 16;
            return nibbles(in, kHeader + 4, step, quad) | bits(spread_bits(fifth), GridOrder::sign_bit(4 * quad), 1, 4);
        } else {
            return in(kHeader, quad) ^ static_cast<uint32_t>(kLayout.bias) * 0x01010101U;
        }
    }
    // Narrow codes form a string, so one shift finds four that are not neighbours. For one token, it is cheaper to
    // reorder the activations to suit: place p of a step then has this column.
    static constexpr int column_at(int place) requires(kLayout.bits <= 2) {
        constexpr int kInByte = 8 / kLayout.bits;
        return place / 4 / kInByte * 4 * kInByte + place % 4 * kInByte + place / 4 % kInByte;
    }
    MOEBLAS_INLINE static auto reordered_codes(auto in, int step, int quad) {
        constexpr int kBits = kLayout.bits;
        return bits(in(kHeader, kBits * step + kBits * quad / 8), kBits * quad % 8, kBits, kLayout.code_shift());
    }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int /*index*/) {
        constexpr int kAt = kLayout.scale_bytes();
        if (plane == kScales) return in(0, 0);
        return kLayout.has_minimum() ? in.from(0, kAt) : signed_byte(in(0, kAt / 4), kAt % 4);
    }
};

struct Nvfp4 : Order<kE2m1Fine, 36> {
    static constexpr int kSteps = 2;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        return bits(in(4, 4 * step + quad / 4 * 2 + quad % 2), quad / 2 % 2 * 4, 4);
    }
    MOEBLAS_INLINE static auto cell(auto in, int /*plane*/, int index) { return signed_byte(in(0, 0), index); }
};

struct Iq4Xs : Order<kNonlinearTwoLevel, 136> {
    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) { return nibbles(in, 8, step, quad); }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kSuperScales) return in(0, 0);
        return (in(0, 1) >> 4 * index & 15) | (in(0, 0) >> (12 + 2 * index) & 48);
    }
};

struct Q2K : Order<kUint2TwoLevel, 84> {
    static constexpr bool kHasBitPairs = true;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad, int to = 0) {
        return bit_pairs(in, 16, step, quad, to);
    }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        return plane == kScales ? in.from(0, index) : in.from(80, plane == kSuperScales ? 0 : 2);
    }
};

struct Q3K : Order<kUint3TwoLevel, 110> {
    static constexpr int kLoneHalf = 108;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        return bit_pairs(in, 32, step, quad) | bits(in(0, quad), step, 1, 2);
    }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kSuperScales) return in.from(106, 2);
        const int word = index / 4;
        return signed_byte(bits(in(96, word % 2), word / 2 * 4, 4) | bits(in(96, 2), 2 * word, 2, 4), index % 4);
    }
};

// Q4_K and Q5_K.
template <Layout kLayout, int kNibbles = kLayout.bits == 5 ? 48 : 16>
struct WithMinimums : Order<kLayout, kNibbles + 128> {
    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        const auto low = bits(in(kNibbles, step / 2 * kQuads + quad), step % 2 * 4, 4);
        return kLayout.bits == 5 ? low | bits(in(16, quad), step, 1, 4) : low;
    }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane >= kSuperScales) return in.from(0, plane == kSuperScales ? 0 : 2);
        const int which = plane == kScales ? 0 : 1;
        const auto first = in(0, 1 + which);
        return (index < 4 ? first : bits(in(0, 3), 4 * which, 4) | bits(first, 6, 2, 4)) >> index % 4 * 8 & 63;
    }
};

struct Q6K : Order<kUint6TwoLevel, 210> {
    static constexpr int kLoneHalf = 208;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        const auto low = in(0, (step / 4 * 2 + step % 2) * kQuads + quad);
        return bits(low, step / 2 % 2 * 4, 4) | bit_pairs(in, 128, step, quad, 4);
    }
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        return plane == kScales ? signed_byte(in(192, index / 4), index % 4) : in.from(206, 2);
    }
};

struct Tq2 : Order<kUint2Direct, 66> {
    static constexpr int kLoneHalf = 64;
    static constexpr bool kHasBitPairs = true;

    MOEBLAS_INLINE static auto codes(auto in, int step, int quad, int to = 0) {
        return bit_pairs(in, 0, step, quad, to);
    }
    MOEBLAS_INLINE static auto cell(auto in, int /*plane*/, int /*index*/) { return in.from(62, 2); }
};

// A byte is a fraction of 256. Tripling it drops its first digit in base 3, and two comparisons find that digit.
struct Tq1 : Order<kUint2Direct, 54> {
    static constexpr int kLoneHalf = 52;
    static constexpr bool kHasFractions = true;

    // The bytes whose first digits are a quad's codes, or with `later` what is left of them. A `flip` of the top bits
    // survives tripling.
    MOEBLAS_INLINE static auto fractions(auto in, int step, int quad, int later, uint32_t flip = 0) {
        const int place = step * kQuads + quad;
        const int word = place < 40 ? place % 8 : place < 60 ? 8 + place % 4 : 12;
        const int digit = place < 40 ? place / 8 : place < 60 ? place / 4 - 10 : place - 60;
        using U = decltype(in(0, 0));
        auto bytes = as<typename VectorOf<uint8_t, sizeof(U)>::Type>(in(0, word) ^ flip);
        MOEBLAS_UNROLL for (int before = 0; before < digit + later; ++before) bytes = triple(bytes);
        return as<U>(bytes);
    }
    MOEBLAS_INLINE static auto codes(auto in, int step, int quad) {
        using U = decltype(in(0, 0));
        // Less 128, for a signed comparison.
        const auto fraction = as<typename VectorOf<int8_t, sizeof(U)>::Type>(fractions(in, step, quad, 0, 0x80808080U));
        return as<U>(((fraction > 85 - 128) & 1) - (fraction > 170 - 128));
    }
    MOEBLAS_INLINE static auto cell(auto in, int /*plane*/, int /*index*/) { return in.from(50, 2); }

private:
    template <class Bytes>
    MOEBLAS_INLINE static Bytes triple(Bytes bytes) {
        return bytes + bytes + bytes;
    }
};

// An order gives a step's signs as a file has them: a byte for each eight, which with seven signs has the index's top
// below them, or else four times seven bits and a scale. This makes their packed cell.
template <Layout kLayout, class U>
MOEBLAS_INLINE U pack_signs(U word) {
    if constexpr (GridOrder(kLayout).scale_with_signs) {
        const U pairs = (word & 0x3fffU) | (word << 2 & 0x3fff0000U);
        return spread_bits(pairs + (pairs & 0x3f803f80U)) | (word & 0xf0000000U);
    }
    return spread_bits(GridOrder(kLayout).tops_with_signs ? bits(word, 1, 7) | bits(word, 0, 1, 7) : word);
}

struct Iq2Xxs : Order<kGridIq2Xxs, 66> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        return plane == kSuperScales ? in(0, 0) : in(2, index);
    }
};

struct Iq2Xs : Order<kGridIq2Xs, 74> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane != kCodes) return plane == kScales ? in.from(66, 2 * index) : in(0, 0);
        return alternate_bytes(in(2, index & ~1), in(2, index | 1), index % 2);
    }

private:
    // The even or the odd bytes of two words.
    template <class U>
    MOEBLAS_INLINE static U alternate_bytes(U first, U second, int odd) {
        return odd == 0 ? alternate_bytes<0>(first, second, std::make_integer_sequence<int, sizeof(U)>())
                        : alternate_bytes<1>(first, second, std::make_integer_sequence<int, sizeof(U)>());
    }
    template <int kOdd, class U, int... kByte>
    MOEBLAS_INLINE static U alternate_bytes(U first, U second, std::integer_sequence<int, kByte...> /*of a vector*/) {
        using Bytes = typename VectorOf<uint8_t, sizeof(U)>::Type;
        const auto twice = [](U words) MOEBLAS_INLINE_LAMBDA {
            return as<U>(
                __builtin_shufflevector(as<Bytes>(words), as<Bytes>(words), (kByte / 4 * 4 + kByte % 2 * 2 + kOdd)...));
        };
        return (twice(first) & 0xffffU) | (twice(second) & 0xffff0000U);
    }
};

struct Iq2S : Order<kGridIq2S, 82> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kCodes) return index % 2 == 0 ? in(2, index / 2) : in(34, index / 2);
        return plane == kScales ? in.from(66, 8 + 2 * index) : plane == kTops ? in.from(66, index) : in(0, 0);
    }
};

struct Iq3Xxs : Order<kGridIq3Xxs, 98> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kSuperScales) return in(0, 0);
        return index % 3 < 2 ? in(2, index / 3 * 2 + index % 3) : in(66, index / 3);
    }
};

struct Iq3S : Order<kGridIq3S, 110> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kCodes) return index % 3 < 2 ? in(2, index / 3 * 2 + index % 3) : in(66, 2 + index / 3);
        return plane == kScales ? in.from(66, 40 + 2 * index) : plane == kTops ? in.from(66, index) : in(0, 0);
    }
};

struct Iq1S : Order<kGridIq1S, 50> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        return plane == kCodes ? in(2, index) : plane == kTops ? in.from(34, 2 * index) : in(0, 0);
    }
};

struct Iq1M : Order<kGridIq1M, 56> {
    MOEBLAS_INLINE static auto cell(auto in, int plane, int index) {
        if (plane == kCodes) return in(0, index);
        if (plane == kTops) return in.from(32, 2 * index);
        const auto first = in(48, 0), second = in(48, 1);
        if (plane == kSuperScales) return super_nibbles(first) | super_nibbles(second) << 8;
        return index < 2 ? low_pairs(index == 0 ? first : second) : third_bits(first) | third_bits(second) << 8;
    }

private:
    // Each half of a word has four scales of 3 bits, and a nibble of the superblock's.
    template <class U>
    MOEBLAS_INLINE static U super_nibbles(U word) {
        return (word >> 12 & 15) | (word >> 24 & 0xf0);
    }
    template <class U>
    MOEBLAS_INLINE static U low_pairs(U word) {
        const U twos = (word & 0x00c300c3U) | (word >> 1 & 0x030c030cU);
        const U fours = (twos & 0x000f000fU) | (twos >> 2 & 0x00f000f0U);
        return fours | fours >> 8;
    }
    template <class U>
    MOEBLAS_INLINE static U third_bits(U word) {
        const U twos = (word >> 2 & 0x00410041U) | (word >> 4 & 0x00820082U);
        const U fours = (twos | twos >> 4) & 0x000f000fU;
        return (fours | fours >> 12) & 255;
    }
};

using All =
    std::tuple<OneGroup<kUint4Direct>, OneGroup<kUint4Minimum>, OneGroup<kUint5Direct>, OneGroup<kUint5Minimum>,
               OneGroup<kUint8Direct>, OneGroup<kNonlinearDirect>, OneGroup<kE2m1Direct>, OneGroup<kUint4ZeroPoint32>,
               OneGroup<kUint4ZeroPoint128>, OneGroup<kUint8ZeroPoint32>, OneGroup<kUint1Direct>, OneGroup<kUint2Fine>,
               Nvfp4, Iq4Xs, Q2K, Q3K, WithMinimums<kUint4TwoLevel>, WithMinimums<kUint5TwoLevel>, Q6K, Tq2, Tq1,
               Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Iq1S, Iq1M>;

}  // namespace moeblas::impl::cpu::block_orders
