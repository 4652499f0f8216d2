// What happens to a row before and after the product. An element's bits do not depend on its place in the row.
#pragma once

#include <utility>

#include "cpu/simd/vectors.hpp"

namespace moeblas::impl::cpu {

template <class Isa>
class Rows {
public:
    static void load_row(const void* from, Element element, int count, float* to) {
        for_each_loaded(from, element, count, [&](int at, F values) { store(to + at, values); });
        for (int at = (count + kLanes - 1) / kLanes * kLanes; at % kStep != 0; at += kLanes) store(to + at, F{});
    }

    static void add(float factor, const void* from, Element element, int count, float* to) {
        for_each_loaded(from, element, count, [&](int at, F values) {
            store(to + at, Isa::fma(values, splat<F>(factor), load<F>(to + at)));
        });
    }

    static void scale(float factor, int count, float* values) {
        for (int at = 0; at < count; at += kLanes) store(values + at, load<F>(values + at) * factor);
    }

    static void store_row(const float* from, int count, Element element, void* to) {
        const int width = element == Element::kF32 ? 4 : 2;
        auto* bytes = static_cast<std::byte*>(to);
        int at = 0;
        for (; at + kLanes <= count; at += kLanes) store_as(element, bytes + at * width, load<F>(from + at));
        if (at == count) return;
        std::byte tail[sizeof(F)];
        store_as(element, tail, load<F>(from + at));
        std::memcpy(bytes + at * width, tail, (count - at) * width);
    }

    static void activate(const Activation& activation, const float* gate, int count, float* up) {
        const F limit = splat<F>(activation.limit);
        const float alpha = activation.alpha;
        const auto apply = [&](auto of_gate, auto of_up) {
            for (int at = 0; at < count; at += kLanes) {
                const F values = load<F>(up + at);
                store(up + at, gate != nullptr ? of_gate(load<F>(gate + at)) * of_up(values) : of_gate(values));
            }
        };
        const auto same = [](F u) { return u; };
        const auto clamped = [&](F u) { return at_least(at_most(u, limit), -limit); };
        switch (activation.function) {
            case Activation::kIdentity:
                return apply(same, same);
            case Activation::kSilu:
                return apply([](F g) { return times_sigmoid(g, g); }, same);
            case Activation::kGelu:
                return apply([](F g) { return g * normal_cdf(g); }, same);
            case Activation::kGeluTanh:
                return apply([](F g) { return times_sigmoid(g, 1.5957691216F * (g + 0.044715F * g * g * g)); }, same);
            case Activation::kRelu:
                return apply([](F g) { return at_least(g, F{}); }, same);
            case Activation::kReluSquared:
                return apply([](F g) { return at_least(g, F{}) * at_least(g, F{}); }, same);
            case Activation::kSiluClampBefore:
                return apply([&](F g) { return times_sigmoid(at_most(g, limit), at_most(g, limit)); }, clamped);
            case Activation::kSiluClampAfter:
                return apply([&](F g) { return at_most(times_sigmoid(g, g), limit); }, clamped);
            case Activation::kSwigluOai:
                return apply([&](F g) { return times_sigmoid(at_most(g, limit), alpha * at_most(g, limit)); },
                             [&](F u) { return clamped(u) + 1.0F; });
            case Activation::kSitu:
                return apply([&](F g) { return times_sigmoid(soft_cap(g, activation.limit), g); },
                             [&](F u) { return soft_cap(u, alpha); });
        }
    }

    static void quantize(const float* from, int steps, const InputForm& input, const QuantizedSteps& out) {
        const InputForm form = input;
        const QuantizedSteps to = out;
        const int records = masks_bytes<Isa>() ? step_records(form) : 1;
        for (int step = 0; step < steps; ++step) round_step(from + step * kStep, form, to.steps[step * records]);
        // A loop of its own, so that reading the codes does not wait for their stores.
        for (int step = 0; step < steps; ++step, from += kStep) {
            const TokenStep& rounded = to.steps[step * records];
            if (!has_outliers(from, rounded, to.test)) continue;
            to.has_outliers[step] = 1;
            float residual[kStep];
            MOEBLAS_UNROLL for (int at = 0; at < kStep; at += kLanes) {
                const F codes = to_float<Isa>(Isa::load_bytes(rounded.codes + at));
                store(residual + at, Isa::fma(codes, splat<F>(-rounded.scale), load<F>(from + at)));
            }
            round_step(residual, form, to.residuals[step * records]);
            if constexpr (masks_bytes<Isa>()) {
                if (form.masked) split_signs(form, to.residuals + 2 * step);
            }
        }
        if constexpr (masks_bytes<Isa>()) {
            for (int step = 0; form.masked && step < steps; ++step) split_signs(form, to.steps + 2 * step);
        }
    }

private:
    using F = typename Isa::F;
    using U = typename Isa::U;
    using I = typename Isa::I;
    static constexpr int kLanes = Isa::kLanes;

    MOEBLAS_INLINE static void round_step(const float* from, const InputForm& form, TokenStep& __restrict to) {
        // Compared as integers, a NaN is the largest, so it reaches the result through the scale.
        I largest{};
        MOEBLAS_UNROLL for (int at = 0; at < kStep; at += kLanes) {
            largest = larger(largest, load<I>(from + at) & 0x7fffffff);
        }
        const F peak = as<F>(across_lanes(largest, [](I a, I b) { return larger(a, b); }));
        // The reciprocal of a tiny peak would overflow, and that of a huge one would be subnormal.
        const F shift = peak < 1.0F ? splat<F>(0x1p40F) : splat<F>(0x1p-40F);
        const F inverse = 127.0F / at_least(peak * shift, splat<F>(0x1p-110F));
        to.scale = peak[0] * (1.0F / 127);

        U halves[2] = {};
        MOEBLAS_UNROLL for (int at = 0; at < kStep; at += kLanes) {
            const U rounded = as<U>(Isa::fma(load<F>(from + at) * shift, inverse, splat<F>(kIntegerOrigin)));
            Isa::store_bytes(to.codes + at, rounded);
            halves[at / 16] += rounded - kIntegerOriginBits;
        }
        // Both sums travel across the lanes at once, in 16 bits each.
        const uint32_t both = across_lanes(halves[0] + (halves[1] << 16), [](U a, U b) { return a + b; })[0];
        const int low = static_cast<int16_t>(both);
        const int high = static_cast<int32_t>(both - low) >> 16;
        to.terms[0] = term(form, form.group == kStep ? low + high : low);
        to.terms[1] = term(form, high);
    }

    MOEBLAS_INLINE static void split_signs(const InputForm& form, TokenStep* two) {
        U excess{};
        MOEBLAS_UNROLL for (int at = 0; at < kStep; at += kLanes) {
            const I codes = as<I>(Isa::load_bytes(two[0].codes + at));
            excess += as<U>(128 * codes + larger(-codes, I{}));
        }
        two[1].terms[0] = (form.has_minimum ? form.origin : two[0].terms[0]) +
                          across_lanes(excess, [](U a, U b) { return a + b; })[0];
        using Bytes = typename VectorOf<int8_t, kStep>::Type;
        const auto codes = load<Bytes>(two[0].codes);
        store(two[0].codes, codes < 0 ? -codes : codes);
        store(two[1].codes, (codes < 0) ^ INT8_MIN);
    }

    MOEBLAS_INLINE static bool has_outliers(const float* values, const TokenStep& step, OutlierTest test) {
        using Bytes = uint8_t __attribute__((vector_size(16)));
        using Words = uint64_t __attribute__((vector_size(16)));
        const auto is_small = [&](int at) {  // -1 where it is
            return load<Bytes>(step.codes + at) + test.small_code <= static_cast<uint8_t>(2 * test.small_code);
        };
        const auto counts = as<Words>(-is_small(0) - is_small(16));
        const auto small = static_cast<int>((counts[0] + counts[1]) * 0x0101010101010101U >> 56);
        if (small < test.lost_count || step.scale == 0) return false;
        if (small >= OutlierTest::kSmallCount) return true;
        int lost = 0;
        for (int i = 0; i < kStep; ++i) lost += (static_cast<uint8_t>(step.codes[i] + 1) <= 2) & (values[i] != 0);
        return lost >= test.lost_count;
    }

    static uint32_t term(const InputForm& form, int sum) {
        return form.has_minimum ? as<uint32_t>(static_cast<float>(sum)) : form.origin - form.bias * sum;
    }

    MOEBLAS_INLINE static F load_as(Element element, const std::byte* from) {
        if (element == Element::kF32) return load<F>(from);
        return element == Element::kF16 ? Isa::load_halves(from) : as<F>(Isa::load_shorts(from) << 16);
    }

    MOEBLAS_INLINE static void store_as(Element element, std::byte* to, F values) {
        if (element == Element::kF32) return store(to, values);
        if (element == Element::kF16) return Isa::store_halves(to, values);
        const U bits = as<U>(values);
        const U rounded = bits + 0x7fff + (bits >> 16 & 1);
        Isa::store_shorts(to, (as<I>(bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16);
    }

    // Reads nothing beyond `count` elements.
    template <class Use>
    MOEBLAS_INLINE static void for_each_loaded(const void* from, Element element, int count, Use use) {
        const int width = element == Element::kF32 ? 4 : 2;
        const auto* bytes = static_cast<const std::byte*>(from);
        int at = 0;
        for (; at + kLanes <= count; at += kLanes) use(at, load_as(element, bytes + at * width));
        if (at == count) return;
        std::byte tail[sizeof(F)] = {};
        std::memcpy(tail, bytes + at * width, (count - at) * width);
        use(at, load_as(element, tail));
    }

    template <int kDistance, class Vector, int... kLane>
    MOEBLAS_INLINE static Vector swap_lanes(Vector values, std::integer_sequence<int, kLane...> /*lanes*/) {
        return __builtin_shufflevector(values, values, (kLane ^ kDistance)...);
    }

    // Leaves the result in every lane.
    template <int kDistance = kLanes / 2, class Vector, class Join>
    MOEBLAS_INLINE static Vector across_lanes(Vector values, Join join) {
        values = join(values, swap_lanes<kDistance>(values, std::make_integer_sequence<int, kLanes>()));
        if constexpr (kDistance > 1) return across_lanes<kDistance / 2>(values, join);
        return values;
    }

    MOEBLAS_INLINE static I larger(I a, I b) { return a > b ? a : b; }
    // Both keep a NaN.
    MOEBLAS_INLINE static F at_most(F values, F limit) { return limit < values ? limit : values; }
    MOEBLAS_INLINE static F at_least(F values, F limit) { return limit > values ? limit : values; }

    // e^x = 2^n * e^r with |r| <= ln(2) / 2, by the series to r^6: within 3e-7. Infinite from 88.4 on, and never below
    // e^-87.
    MOEBLAS_INLINE static F exp(F x) {
        x = at_least(at_most(x, splat<F>(89.0F)), splat<F>(-87.0F));
        const F shifted = Isa::fma(x, splat<F>(1.44269504F), splat<F>(kIntegerOrigin));
        const F n = shifted - kIntegerOrigin;
        const F r = Isa::fma(n, splat<F>(2.12194440e-4F), Isa::fma(n, splat<F>(-0.693359375F), x));
        constexpr float kSeries[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
        F sum = splat<F>(1.0F / 720);
        MOEBLAS_UNROLL for (const float coefficient : kSeries) sum = Isa::fma(sum, r, splat<F>(coefficient));
        return sum * as<F>((as<U>(shifted) + 127) << 23);
    }

    MOEBLAS_INLINE static F times_sigmoid(F factor, F x) { return factor / (1.0F + exp(-x)); }

    // limit * tanh(value / limit). Near 0, where the exponential's form cancels, it takes the series.
    MOEBLAS_INLINE static F soft_cap(F value, float limit) {
        const F z = value / limit;
        constexpr float kSeries[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F};
        F sum = splat<F>(62.0F / 2835);
        MOEBLAS_UNROLL for (const float coefficient : kSeries) sum = Isa::fma(sum, z * z, splat<F>(coefficient));
        return z * z < 0.09F ? value * sum : limit * (times_sigmoid(splat<F>(2.0F), z + z) - 1.0F);
    }

    // Abramowitz and Stegun's 7.1.26 for erfc: within 1e-7.
    MOEBLAS_INLINE static F normal_cdf(F x) {
        const F z = as<F>(as<U>(x) & 0x7fffffff) * 0.70710678F;
        const F t = 1.0F / Isa::fma(z, splat<F>(0.3275911F), splat<F>(1.0F));
        constexpr float kSeries[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
        F sum = splat<F>(1.061405429F);
        MOEBLAS_UNROLL for (const float coefficient : kSeries) sum = Isa::fma(sum, t, splat<F>(coefficient));
        const F tail = 0.5F * sum * t / exp(z * z);
        return x < 0.0F ? tail : 1.0F - tail;
    }
};

}  // namespace moeblas::impl::cpu
