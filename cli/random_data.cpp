#include "random_data.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "text.hpp"

namespace moeblas::cli {
namespace {

using Bytes = std::vector<std::byte>;

// Blocks repeat after about this many values.
constexpr int64_t kDistinctValues = 1 << 20;

// About, and with a fraction. E4M3 counts in steps of 2^-9 up to byte 16, then in eighths of a binade.
double e4m3_byte(double size) {
    const double steps = size * 512;
    return steps < 16 ? steps : 8 * std::log2(steps) - 16;
}

// Makes realistic blocks of any quantized type without knowing its format. Random bytes are a valid block, but one
// with an absurd scale. So it searches for a few that decode to the right size, finds which of their bytes decide that
// size, and from then on draws only the others.
class BlockMaker {
public:
    BlockMaker(const moeblas_type_info& type, double deviation, Random& random)
        : type_(type), deviation_(deviation), random_(random) {
        constexpr int64_t kModels = 6;
        constexpr int64_t kTrials = 4 * kModels;
        models_ = collect(kModels, [&](int64_t count) { return random_blocks(count); });
        for (int64_t byte = 0; byte < type.block_bytes; ++byte) {
            Bytes changed;
            while (std::ssize(changed) < kTrials * type.block_bytes)
                changed.insert(changed.end(), models_.begin(), models_.end());
            for (int64_t trial = 0; trial < kTrials; ++trial) {
                changed[trial * type.block_bytes + byte] = static_cast<std::byte>(random());
            }
            tidy(changed);
            const std::vector<Moments> all = moments(changed);
            const auto spoilt = std::count_if(all.begin(), all.end(), [&](Moments m) { return !m.size_within(2); });
            if (spoilt > kTrials / 4) scale_bytes_.push_back(byte);
        }
    }

    Bytes make(int64_t count) {
        return collect(count, [&](int64_t wanted) {
            Bytes blocks = random_blocks(wanted);
            for (int64_t block = 0; block < wanted; ++block) {
                const int64_t model = random_() % (models_.size() / type_.block_bytes);
                for (const int64_t byte : scale_bytes_) {
                    blocks[block * type_.block_bytes + byte] = models_[model * type_.block_bytes + byte];
                }
            }
            return blocks;
        });
    }

private:
    // Of a block's values, in units of the deviation that is wanted.
    struct Moments {
        double mean = 0, mean_square = 0;
        bool size_within(double factor) const {
            return mean_square < factor * factor && mean_square * factor * factor > 1;
        }
    };

    Bytes random_blocks(int64_t count) {
        Bytes bytes(count * type_.block_bytes);
        for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
            const uint64_t bits = random_();
            std::memcpy(&bytes[at], &bits, std::min(sizeof(bits), bytes.size() - at));
        }
        tidy(bytes);
        return bytes;
    }

    // What a search would not find: bytes that a type forbids, and NVFP4's four scales at once.
    void tidy(Bytes& blocks) const {
        for (size_t at = 0; at < blocks.size(); at += type_.block_bytes) {
            const std::span block(reinterpret_cast<uint8_t*>(&blocks[at]), type_.block_bytes);
            if (type_.type == MOEBLAS_INT4_G32 || type_.type == MOEBLAS_INT4_G128) {
                uint8_t& zero_point = block[block.size() - type_.block_values / 2 - 1];
                zero_point = 7 + zero_point % 2;
            } else if (type_.type == MOEBLAS_INT8_G32) {
                block[4] = 127 + block[4] % 2;
            } else if (type_.type == MOEBLAS_FP8 || type_.type == MOEBLAS_FP8_G32) {
                // The top four binades, without NaN.
                for (uint8_t& code : block.subspan(4)) code = (code & 0x80) | std::min(0x60 | (code & 0x1f), 0x7e);
            } else if (type_.type == MOEBLAS_TQ2_0) {
                for (uint8_t& pairs : block.first(64)) pairs &= ~((pairs & 0x55) << 1);
            } else if (type_.type == MOEBLAS_Q2_0) {
                for (uint8_t& pairs : block.last(16)) pairs &= ~((pairs & 0x55) << 1);
            } else if (type_.type == MOEBLAS_NVFP4) {
                const double byte = e4m3_byte(deviation_ / 2.9);  // E2M1's RMS is 2.9
                for (uint8_t& scale : block.first(4)) scale = static_cast<uint8_t>(byte + scale / 256.0);
            }
        }
    }

    std::vector<Moments> moments(const Bytes& blocks) const {
        std::vector<Moments> all(blocks.size() / type_.block_bytes);
        const std::vector<float> values = reference::dequantize(
            {.type = type_.type, .rows = 1, .columns = std::ssize(all) * type_.block_values, .data = blocks.data()});
        const double count = type_.block_values;
        for (const float* block = values.data(); Moments & moments : all) {
            const float* end = block + type_.block_values;
            moments = {std::accumulate(block, end, 0.0) / (count * deviation_),
                       std::inner_product(block, end, block, 0.0) / (count * deviation_ * deviation_)};
            block = end;
        }
        return all;
    }

    // Keeps drawn blocks that have the right size and hold the running mean near zero.
    template <class Draw>
    Bytes collect(int64_t count, Draw draw) {
        constexpr int kMostDraws = 10000;
        Bytes kept;
        double drift = 0;
        for (int draws = 0; std::ssize(kept) < count * type_.block_bytes; ++draws) {
            if (draws == kMostDraws) fail("found no {} blocks with values near {:.2g}", type_.name, deviation_);
            const Bytes drawn = draw(kDistinctValues / 16 / type_.block_values);
            for (auto block = drawn.begin(); const Moments moments : moments(drawn)) {
                if (moments.size_within(1.2) && std::abs(drift + moments.mean) < 0.3) {
                    drift += moments.mean;
                    kept.insert(kept.end(), block, block + type_.block_bytes);
                }
                block += type_.block_bytes;
            }
        }
        kept.resize(count * type_.block_bytes);
        return kept;
    }

    moeblas_type_info type_;
    double deviation_;
    Random& random_;
    Bytes models_;
    std::vector<int64_t> scale_bytes_;
};

Bytes float_blocks(const moeblas_type_info& type, double deviation, int64_t count, Random& random) {
    Bytes bytes(count * type.block_bytes);
    for (std::byte* to = bytes.data(); const float normal : normal_values(count, random)) {
        // An f16 is the middle of the f32 that is 2^112 times smaller, and a bf16 is an f32's upper half.
        const bool f16 = type.type == MOEBLAS_F16;
        auto bits = std::bit_cast<uint32_t>(static_cast<float>(normal * deviation * (f16 ? 0x1p-112 : 1)));
        if (type.block_bytes == 2) bits = (bits >> 16 & 0x8000U) | (bits >> (f16 ? 13 : 16) & 0x7fffU);
        if (type.block_bytes == 1) bits = (bits >> 24 & 0x80U) | std::lround(e4m3_byte(std::abs(normal * deviation)));
        std::memcpy(to, &bits, type.block_bytes);
        to += type.block_bytes;
    }
    return bytes;
}

}  // namespace

std::vector<float> normal_values(int64_t count, Random& random) {
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    for (float& value : values) value = normal(random);
    return values;
}

RandomTensor::RandomTensor(moeblas_type type, int64_t experts, int64_t rows, int64_t columns, Random& random) {
    const moeblas_type_info info = describe_type(type);
    // Each expert starts one row and a little after the last. The odd period keeps rows from repeating soon.
    const int64_t row_blocks = row_bytes(info, columns) / info.block_bytes;
    const int64_t stride_blocks = row_blocks + 16;
    const int64_t blocks = rows * row_blocks + (experts - 1) * stride_blocks;
    const int64_t period = std::min(blocks, kDistinctValues / info.block_values - 3);
    const double deviation = 1 / std::sqrt(static_cast<double>(columns));
    const Bytes distinct = info.block_values == 1 ? float_blocks(info, deviation, period, random)
                                                  : BlockMaker(info, deviation, random).make(period);
    bytes_.reserve((blocks + period) * info.block_bytes);
    while (std::ssize(bytes_) < blocks * info.block_bytes)
        bytes_.insert(bytes_.end(), distinct.begin(), distinct.end());
    tensor_ = sized<moeblas_tensor>({.type = type,
                                     .experts = experts,
                                     .rows = rows,
                                     .columns = columns,
                                     .data = bytes_.data(),
                                     .expert_stride = experts > 1 ? stride_blocks * info.block_bytes : 0});
}

RandomExperts::RandomExperts(moeblas_type type, int64_t experts, int64_t hidden, int64_t width, Random& random)
    : gate_(type, experts, width, hidden, random),
      up_(type, experts, width, hidden, random),
      down_(type, experts, hidden, width, random),
      experts_(sized<moeblas_experts>(
          {.gate = gate_.get(), .up = up_.get(), .down = down_.get(), .activation = MOEBLAS_SILU})) {}

void draw_routing(Batch& batch, int32_t experts, int32_t top_k, bool skewed, float weight, Random& random) {
    std::vector<double> shares(experts, 1.0);
    if (skewed) {
        for (size_t rank = 0; rank < shares.size(); ++rank) shares[rank] = 1.0 / static_cast<double>(rank + 1);
        std::shuffle(shares.begin(), shares.end(), random);
    }
    std::discrete_distribution<int32_t> draw_expert(shares.begin(), shares.end());
    std::uniform_real_distribution<float> draw_weight(weight / 2, weight * 3 / 2);
    batch.ids.resize(batch.tokens * top_k);
    batch.routing_weights.resize(batch.ids.size());
    for (auto token = batch.ids.begin(); token != batch.ids.end(); token += top_k) {
        for (auto slot = token; slot != token + top_k;) {
            *slot = draw_expert(random);
            if (std::find(token, slot, *slot) == slot) ++slot;
        }
    }
    for (float& value : batch.routing_weights) value = draw_weight(random);
}

}  // namespace moeblas::cli
