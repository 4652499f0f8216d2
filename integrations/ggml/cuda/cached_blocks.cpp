#include "cached_blocks.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "../host.hpp"
#include "../storage.hpp"

namespace moeblas::ggml::cuda {
namespace {

// For both sides' workspaces, which grow later, and for the display.
constexpr int64_t kMargin = int64_t{1} << 30;

std::array<const Product*, 3> products_of(const Block& block) { return {&block.gate, &block.up, &block.down}; }

}  // namespace

bool is_cached(const Block& block) {
    return std::ranges::any_of(products_of(block), [](const Product* product) {
        return std::ranges::any_of(std::array{product->rows.stack, product->bias, product->scales},
                                   [](const Tensor* tensor) { return tensor != nullptr && is_in_own_buffer(*tensor); });
    });
}

CachedBlocks::Matrix CachedBlocks::describe_on_host(const Product& product) {
    Matrix matrix{};
    const auto& [stack, first, count] = product.rows;
    if (stack == nullptr) return matrix;
    if (is_in_own_buffer(*stack)) {
        matrix.pages = pages_of(*stack);
    } else {
        matrix.copy.resize(stack->extent[2] * stack->stride[2]);
        call<void>("ggml_backend_tensor_get", stack, matrix.copy.data(), size_t{0}, matrix.copy.size());
    }
    matrix.tensor = sized(describe(product.rows, matrix.pages ? plain_data(*stack) : matrix.copy.data()));
    if (product.scales != nullptr) {
        matrix.scales.resize(stack->extent[2]);
        call<void>("ggml_backend_tensor_get", product.scales, matrix.scales.data(), size_t{0},
                   matrix.scales.size() * sizeof(float));
    }
    if (product.bias == nullptr) return matrix;
    matrix.bias.resize(stack->extent[2] * count);
    for (int64_t expert = 0; expert < stack->extent[2]; ++expert) {
        call<void>("ggml_backend_tensor_get", product.bias, &matrix.bias[expert * count],
                   expert * product.bias->stride[1] + first * sizeof(float), count * sizeof(float));
    }
    return matrix;
}

CachedBlocks::Entry::Entry(const Block& block)
    : gate(describe_on_host(block.gate)), up(describe_on_host(block.up)), down(describe_on_host(block.down)) {
    const auto or_null = [](const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); };
    experts = sized(moeblas_experts{.gate = block.gate.rows.stack != nullptr ? &gate.tensor : nullptr,
                                    .up = &up.tensor,
                                    .down = &down.tensor,
                                    .gate_bias = or_null(gate.bias),
                                    .up_bias = or_null(up.bias),
                                    .down_bias = or_null(down.bias),
                                    .activation = block.activation,
                                    .limit = block.limit,
                                    .alpha = block.alpha,
                                    .gate_scales = or_null(gate.scales),
                                    .up_scales = or_null(up.scales),
                                    .down_scales = or_null(down.scales)});
    routing = sized(moeblas_route_desc{.experts = static_cast<int32_t>(up.tensor.experts), .top_k = block.top_k});
    desc = sized(moeblas_layer_desc{.experts = &experts, .routing = &routing});
}

CachedBlocks::~CachedBlocks() {
    auto counts = sized<moeblas_cache_statistics>();
    if (!cache_ || moeblas_cache_describe(cache_->get(), &counts) != MOEBLAS_OK || counts.pairs == 0) return;
    const auto percent = [&](int64_t pairs) {
        return 100.0 * static_cast<double>(pairs) / static_cast<double>(counts.pairs);
    };
    report(fmt::format("a cache of {} experts ({} MiB) had {:.1f}% of those chosen, and the CPU ran {:.1f}%",
                       counts.slots, counts.slots * counts.slot_bytes >> 20, 100 - percent(counts.missed_pairs),
                       percent(counts.host_pairs)));
}

void CachedBlocks::note(const std::vector<Match>& matches) {
    for (const Match& match : matches) {
        // While llama.cpp only estimates memory, weights have no bytes.
        if (!match.block || !is_cached(*match.block) || match.block->up.rows.stack->data == nullptr) continue;
        const Block& block = *match.block;
        const auto known = std::tuple(entries_.size(), max_tokens_, precision_);
        if (!indices_.contains(key_of(block))) {
            const Entry& entry = entries_.emplace_back(block);
            indices_[key_of(block)] = std::ssize(entries_) - 1;
            int64_t bytes = 0;
            for (const Matrix* matrix : {&entry.gate, &entry.up, &entry.down})
                bytes += matrix->tensor.experts * matrix->tensor.rows * matrix->tensor.row_stride;
            largest_block_ = std::max(largest_block_, bytes);
        }
        max_tokens_ = std::max(max_tokens_, rows_in(*match.output));
        if (block.precision != MOEBLAS_PRECISION_AUTO) precision_ = block.precision;
        is_stale_ = is_stale_ || known != std::tuple(entries_.size(), max_tokens_, precision_);
    }
}

// Prompts pass through the slots, so there is always room for about one block, as llama.cpp itself would have kept.
int64_t CachedBlocks::budget() const {
    const int64_t free = card_.free_bytes();
    const int64_t for_prompts = std::min(largest_block_, free / 2);
    return host().cache_bytes ? *host().cache_bytes + for_prompts : std::max(free - kMargin, for_prompts);
}

void CachedBlocks::rebuild() {
    cache_.reset();
    std::vector<const moeblas_layer_desc*> layers;
    for (const Entry& entry : entries_) layers.push_back(&entry.desc);
    const moeblas::Device threads("cpu", {.threads = host_threads});
    cache_.emplace(card_.device.value(), moeblas_cache_desc{.host = threads.get(),
                                                            .layer_count = std::ssize(layers),
                                                            .layers = layers.data(),
                                                            .bytes = budget(),
                                                            .max_tokens = max_tokens_,
                                                            .precision = precision_});
    is_stale_ = false;
}

Cache::Layer CachedBlocks::layer(const Block& block) const { return cache_.value().layer(indices_.at(key_of(block))); }

}  // namespace moeblas::ggml::cuda
