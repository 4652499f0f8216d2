#include "support/data.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "base/small_floats.hpp"

namespace moeblas::test {
namespace {

float uniform(Random& random, float least, float most) { return std::uniform_real_distribution(least, most)(random); }

void put(uint8_t* to, auto value) { std::memcpy(to, &value, sizeof(value)); }

// What a test must know of a type to make sensible blocks of it.
struct BlockRecipe {
    // Stores a block's scale, or a float type's value.
    void (*set_scale)(uint8_t* block, float scale);
    // The RMS of random codes under a scale of 1.
    float code_rms;
    // Runs of {bytes, value} that make every weight 1 times the scale. They start at the block's first byte.
    std::vector<std::pair<int, uint8_t>> ones;
    // Where a minimum's f16 scale follows the scale: the ratio between them that centres the weights.
    float centre = 0;
};

BlockRecipe recipe_for(moeblas_type type) {
    const auto f16_first = [](uint8_t* block, float scale) { put(block, impl::float_to_f16(scale)); };
    switch (type) {
        case MOEBLAS_F32:
            return {[](uint8_t* block, float value) { put(block, value); }, 1};
        case MOEBLAS_F16:
            return {f16_first, 1};
        case MOEBLAS_BF16:
            return {[](uint8_t* block, float value) { put(block, impl::float_to_bf16(value)); }, 1};
        case MOEBLAS_Q4_0:
            return {f16_first, 4.6F, {{18, 0x99}}};
        case MOEBLAS_Q5_0:
            return {f16_first, 9.2F, {{6, 0xff}, {16, 0x11}}};
        case MOEBLAS_Q8_0:
            return {f16_first, 74, {{34, 1}}};
        case MOEBLAS_Q4_K:
            return {f16_first, 172, {{4, 0}, {4, 1}, {4, 0}, {4, 1}, {128, 0x11}}, 7.5F};
        case MOEBLAS_Q5_K:
            return {f16_first, 345, {{4, 0}, {4, 1}, {4, 0}, {4, 1}, {32, 0}, {128, 0x11}}, 15.5F};
        case MOEBLAS_Q6_K:
            return {[](uint8_t* block, float scale) { put(block + 208, impl::float_to_f16(scale)); },
                    1366,
                    {{128, 0x11}, {64, 0xaa}, {16, 1}}};
        case MOEBLAS_MXFP4:
            return {[](uint8_t* block, float scale) { block[0] = std::lround(std::log2(std::abs(scale))) + 127; },
                    2.9F,
                    {{17, 0x22}}};
        default:
            throw std::logic_error(std::string("the tests have no block recipe for ") + describe_type(type).name);
    }
}

// A quantizer's minimum follows its group's scale. Here they differ in their low three bits only.
void tie_minimums_to_scales(uint8_t* twelve) {
    for (int i = 0; i < 4; ++i) {
        twelve[4 + i] = (twelve[i] & 0xf8) | (twelve[4 + i] & 7);
        twelve[8 + i] = (twelve[8 + i] & 0x7f) | (twelve[8 + i] & 8) << 4;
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
    for (int64_t row = 0; kind == Inputs::kOutliers && row < rows; ++row) {
        const std::span token(&values[row * columns], columns);
        const double rms = std::sqrt(std::inner_product(token.begin(), token.end(), token.begin(), 0.0) / columns);
        for (float& value : token) value /= rms;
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
      bytes(experts * rows * columns / describe_type(type).block_values * describe_type(type).block_bytes) {}

Tensor& Tensor::scramble(Random& random) {
    for (size_t at = 0; at < bytes.size(); at += 8) {
        const uint64_t bits = random();
        std::memcpy(&bytes[at], &bits, std::min<size_t>(8, bytes.size() - at));
    }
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
        if (recipe.centre != 0) {
            recipe.set_scale(&bytes[at + 2], scale * recipe.centre);
            tie_minimums_to_scales(&bytes[at + 4]);
        }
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
                              or_null(up_bias), or_null(down_bias), activation, limit, alpha});
    return &described.experts;
}

}  // namespace moeblas::test
