#include "reference/compat.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/small_floats.hpp"
#include "os/parallel.hpp"
#include "reference/reference.hpp"

namespace moeblas::impl::reference {
namespace {

template <class T>
T at(const moeblas_buffer& buffer, int64_t index) {
    T value;
    std::memcpy(&value, static_cast<const std::byte*>(buffer.data) + buffer.offset + index * sizeof(T), sizeof(T));
    return value;
}

int64_t given_or(int64_t value, int64_t usual) { return value != 0 ? value : usual; }

double fp8(uint8_t byte, int mantissa_bits, bool fnuz) {
    const int top = (1 << (7 - mantissa_bits)) - 1;
    const int exponent = byte >> mantissa_bits & top;
    const int mantissa = byte % (1 << mantissa_bits);
    const double sign = byte >= 128 ? -1 : 1;
    if (fnuz ? byte == 128 : mantissa_bits == 3 ? byte % 128 == 127 : exponent == top && mantissa != 0)
        return std::numeric_limits<double>::quiet_NaN();
    if (!fnuz && mantissa_bits == 2 && exponent == top) return sign * std::numeric_limits<double>::infinity();
    const int bias = top / 2 + (fnuz ? 1 : 0);
    return sign * std::ldexp(mantissa + (exponent != 0 ? 1 << mantissa_bits : 0),
                             std::max(exponent, 1) - bias - mantissa_bits);
}

double element(const moeblas_buffer& buffer, moeblas_encoding encoding, int64_t index) {
    switch (encoding) {
        case MOEBLAS_ENCODING_F32:
            return at<float>(buffer, index);
        case MOEBLAS_ENCODING_F16:
            return f16_to_float(at<uint16_t>(buffer, index));
        case MOEBLAS_ENCODING_BF16:
            return bf16_to_float(at<uint16_t>(buffer, index));
        case MOEBLAS_ENCODING_INT8:
            return at<int8_t>(buffer, index);
        case MOEBLAS_ENCODING_UINT4_LESS_8_HIGH_FIRST:
            return (at<uint8_t>(buffer, index / 2) >> (index % 2 == 0 ? 4 : 0)) % 16 - 8;
        case MOEBLAS_ENCODING_E2M1_LOW_FIRST: {
            constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
            const int code = (at<uint8_t>(buffer, index / 2) >> (index % 2 == 0 ? 0 : 4)) % 16;
            return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
        }
        default:
            return fp8(at<uint8_t>(buffer, index), encoding <= MOEBLAS_ENCODING_E4M3_FNUZ ? 3 : 2,
                       encoding == MOEBLAS_ENCODING_E4M3_FNUZ || encoding == MOEBLAS_ENCODING_E5M2_FNUZ);
    }
}

// z[i][n] = the sum over k of a(i, k) * b(n, k). Each operand is read once.
template <class A, class B>
std::vector<double> multiply(int64_t rows, int64_t columns, int64_t depth, const A& a, const B& b) {
    std::vector<double> left(static_cast<size_t>(rows * depth));
    for (int64_t i = 0; i < rows * depth; ++i) left[i] = a(i / depth, i % depth);
    std::vector<double> z(static_cast<size_t>(rows * columns));
    const bool large = static_cast<double>(left.size()) * columns > kWorthThreads;
    for_each_index(columns, large ? 0 : 1, [&](int64_t n) {
        std::vector<double> right(static_cast<size_t>(depth));
        for (int64_t k = 0; k < depth; ++k) right[k] = b(n, k);
        for (int64_t i = 0; i < rows; ++i)
            z[i * columns + n] = std::transform_reduce(right.begin(), right.end(), left.begin() + i * depth, 0.0);
    });
    return z;
}

// The row that counts for a pair.
struct PairRow {
    int64_t row = -1, expert = -1;
};

// An operand of scaled_gemm, with its scales. `i` is g for A, and n for B.
struct Scaled {
    moeblas_scaled_operand format;
    moeblas_buffer values;
    bool k_is_contiguous;
    int64_t stride, expert_stride;
    moeblas_scale_table scales;
    int64_t spanned, depth;  // M or N, and K

    double operator()(int64_t expert, int64_t i, int64_t k) const {
        const int64_t index = expert * expert_stride + (k_is_contiguous ? i * stride + k : k * stride + i);
        const double value = element(values, format.encoding, index);
        if (format.scale_span == 0) return value;
        const int64_t span = i / format.scale_span;
        const int64_t group = k / given_or(format.scale_depth, depth);
        if (scales.expert_stride != 0 || scales.span_stride != 0 || scales.depth_stride != 0) {
            return value * at<float>(scales.values, expert * scales.expert_stride + span * scales.span_stride +
                                                        group * scales.depth_stride);
        }
        const int64_t groups = ceil_div(depth, given_or(format.scale_depth, depth));
        return value *
               at<float>(scales.values, (expert * groups + group) * ceil_div(spanned, format.scale_span) + span);
    }
};

std::vector<PairRow> name_pairs(const moeblas_scaled_gemm_desc& desc, const moeblas_scaled_gemm_args& args,
                                int64_t capacity) {
    std::vector<PairRow> pairs(static_cast<size_t>(args.tokens * desc.top_k));
    for (int64_t row = 0; row < std::min<int64_t>(capacity, at<int32_t>(args.tables.count, 0)); ++row) {
        const int64_t entry = at<uint32_t>(args.tables.sorted, row);
        const int64_t token = entry % (1 << 24);
        const int64_t slot = entry / (1 << 24);
        const int64_t expert = at<int32_t>(args.tables.experts, row / desc.block_rows);
        if (token < args.tokens && slot < desc.top_k && expert >= 0 && expert < desc.experts)
            pairs[token * desc.top_k + slot] = {row, expert};
    }
    return pairs;
}

// What C holds before the call.
void read_output(const moeblas_scaled_gemm_desc& desc, const moeblas_scaled_gemm_args& args, int64_t rows,
                 int64_t width, double* result) {
    const moeblas_encoding encoding = desc.c_type == MOEBLAS_F32   ? MOEBLAS_ENCODING_F32
                                      : desc.c_type == MOEBLAS_F16 ? MOEBLAS_ENCODING_F16
                                                                   : MOEBLAS_ENCODING_BF16;
    const bool by_rows = desc.c_major == MOEBLAS_ROW_MAJOR;
    const int64_t stride = given_or(args.stride_c, by_rows ? width : rows);
    for (int64_t i = 0; i < rows; ++i) {
        for (int64_t n = 0; n < width; ++n)
            result[i * width + n] = element(args.c, encoding, by_rows ? i * stride + n : n * stride + i);
    }
}

// Turns one pair's products into its share of a row of C.
void finish_pair(const moeblas_scaled_gemm_desc& desc, const moeblas_scaled_gemm_args& args, PairRow pair,
                 const double* products, double* c) {
    const auto z = [&](int64_t n) {
        return products[n] + (args.bias.data != nullptr ? at<float>(args.bias, pair.expert * desc.n + n) : 0);
    };
    const bool as_is = desc.activation == MOEBLAS_GATE_AS_IS;
    const Gating gating{as_is ? MOEBLAS_IDENTITY : desc.activation, desc.limit, desc.alpha};
    const int64_t width = desc.kind == MOEBLAS_GATE_UP ? desc.n / 2 : desc.n;
    for (int64_t n = 0; n < width; ++n) {
        if (desc.kind == MOEBLAS_DOWN) {
            c[n] += z(n) * (args.tables.weights.data != nullptr ? at<float>(args.tables.weights, pair.row) : 1);
        } else {
            c[n] = gate_factor(gating, z(n));
            if (desc.kind == MOEBLAS_GATE_UP && !as_is) c[n] *= up_factor(gating, z(n + width));
        }
    }
}

}  // namespace

void q8_gemm(const moeblas_q8_gemm_desc& desc, const moeblas_q8_gemm_args& args, double* result) {
    const int64_t m = args.tokens;
    const int64_t lda = given_or(args.lda, desc.transpose_a != 0 ? m : desc.k);
    const int64_t ldb = given_or(desc.ldb, desc.transpose_b != 0 ? desc.k : desc.n);
    const int64_t ldc = given_or(args.ldc, desc.n);
    const double alpha = desc.k == 0 ? 0 : args.alpha != nullptr ? *args.alpha : 1;
    const auto a = [&](int64_t i, int64_t k) {
        return at<float>(args.a, desc.transpose_a != 0 ? k * lda + i : i * lda + k);
    };
    const auto b = [&](int64_t n, int64_t k) {
        const int64_t index = desc.transpose_b != 0 ? n * ldb + k : k * ldb + n;
        const double scale = f16_to_float(at<uint16_t>(args.b, 17 * (index / 32)));
        return scale * at<int8_t>(args.b, 34 * (index / 32) + 2 + index % 32);
    };
    const std::vector<double> z = multiply(m, desc.n, alpha != 0 ? desc.k : 0, a, b);
    for (int64_t i = 0; i < m * desc.n; ++i) {
        const double old = args.beta != 0 ? at<float>(args.c, i / desc.n * ldc + i % desc.n) : 0;
        result[i] = alpha * z[i] + args.beta * old;
    }
}

void grouped_gemm(const moeblas_grouped_gemm_desc& desc, const moeblas_grouped_gemm_args& args, double* result) {
    const int64_t pairs = args.tokens * desc.top_k;
    const int64_t blocks = desc.k / 32;
    const int64_t tiles = given_or(args.tables.capacity, pairs / 32 + desc.experts);
    std::vector<PairRow> named(static_cast<size_t>(pairs));
    for (int64_t row = 0; row < 32 * std::min<int64_t>(tiles, at<int32_t>(args.tables.count, 0)); ++row) {
        const int64_t position = at<uint32_t>(args.tables.positions, row);
        const int64_t expert = at<uint16_t>(args.tables.experts, row / 32);
        if (position < pairs && expert < desc.experts) named[position] = {row, expert};
    }
    const bool large = static_cast<double>(pairs * desc.n) * desc.k > kWorthThreads;
    for_each_index(pairs * desc.n, large ? 0 : 1, [&](int64_t i) {
        const PairRow pair = named[i / desc.n];
        const int64_t n = i % desc.n;
        result[i] = pair.row < 0 ? at<float>(args.y, i) : 0;
        for (int64_t b = 0; pair.row >= 0 && b < blocks; ++b) {
            int64_t dot = 0;
            for (int64_t k = 32 * b; k < 32 * b + 32; ++k) {
                const auto word = at<uint32_t>(args.weight_codes, (pair.expert * desc.k + k) / 8 * desc.n + n);
                dot += int64_t{word >> k % 8 * 4 & 15} * at<int8_t>(args.planes.codes, pair.row * desc.k + k);
            }
            const double dw = f16_to_float(at<uint16_t>(args.weight_scales, (pair.expert * blocks + b) * desc.n + n));
            const double scale = f16_to_float(at<uint16_t>(args.planes.scales, pair.row * blocks + b));
            const double sum = f16_to_float(at<uint16_t>(args.planes.sums, pair.row * blocks + b));
            result[i] += dw * (scale * static_cast<double>(dot) - 8 * sum);
        }
    });
}

void scaled_gemm(const moeblas_scaled_gemm_desc& desc, const moeblas_scaled_gemm_args& args, double* result) {
    const bool down = desc.kind == MOEBLAS_DOWN;
    const int64_t pairs = args.tokens * desc.top_k;
    const int64_t width = desc.kind == MOEBLAS_GATE_UP ? desc.n / 2 : desc.n;
    const int64_t capacity = given_or(args.tables.capacity, pairs + int64_t{desc.experts} * (desc.block_rows - 1));
    const bool a_by_rows = desc.a.major == MOEBLAS_ROW_MAJOR;
    const bool b_by_columns = desc.b.major == MOEBLAS_COLUMN_MAJOR;
    const int64_t stride_a = given_or(args.stride_a, a_by_rows ? desc.k : down ? pairs : args.tokens);
    const int64_t stride_b = given_or(desc.stride_b, b_by_columns ? desc.k : desc.n);
    const int64_t stride_e = given_or(desc.stride_e, desc.n * desc.k);
    const Scaled a{desc.a, args.a, a_by_rows, stride_a, 0, args.a_scales, capacity, desc.k};
    const Scaled b{desc.b, args.b, b_by_columns, stride_b, stride_e, args.b_scales, desc.n, desc.k};

    read_output(desc, args, down ? args.tokens : pairs, width, result);
    const std::vector<PairRow> named = name_pairs(desc, args, capacity);
    std::vector<std::vector<int64_t>> by_expert(static_cast<size_t>(desc.experts));
    for (int64_t position = 0; position < pairs; ++position) {
        if (named[position].row >= 0) by_expert[named[position].expert].push_back(position);
    }
    for (int64_t expert = 0; expert < desc.experts; ++expert) {
        const std::vector<int64_t>& positions = by_expert[expert];
        if (positions.empty()) continue;
        const std::vector<double> z = multiply(
            std::ssize(positions), desc.n, desc.k,
            [&](int64_t i, int64_t k) { return a(0, down ? positions[i] : positions[i] / desc.top_k, k); },
            [&](int64_t n, int64_t k) { return b(expert, n, k); });
        for (const double* products = z.data(); const int64_t position : positions) {
            finish_pair(desc, args, named[position], products,
                        result + (down ? position / desc.top_k : position) * width);
            products += desc.n;
        }
    }
}

}  // namespace moeblas::impl::reference
