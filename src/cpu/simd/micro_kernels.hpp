// The two micro-kernels. A tile is a few vectors of weight rows by a few tokens, with activations broadcast to all
// lanes:
//
//                  lanes: rows 0 .. 15     rows 16 .. 31
//     token 0      sums[0][0]              sums[0][1]       += dot(4 codes of each row, 4 activations of the token)
//     ...
//     token 5      sums[5][0]              sums[5][1]
//
// Each sum takes the same steps in the same order in every shape of tile, so its bits never depend on the batch.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

// A dot product that starts at the bits of kIntegerOrigin ends as a float, with no conversion. The multiply-add that
// applies the scale then takes the origin away again, exactly, since a scale has at most 22 significant bits.
template <class Isa>
constexpr uint32_t dot_origin(const CodeForm& form) {
    // With a minimum, nothing else needs a start, so where that takes an addition a conversion is cheaper.
    if (form.has_minimum && requires { Isa::kAddsStart; }) return 0;
    return Isa::kFusedMultiplyAdd && !form.extreme_scales ? kIntegerOriginBits : 0;
}

template <class Source>
constexpr int streams_of() {
    if constexpr (requires { Source::kWaitsForMemory; }) return Source::kWaitsForMemory ? kStreams : 1;
    return 1;
}

// What Isa::dot multiplies: one group of one step.
template <class Source, uint32_t kOrigin>
struct DotOperands {
    static constexpr CodeForm kForm = Source::kForm;
    static constexpr bool kStaged = Source::kStaged;
    static constexpr int kGroupQuads = kForm.group / 4;

    const Source& source;
    const TokenStep* const* tokens;
    size_t step;
    int group;

    MOEBLAS_INLINE auto codes(int quad, int vector) const {
        return source.codes(step, group * kGroupQuads + quad, vector);
    }
    MOEBLAS_INLINE const int8_t* activations(int token, int quad) const {
        return record(token)->codes + 4 * (group * kGroupQuads + quad);
    }
    MOEBLAS_INLINE const int8_t* masks(int token, int quad) const { return record(token)[1].codes + 4 * quad; }
    MOEBLAS_INLINE const TokenStep* record(int token) const { return tokens[token] + step * step_records(kForm); }
    MOEBLAS_INLINE uint32_t start(int token) const { return raised() != 0 ? 0 : true_start(token); }
    MOEBLAS_INLINE uint32_t true_start(int token) const {
        return kForm.masked ? record(token)[1].terms[0] : kForm.has_minimum ? kOrigin : record(token)->terms[group];
    }
    // A source may leave a step's codes this many bits up, since lowering their sum takes one shift and not eight.
    MOEBLAS_INLINE int raised() const {
        if constexpr (requires { source.raised(step); }) return source.raised(step);
        return 0;
    }
};

// The scales of one group of one vector of rows. Every integer kernel applies them here, and so gives the same bits.
template <class Isa, CodeForm kForm>
struct GroupScales {
    using F = typename Isa::F;

    template <class Source>
    MOEBLAS_INLINE GroupScales(const Source& source, size_t step, int group, int vector)
        : scale(source.scale(step, group, vector)) {
        if constexpr (kForm.has_minimum) minimum = source.minimum(step, group, vector);
    }

    MOEBLAS_INLINE F add(F sum, typename Isa::U dot, const TokenStep& token, int group) const {
        if constexpr (kForm.extreme_scales) return Isa::fma(to_float<Isa>(dot), scale * token.scale, sum);
        F scaled = dot_origin<Isa>(kForm) != 0 ? Isa::fma(as<F>(dot), scale, scale * -kIntegerOrigin)
                                               : to_float<Isa>(dot) * scale;
        if constexpr (kForm.has_minimum)
            scaled = Isa::fma(-minimum, splat<F>(load<float>(&token.terms[group])), scaled);
        return Isa::fma(scaled, splat<F>(token.scale), sum);
    }

    F scale, minimum{};
};

// Bound by the integer multipliers: a group of 32 takes 8 dot products and 2 multiply-adds, or 3 with a minimum.
template <class Isa, class Source, class F, int kTokens, int kVectors>
MOEBLAS_INLINE void add_step(const Source& source, const TokenStep* const* tokens, size_t step,
                             F (&sums)[kTokens][kVectors]) {
    constexpr CodeForm kForm = Source::kForm;
    constexpr int kGroups = kForm.groups();
    MOEBLAS_UNROLL for (int group = 0; group < kGroups; ++group) {
        const DotOperands<Source, dot_origin<Isa>(kForm)> operands{source, tokens, step, group};
        typename Isa::U dots[kTokens][kVectors];
        Isa::dot(operands, dots);
        if constexpr (requires { source.remainders(); }) {
            typename Isa::U rest[1][1];
            Isa::dot(decltype(operands){source.remainders(), tokens, step, group}, rest);
            dots[0][0] += dots[0][0] + dots[0][0] - rest[0][0];
        }
        MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
            const GroupScales<Isa, kForm> scales(source, step, group, v);
            MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
                auto dot = dots[t][v];
                if (operands.raised() != 0) {
                    dot = as<typename Isa::U>(as<typename Isa::I>(dot) >> operands.raised()) + operands.true_start(t);
                }
                sums[t][v] = scales.add(sums[t][v], dot, *operands.record(t), group);
            }
        }
    }
}

template <class Isa, class Source, int kTokens, int kVectors>
void integer_tile(Tile& tile) {
    using F = typename Isa::F;
    const TokenStep* tokens[kTokens];
    MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
        tokens[t] = reinterpret_cast<const TokenStep*>(tile.inputs[t] + tile.input_offset);
    }
    Prefetch prefetch = tile.prefetch;
#pragma GCC unroll 1
    for (int row = 0; row < kPanelRows; row += kVectors * Isa::kLanes) {
        const Source source(tile.weights, row);
        float* const out = tile.sums + row;
        F sums[kTokens][kVectors];
        MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                sums[t][v] = load<F>(out + t * kSumsStride + v * Isa::kLanes);
            }
        }
        for (size_t step = tile.weights.begin, end = tile.weights.end; step < end; ++step) {
            prefetch_step<Isa, streams_of<Source>()>(prefetch);
            add_step<Isa>(source, tokens, step, sums);
        }
        MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                store(out + t * kSumsStride + v * Isa::kLanes, sums[t][v]);
            }
        }
    }
    tile.prefetch.next = prefetch.next;
}

// Bound by the multiply-adds. Each call sums from zero, which keeps the rounding error of a long row small.
template <class Isa, class Source, int kTokens, int kVectors>
void float_tile(Tile& tile) {
    using F = typename Isa::F;
    const float* tokens[kTokens];
    MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
        tokens[t] = reinterpret_cast<const float*>(tile.inputs[t] + tile.input_offset);
    }
    Prefetch prefetch = tile.prefetch;
#pragma GCC unroll 1
    for (int row = 0; row < kPanelRows; row += kVectors * Isa::kLanes) {
        const Source source(tile.weights, row);
        F sums[kTokens][kVectors] = {};
        for (size_t step = 0, steps = tile.weights.steps; step < steps; ++step) {
            prefetch_step<Isa, streams_of<Source>()>(prefetch);
            // With four plain columns in the loop's own body, GCC spills sums.
            constexpr int kColumns = Source::kColumns;
#pragma GCC unroll 2
            for (size_t run = step * kStep / kColumns; run < (step + 1) * kStep / kColumns; ++run) {
                MOEBLAS_UNROLL for (int column = 0; column < kColumns; ++column) {
                    F weights[kVectors];
                    MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = source.weights(run, column, v);
                    MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
                        const F input = splat<F>(tokens[t][kColumns * run + column]);
                        MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] =
                            Isa::fma(weights[v], input, sums[t][v]);
                    }
                }
            }
        }
        float* const first = tile.sums + row;
        MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                float* out = first + t * kSumsStride + v * Isa::kLanes;
                store(out, load<F>(out) + sums[t][v]);
            }
        }
    }
    tile.prefetch.next = prefetch.next;
}

}  // namespace moeblas::impl::cpu
