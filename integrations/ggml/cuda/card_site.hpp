// Running on a card, in the stream of one of ggml's CUDA back ends, which runs the steps between products.
#pragma once

#include "../cpu_site.hpp"
#include "../runner.hpp"
#include "cached_blocks.hpp"
#include "card_storage.hpp"

namespace moeblas::ggml::cuda {

// For a back end that has done nothing yet. Null if its context is not as expected.
moeblas_stream find_stream(Backend* backend);

class CardSite final : public Site {
public:
    CardSite(Card& card, Backend* backend, moeblas_stream stream)
        : card_(card), backend_(backend), stock_compute_(backend->compute), stream_(stream), cached_(card) {}

    CachedBlocks& cached_blocks() { return cached_; }

    const moeblas::Device& device() const override { return card_.device.value(); }
    moeblas_stream stream() override { return stream_; }
    int64_t most_routed_tokens() const override { return 128; }
    Takes takes() const override { return takes_on_card; }
    bool owns(const Tensor& tensor) const override { return card_of(tensor) != nullptr; }
    const Stack* held(const Tensor& stack) const override { return &packed_stack(stack); }
    void make_plain(Tensor& copy) const override { point_at_plain_copy(copy); }
    std::optional<Cache::Layer> cached(const Block& block) const override {
        return is_cached(block) ? std::optional(cached_.layer(block)) : std::nullopt;
    }
    bool is_remote(const Tensor& node) const override { return reads_host_memory(node); }
    void compute_remotely(const Tensor& node) override;
    void compute(Graph part) override;
    void clear_absent_rows(const Tensor& product) override;
    void copy(const void* from, const Tensor& to) override;

private:
    // False, with nothing done, if the step is better left to the CPU. The card must be idle.
    bool upload_and_compute(const Tensor& node);
    // Runs one of ggml's operations, which writes all of `output`.
    void compute_step(int32_t operation, Tensor output, Tensor source);

    Card& card_;
    Backend* backend_;
    decltype(Backend::compute) stock_compute_;
    moeblas_stream stream_;
    CachedBlocks cached_;
    struct OnCpu {
        CpuSite site;
        Runner runner{site};
    };
    std::unique_ptr<OnCpu> on_cpu_;
    StockBuffer uploaded_;
    Tensor marker_{};
    std::vector<Tensor*> nodes_;
};

}  // namespace moeblas::ggml::cuda
