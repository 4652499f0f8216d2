// Decodes packed weights to bf16 for a matrix unit, in the order of packed bf16: a cell for each two columns.
//
//     a lane of codes     |   code 0   |   code 1   |   code 2   |   code 3   |
//     as floats           |  128 + code 0  |  128 + code 1  |  ...                 a byte shuffle each, into a mantissa
//     weights             |  scale * that + offset          |  ...                 a multiply-add each
//     a lane of a cell    | weight 0 | weight 1 |                                  a byte shuffle: their upper halves
//
// That is five instructions for a vector of bf16, and no conversion. Bound by the shuffles' one port.
#pragma once

#include "cpu/simd/grids.hpp"

namespace moeblas::impl::cpu {

// A step is written in so many equal parts, with the unit's instructions between them.
inline constexpr int kStageParts = 8;

// `Unit::move_bytes<from, to, count>(into, words)` replaces bytes of each lane of `into` by some of `words`.
template <class Isa, class Unit, Layout kLayout>
class Bf16Stage {
public:
    MOEBLAS_INLINE explicit Bf16Stage(const Chunk& chunk) : packed_(chunk, 0) {}

    template <class BeforePart>
    MOEBLAS_INLINE void write(int step, std::byte* __restrict stage, BeforePart before_part) const {
        constexpr int kVectors = kPanelRows / Isa::kLanes;
        constexpr int kPartQuads = kVectors * kQuads / kStageParts;
        for_each_constant<kVectors>([&](auto vector) MOEBLAS_INLINE_LAMBDA {
            decode(step, vector, [&](int quad, const auto& weight) MOEBLAS_INLINE_LAMBDA {
                if (quad % kPartQuads == 0) before_part((vector * kQuads + quad) / kPartQuads);
                std::byte* const cells = stage + 2 * quad * kWordCell + vector * sizeof(U);
                store(cells, pair(weight(Constant<0>()), weight(Constant<1>())));
                store(cells + kWordCell, pair(weight(Constant<2>()), weight(Constant<3>())));
            });
        });
    }

private:
    using F = typename Isa::F;
    using U = typename Isa::U;
    using Packed = Decoder<Isa, kLayout>;
    static_assert(Isa::kFusedMultiplyAdd);

    // Weights are cut off to bf16 after growing by as much as that takes on average: 2^-9 / ln 2. That is less than the
    // last place, so a weight that bf16 can hold is kept exactly.
    static constexpr float kRoundsUp = 1.002818F;

    template <int kValue>
    using Constant = std::integral_constant<int, kValue>;

    // An array that an unrolled loop indexes would be kept in memory, since the unit's loads may read any.
    template <int kCount, class Visit>
    MOEBLAS_INLINE static void for_each_constant(Visit visit) {
        if constexpr (kCount > 1) for_each_constant<kCount - 1>(visit);
        visit(Constant<kCount - 1>());
    }

    MOEBLAS_INLINE static U pair(F even, F odd) { return Unit::template move_bytes<2, 0, 2>(as<U>(odd), as<U>(even)); }

    // Calls use(quad, what gives the weights of each of its columns).
    template <class Use>
    MOEBLAS_INLINE void decode(int step, int vector, Use use) const requires(!has_integer_codes(kLayout)) {
        for_each_constant<kQuads>([&](int quad) MOEBLAS_INLINE_LAMBDA {
            use(quad, [&](int column) MOEBLAS_INLINE_LAMBDA {
                const size_t run =
                    static_cast<size_t>(step) * (kStep / Packed::kColumns) + (4 * quad + column) / Packed::kColumns;
                return packed_.weights(run, column % Packed::kColumns, vector) * kRoundsUp;
            });
        });
    }

    template <class Use>
    MOEBLAS_INLINE void decode(int step, int vector, Use use) const requires(has_integer_codes(kLayout)) {
        static constexpr CodeForm kForm = Packed::kForm;
        constexpr int kGroups = kForm.groups();
        // Codes of 8 bits would reach into the exponent from the third byte.
        constexpr bool kIsWide = kLayout.has_wide_levels() || unsigned_bias(kLayout) == 128;
        constexpr int kByte = kIsWide ? 1 : 2;
        constexpr float kOrigin = kIsWide ? 0x1p15F : 0x1p7F;
        // Where the product of the scale and `zero` could overflow, or would have too many bits.
        constexpr bool kSubtractsFirst = kForm.extreme_scales || kLayout.has_wide_levels();

        F scales[kGroups], offsets[kGroups];
        for_each_constant<kGroups>([&](auto group) MOEBLAS_INLINE_LAMBDA {
            const F scale = packed_.scale(step, group, vector) * kRoundsUp;
            F zero = splat<F>(kOrigin + unsigned_bias(kLayout));
            if constexpr (kLayout.offsets == Offsets::kZeroPoint)
                zero += to_float<Isa>(packed_.zero_point(step, vector));
            if constexpr (kLayout.has_minimum()) {
                scales[group] = scale;
                offsets[group] = Isa::fma(scale, -zero, packed_.minimum(step, group, vector) * -kRoundsUp);
            } else {
                // With 15 bits, its product with `zero` is exact, and so a weight of zero stays zero.
                scales[group] = as<F>(as<U>(scale) & ~0x1ffU);
                offsets[group] = kSubtractsFirst ? zero : scales[group] * -zero;
            }
        });
        U quads[kQuads];
        for_each_constant<kQuads>([&](auto quad) MOEBLAS_INLINE_LAMBDA {
            quads[quad] = packed_.codes(step, quad, vector) ^ (kForm.is_signed() ? 0x80808080U : 0);
        });
        for_each_constant<kQuads>([&](auto quad) MOEBLAS_INLINE_LAMBDA {
            const U codes = quads[quad], origin = as<U>(splat<F>(kOrigin));
            const F scale = scales[4 * quad / kForm.group], offset = offsets[4 * quad / kForm.group];
            use(quad, [&]<int kColumn>(Constant<kColumn>) MOEBLAS_INLINE_LAMBDA {
                const F raised = as<F>(kColumn == kByte ? (codes & 0xffU << 8 * kByte) | origin
                                                        : Unit::template move_bytes<kColumn, kByte, 1>(origin, codes));
                return kSubtractsFirst ? (raised - offset) * scale : Isa::fma(raised, scale, offset);
            });
        });
    }

    Packed packed_;
};

}  // namespace moeblas::impl::cpu
