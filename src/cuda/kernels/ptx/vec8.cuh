// Eight neighbouring values of a view, as 16-byte accesses where the row allows.
#pragma once

#include "cuda/kernels/ptx/elements.cuh"

namespace moeblas::impl::cuda {

struct Vec8 {
    float values[8];
};

MOEBLAS_DEVICE std::byte* address_of(const View& view, int64_t row, int column) {
    return view.address.pointer() + (row * view.stride + column) * element_bytes(view.element);
}

MOEBLAS_DEVICE bool is_vector(const std::byte* address, int count) {
    return count >= 8 && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

MOEBLAS_DEVICE Vec8 widen(Element element, uint4 pairs) {
    const float2 wide[4] = {widen_pair(element, pairs.x), widen_pair(element, pairs.y), widen_pair(element, pairs.z),
                            widen_pair(element, pairs.w)};
    return bits_as<Vec8>(wide);
}

// Only the first `count` values exist.
MOEBLAS_DEVICE Vec8 load_vec8(const View& view, int64_t row, int column, int count) {
    const std::byte* address = address_of(view, row, column);
    if (is_vector(address, count)) {
        const auto* words = reinterpret_cast<const uint4*>(address);
        if (view.element != Element::kF32) return widen(view.element, *words);
        const uint4 both[2] = {words[0], words[1]};
        return bits_as<Vec8>(both);
    }
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < 8; ++i) vec.values[i] = i < count ? load_element(view, row, column + i) : 0;
    return vec;
}

MOEBLAS_DEVICE void store_vec8(const View& view, int64_t row, int column, int count, const Vec8& vec) {
    std::byte* address = address_of(view, row, column);
    const float* v = vec.values;
    if (!is_vector(address, count)) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (i < count) store_element(view, row, column + i, v[i]);
        }
    } else if (view.element == Element::kF32) {
        reinterpret_cast<float4*>(address)[0] = {v[0], v[1], v[2], v[3]};
        reinterpret_cast<float4*>(address)[1] = {v[4], v[5], v[6], v[7]};
    } else {
        const auto pair = [&](int i) { return narrow_pair(view.element, v[i], v[i + 1]); };
        *reinterpret_cast<uint4*>(address) = {pair(0), pair(2), pair(4), pair(6)};
    }
}

}  // namespace moeblas::impl::cuda
