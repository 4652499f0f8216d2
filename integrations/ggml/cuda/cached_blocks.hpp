// The blocks whose experts llama.cpp keeps in host memory, as the layers of one moeblas cache on the card.
#pragma once

#include <deque>
#include <map>

#include "../pages.hpp"
#include "card.hpp"

namespace moeblas::ggml::cuda {

// Whether any of its tensors is in host memory.
bool is_cached(const Block& block);

class CachedBlocks {
public:
    explicit CachedBlocks(Card& card) : card_(card) {}
    CachedBlocks(const CachedBlocks&) = delete;
    ~CachedBlocks();

    // llama.cpp plans its largest batch before it runs any, so the cache is usually made once, knowing all blocks.
    void note(const std::vector<Match>& matches);
    bool is_stale() const { return is_stale_; }
    // Makes the cache for what was noted. The card must be idle.
    void rebuild();
    // Of a block that is cached.
    Cache::Layer layer(const Block& block) const;

private:
    struct Matrix {
        moeblas_tensor tensor;
        std::optional<Pages> pages;   // which the cache may still be reading when llama.cpp frees them
        std::vector<std::byte> copy;  // of a tensor that llama.cpp left on the card
        std::vector<float> bias, scales;
    };
    struct Entry {
        explicit Entry(const Block& block);
        Entry(const Entry&) = delete;

        Matrix gate, up, down;
        moeblas_experts experts;
        moeblas_route_desc routing;
        moeblas_layer_desc desc;
    };
    using Key = std::tuple<const void*, const void*, int32_t>;
    static Key key_of(const Block& block) {
        return {block.up.rows.stack->data, block.down.rows.stack->data, block.top_k};
    }
    static Matrix describe_on_host(const Product& product);
    int64_t budget() const;

    Card& card_;
    std::deque<Entry> entries_;
    std::map<Key, int64_t> indices_;
    int64_t max_tokens_ = 0, largest_block_ = 0;
    moeblas_precision precision_ = MOEBLAS_PRECISION_AUTO;
    bool is_stale_ = false;
    std::optional<Cache> cache_;
};

}  // namespace moeblas::ggml::cuda
