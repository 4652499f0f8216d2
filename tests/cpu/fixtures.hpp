#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <ostream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "base/small_floats.hpp"
#include "cpu/pack/weights.hpp"
#include "cpu/plans.hpp"
#include "formats/formats.hpp"

namespace moeblas::impl {

inline void PrintTo(const Format& format, std::ostream* out) { *out << format.name; }

namespace cpu {

inline void PrintTo(const InstructionSet& set, std::ostream* out) { *out << set.name; }

inline std::string test_name(const InstructionSet& set) {
    std::string name = set.name;
    std::replace(name.begin(), name.end(), '-', '_');
    return name;
}

inline std::vector<float> gaussian(int64_t count, uint32_t seed = 1) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    for (float& value : values) value = normal(random);
    return values;
}

inline double relative_error(const std::vector<float>& got, const std::vector<double>& exact) {
    double error = 0, norm = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
        error += (got.at(i) - exact[i]) * (got.at(i) - exact[i]);
        norm += exact[i] * exact[i];
    }
    return std::sqrt(error / norm);
}

template <class T>
View view(const T* data, int64_t stride) {
    return {{const_cast<T*>(data)}, stride, std::is_same_v<T, float> ? Element::kF32 : Element::kI32};
}

// Filled with NaNs, so that a read of something never written shows.
class Workspace {
public:
    explicit Workspace(int64_t bytes) : pages_(bytes + 1) { std::memset(pages_.data(), 0xff, bytes); }
    Address address() const { return {pages_.data()}; }

private:
    Pages pages_;
};

// Random weights with ordinary scales.
class Matrices {
public:
    Matrices(const Format& format, const Shape& shape)
        : format_(format), shape_(shape), bytes_(shape.experts * shape.rows * format.row_bytes(shape.columns)) {
        randomize_bits();
        edit([&](int64_t /*row*/, const Planes& planes) { tame(planes); });
    }

    void randomize_bits() {
        for (std::byte& byte : bytes_) byte = static_cast<std::byte>(random_() >> 8);
    }

    template <class Edit>
    void edit(Edit change) {
        PlaneRows planes(format_.layout, 1, shape_.columns);
        for (int64_t row = 0; row < shape_.experts * shape_.rows; ++row) {
            format_.codec.split(tensor().row(0, row), shape_.columns, planes[0]);
            change(row, planes[0]);
            format_.codec.join(planes[0], shape_.columns, mutable_tensor().row(0, row));
        }
    }

    const std::vector<std::byte>& bytes() const { return bytes_; }
    HostTensor tensor() const { return describe_at(bytes_.data()); }
    MutableHostTensor mutable_tensor() { return describe_at(bytes_.data()); }

    std::unique_ptr<CpuWeights> pack(const InstructionSet& set, const PackOptions& options = {}) const {
        if (!paths_.contains(set.kernels))
            paths_[set.kernels] = find_fast_paths(format_.layout, format_.codec, *set.kernels);
        return std::make_unique<CpuWeights>(tensor(), options, paths_[set.kernels], *set.kernels, 1);
    }

    // Of the first expert.
    std::vector<double> product(std::span<const float> x) const {
        const int64_t tokens = std::ssize(x) / shape_.columns;
        std::vector<double> y(tokens * shape_.rows);
        std::vector<float> weights(shape_.columns);
        for (int64_t row = 0; row < shape_.rows; ++row) {
            format_.decode(tensor().row(0, row), shape_.columns, weights.data());
            for (int64_t token = 0; token < tokens; ++token) {
                double& sum = y[token * shape_.rows + row];
                for (int64_t k = 0; k < shape_.columns; ++k) sum += double{weights[k]} * x[token * shape_.columns + k];
            }
        }
        return y;
    }

private:
    template <class Byte>
    BasicHostTensor<Byte> describe_at(Byte* data) const {
        const int64_t row_bytes = format_.row_bytes(shape_.columns);
        return {format_.layout, format_.codec, shape_, data, row_bytes, shape_.rows * row_bytes};
    }

    // Replaces every float, since random bits make infinities.
    void tame(const Planes& planes) {
        const Layout& layout = format_.layout;
        const auto fill = [&](void* plane, int64_t count, auto convert) {
            for (int64_t i = 0; i < count; ++i) {
                const auto bits = convert(std::uniform_real_distribution<float>(-0.01F, 0.01F)(random_));
                std::memcpy(static_cast<std::byte*>(plane) + i * sizeof(bits), &bits, sizeof(bits));
            }
        };
        const int64_t groups = ceil_div(shape_.columns, layout.group);
        if (layout.codes == Codes::kF32) fill(planes.codes, groups, [](float value) { return value; });
        if (layout.codes == Codes::kF16) fill(planes.codes, groups, float_to_f16);
        if (layout.codes == Codes::kBf16) fill(planes.codes, groups, float_to_bf16);
        if (layout.scales == Scales::kF16) fill(planes.scales, groups, float_to_f16);
        if (layout.scales == Scales::kF16 && layout.has_minimum()) fill(planes.minimums, groups, float_to_f16);
        if (layout.scales == Scales::kF32) fill(planes.scales, groups, [](float value) { return value; });
        for (int64_t i = 0; layout.offsets == Offsets::kZeroPoint && i < groups; ++i)
            planes.minimums[i] %= (1 << layout.bits) + 1;
        for (int64_t i = 0; layout.codes == Codes::kE4m3 && i < shape_.columns; ++i) {
            if (std::isnan(e4m3_to_float(planes.codes[i]))) --planes.codes[i];
        }
        if (layout.scales == Scales::kE8m0) fill(planes.scales, groups, [](float v) { return uint8_t(120 + 200 * v); });
        if (layout.scales == Scales::kTwoLevel) {
            fill(planes.super_scales, shape_.columns / kSuperblock, float_to_f16);
            fill(planes.super_minimums, shape_.columns / kSuperblock, float_to_f16);
        }
    }

    Format format_;
    Shape shape_;
    std::vector<std::byte> bytes_;
    std::minstd_rand random_;
    mutable std::map<const Kernels*, FastPaths> paths_;
};

}  // namespace cpu
}  // namespace moeblas::impl
