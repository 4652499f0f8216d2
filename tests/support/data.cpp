#include "support/data.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/small_floats.hpp"

namespace moeblas::test {
namespace {

float uniform(Random& random, float least, float most) { return std::uniform_real_distribution(least, most)(random); }

void put(uint8_t* to, auto value) { std::memcpy(to, &value, sizeof(value)); }

using Run = std::pair<int, uint8_t>;

std::vector<Run> joined(std::vector<Run> first, const std::vector<Run>& second) {
    for (const Run& run : second) first.push_back(run);
    return first;
}

// What a test must know of a type to make sensible blocks of it.
struct BlockRecipe {
    // Stores a block's scale, or a float type's value.
    void (*set_scale)(uint8_t* block, float scale);
    // The RMS of random codes under a scale of 1.
    float code_rms;
    // Runs of {bytes, value} that make every weight 1 times the scale. They start at the block's first byte.
    std::vector<Run> ones;
    // Changes random bytes, after set_scale, into what a quantizer might have written.
    void (*tidy)(uint8_t* block, float scale) = [](uint8_t*, float) {};
};

template <int kAt>
void put_f16(uint8_t* block, float value) {
    put(block + kAt, impl::float_to_f16(value));
}

void put_f32(uint8_t* block, float value) { put(block, value); }

// The IQ1 types have no weight of 1, so their scale is eight times that of the others.
void put_iq1_m_scale(uint8_t* block, float scale) {
    for (int i = 0; i < 4; ++i)
        block[49 + 2 * i] = (block[49 + 2 * i] & 15) | impl::float_to_f16(8 * scale) >> 4 * i << 4;
}

uint8_t e4m3_near(float value, uint8_t least) {
    static const std::vector<float> sizes = [] {
        std::vector<float> all(0x7f);
        for (size_t byte = 0; byte < all.size(); ++byte) all[byte] = impl::e4m3_to_float(byte);
        return all;
    }();
    return std::upper_bound(sizes.begin() + least + 1, sizes.end(), std::abs(value) * 1.05F) - sizes.begin() - 1;
}

void put_e4m3(uint8_t* block, float value) { *block = e4m3_near(value, 0) | (value < 0 ? 0x80 : 0); }

void put_nvfp4_scales(uint8_t* block, float scale) { std::fill_n(block, 4, e4m3_near(scale, 1)); }

template <int kBytes>
void avoid_e4m3_nan(uint8_t* block, float /*scale*/) {
    for (int i = 4; i < kBytes; ++i) block[i] -= block[i] % 128 == 0x7f ? 1 : 0;
}

// A quantizer's minimum centres the weights, and follows its group's scale. Here they differ in their low bits only.
template <int kLargestCode>
void centre_k_quant(uint8_t* block, float scale) {
    put_f16<2>(block, scale * kLargestCode / 2);
    uint8_t* twelve = block + 4;
    for (int i = 0; i < 4; ++i) {
        twelve[4 + i] = (twelve[i] & 0xf8) | (twelve[4 + i] & 7);
        twelve[8 + i] = (twelve[8 + i] & 0x7f) | (twelve[8 + i] & 8) << 4;
    }
}

void centre_q2_k(uint8_t* block, float scale) {
    put_f16<82>(block, scale * 1.5F);
    for (int g = 0; g < 16; ++g) block[g] = (block[g] & 0x3f) | (block[g] & 12) << 4;
}

template <int kLargestCode>
void centre_by_minimum(uint8_t* block, float scale) {
    put_f16<2>(block, -scale * kLargestCode / 2);
}

// Mostly near the middle, and now and then at either end. The scale makes up for that, so all blocks are of one size.
template <int kAt>
void limit_zero_point(uint8_t* block, float scale) {
    block[kAt] = block[kAt] < 34 ? block[kAt] % 17 : 6 + block[kAt] % 4;
    (kAt == 2 ? put_f16<0> : put_f32)(block, scale / std::hypot(1.0F, (block[kAt] - 7.5F) / 4.6F));
}

void limit_byte_zero_point(uint8_t* block, float scale) {
    block[4] = block[4] < 16 ? block[4] * 17 : 112 + block[4] % 32;
    put_f32(block, scale / std::hypot(1.0F, (block[4] - 127.5F) / 74));
}

// Several bytes have the same digits in base 3. Only the least is written, and only it survives unpacking.
void round_to_ternary(uint8_t* block, float /*scale*/) {
    for (int j = 0; j < 52; ++j) {
        const int digits = j < 48 ? block[j] * 243 / 256 : block[j] * 81 / 256 * 3;
        block[j] = (digits * 256 + 242) / 243;
    }
}

BlockRecipe recipe_for(moeblas_type type) {
    switch (type) {
        case MOEBLAS_F32:
            return {put_f32, 1};
        case MOEBLAS_F16:
            return {put_f16<0>, 1};
        case MOEBLAS_BF16:
            return {[](uint8_t* block, float value) { put(block, impl::float_to_bf16(value)); }, 1};
        case MOEBLAS_F8_E4M3:
            return {put_e4m3, 1};
        case MOEBLAS_Q1_0:
            return {put_f16<0>, 1, {{18, 0xff}}};
        case MOEBLAS_Q2_0:
            return {put_f16<0>, 1.22F, {{18, 0xaa}}};
        case MOEBLAS_Q4_0:
            return {put_f16<0>, 4.6F, {{18, 0x99}}};
        case MOEBLAS_Q4_1:
            return {put_f16<0>, 4.6F, {{4, 0}, {16, 0x11}}, centre_by_minimum<15>};
        case MOEBLAS_Q5_0:
            return {put_f16<0>, 9.2F, {{6, 0xff}, {16, 0x11}}};
        case MOEBLAS_Q5_1:
            return {put_f16<0>, 9.2F, {{8, 0}, {16, 0x11}}, centre_by_minimum<31>};
        case MOEBLAS_Q8_0:
            return {put_f16<0>, 74, {{34, 1}}};
        case MOEBLAS_Q2_K:
            return {put_f16<80>, 10, {{16, 1}, {64, 0x55}}, centre_q2_k};
        case MOEBLAS_Q3_K:
            return {put_f16<108>, 43, {{32, 0xff}, {64, 0x55}, {8, 0x11}, {4, 0xaa}}};
        case MOEBLAS_Q4_K:
            return {put_f16<0>, 172, {{4, 0}, {4, 1}, {4, 0}, {4, 1}, {128, 0x11}}, centre_k_quant<15>};
        case MOEBLAS_Q5_K:
            return {put_f16<0>, 345, {{4, 0}, {4, 1}, {4, 0}, {4, 1}, {32, 0}, {128, 0x11}}, centre_k_quant<31>};
        case MOEBLAS_Q6_K:
            return {put_f16<208>, 1366, {{128, 0x11}, {64, 0xaa}, {16, 1}}};
        // Entry 1029 of their codebook is all zeros, which the shift makes an eighth.
        case MOEBLAS_IQ1_S:
            return {[](uint8_t* block, float scale) { put_f16<0>(block, 8 * scale); }, 60,
                    joined({{34, 5}}, repeated<Run>({{1, 0x24}, {1, 0x9}}, 8))};
        case MOEBLAS_IQ1_M:
            return {put_iq1_m_scale, 60, {{32, 5}, {16, 0x44}}};
        case MOEBLAS_IQ2_XXS:
        case MOEBLAS_IQ2_XS:
        case MOEBLAS_IQ2_S:
            return {put_f16<0>, 52};
        case MOEBLAS_IQ3_XXS:
            return {put_f16<0>, 150};
        case MOEBLAS_IQ3_S:
            return {put_f16<0>, 145};
        case MOEBLAS_IQ4_NL:
            return {put_f16<0>, 67, {{18, 0x88}}};
        case MOEBLAS_IQ4_XS:
            return {put_f16<0>, 1240, {{4, 0xaa}, {4, 0x11}, {128, 0x88}}};
        case MOEBLAS_TQ1_0:
            return {put_f16<52>, 0.82F, {{48, 255}, {4, 253}}, round_to_ternary};
        case MOEBLAS_TQ2_0:
            return {put_f16<64>, 1.22F, {{64, 0xaa}}};
        case MOEBLAS_MXFP4:
            return {[](uint8_t* block, float scale) { block[0] = std::lround(std::log2(std::abs(scale))) + 127; },
                    2.9F,
                    {{17, 0x22}}};
        case MOEBLAS_NVFP4:
            return {put_nvfp4_scales, 2.9F, {{36, 0x22}}, [](uint8_t* block, float) {
                        for (int g = 1; g < 4; ++g) block[g] += block[4 + g] % 3 - 1;
                    }};
        case MOEBLAS_FP8:
            return {put_f32, 100, {{132, 0x38}}, avoid_e4m3_nan<132>};
        case MOEBLAS_FP8_G32:
            return {put_f32, 100, {{36, 0x38}}, avoid_e4m3_nan<36>};
        case MOEBLAS_INT8_G32:
            return {put_f32, 74, {{5, 200}, {32, 201}}, limit_byte_zero_point};
        case MOEBLAS_INT4_G32:
            return {put_f16<0>, 4.6F, {{3, 8}, {16, 0x99}}, limit_zero_point<2>};
        case MOEBLAS_INT4_G128:
            return {put_f32, 4.6F, {{5, 8}, {64, 0x99}}, limit_zero_point<4>};
        default:
            throw std::logic_error(std::string("the tests have no block recipe for ") + describe_type(type).name);
    }
}

}  // namespace

std::vector<float> gaussian(Random& random, int64_t count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = normal(random);
    return values;
}

std::vector<float> inputs(Random& random, int64_t rows, int64_t columns, Inputs kind, moeblas_type type) {
    std::vector<float> values = gaussian(random, rows * columns);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t column = i % columns;
        if (kind == Inputs::kOutliers && column % 200 == 100) values[i] *= 30;
        if (kind == Inputs::kLossless) {
            const float steps = column % 32 == 0 ? std::copysign(127.0F, values[i]) : std::round(values[i] * 32);
            values[i] = std::clamp(steps, -127.0F, 127.0F) / 32;
        }
    }
    return rounded(std::move(values), type);
}

std::vector<float> rounded(std::vector<float> values, moeblas_type type) {
    for (float& value : values) {
        if (type == MOEBLAS_F16) value = impl::f16_to_float(impl::float_to_f16(value));
        if (type == MOEBLAS_BF16) value = impl::bf16_to_float(impl::float_to_bf16(value));
    }
    return values;
}

std::vector<int32_t> skewed_ids(Random& random, int64_t tokens, int32_t top_k, int32_t experts) {
    const std::vector<int32_t> absent = {-1, experts, INT32_MAX, INT32_MIN};
    std::vector<int32_t> ids(tokens * top_k);
    for (int64_t t = 0; t < tokens; ++t) {
        const std::span slots(&ids[t * top_k], top_k);
        for (int32_t& id : slots) {
            id = static_cast<int32_t>(experts > 3 ? 2 + random() % (experts - 3) : random() % experts);
            if (random() % 40 == 0) id = absent[random() % absent.size()];
        }
        if (t % 10 != 0) slots[0] = 0;
        if (t % 2 == 0 && top_k > 1) slots[1] = 1;
        std::ranges::shuffle(slots, random);
    }
    return ids;
}

std::vector<float> routing_weights(Random& random, int64_t pairs) {
    std::vector<float> weights(pairs);
    for (float& weight : weights) weight = uniform(random, 0.4F, 0.8F);
    return weights;
}

Tensor::Tensor(moeblas_type type, int64_t experts, int64_t rows, int64_t columns)
    : type(type),
      experts(experts),
      rows(rows),
      columns(columns),
      bytes(experts * rows * moeblas::row_bytes(describe_type(type), columns)) {}

Tensor& Tensor::scramble(Random& random) {
    for (size_t at = 0; at < bytes.size(); at += 8) {
        const uint64_t bits = random();
        std::memcpy(&bytes[at], &bits, std::min<size_t>(8, bytes.size() - at));
    }
    for (size_t at = 0; type == MOEBLAS_TQ1_0 && at < bytes.size(); at += 54) round_to_ternary(&bytes[at], 0);
    return *this;
}

Tensor& Tensor::randomize(Random& random) {
    scramble(random);
    const moeblas_type_info info = describe_type(type);
    const BlockRecipe recipe = recipe_for(type);
    const float typical = 1 / (recipe.code_rms * std::sqrt(static_cast<float>(columns)));
    for (size_t at = 0; at < bytes.size(); at += info.block_bytes) {
        const float draw = uniform(random, -1, 1);
        const float scale = typical * (info.block_values == 1 ? draw * 1.73F : std::copysign(0.7F, draw) + draw * 0.6F);
        recipe.set_scale(&bytes[at], scale);
        recipe.tidy(&bytes[at], scale);
    }
    return *this;
}

Tensor& Tensor::fill(const std::function<float(int64_t, int64_t)>& value) {
    const BlockRecipe recipe = recipe_for(type);
    std::vector<uint8_t> block;
    for (const auto& [count, byte] : recipe.ones) block.insert(block.end(), count, byte);
    block.resize(describe_type(type).block_bytes);
    const int64_t stride = row_bytes();
    for (int64_t row = 0; row < experts * rows; ++row) {
        recipe.set_scale(block.data(), value(row / rows, row % rows));
        for (int64_t at = 0; at < stride; at += std::ssize(block)) std::ranges::copy(block, &bytes[row * stride + at]);
    }
    return *this;
}

Tensor& Tensor::fill(float value) {
    return fill([value](int64_t, int64_t) { return value; });
}

const moeblas_experts* Experts::get() {
    described = {gate ? gate->get() : moeblas_tensor{}, up.get(), down.get()};
    described.experts =
        sized(moeblas_experts{0, gate ? &described.gate : nullptr, &described.up, &described.down, or_null(gate_bias),
                              or_null(up_bias), or_null(down_bias), activation, limit, alpha, or_null(gate_scales),
                              or_null(up_scales), or_null(down_scales), or_null(gate_order), or_null(up_order)});
    return &described.experts;
}

moeblas_status status_of(const std::function<void()>& work) {
    try {
        work();
        return MOEBLAS_OK;
    } catch (const Error& error) {
        return error.status();
    } catch (const std::bad_alloc&) {
        return MOEBLAS_OUT_OF_MEMORY;
    }
}

}  // namespace moeblas::test
