// Experts that live in host memory, with slots on the card for the busiest. The card multiplies those that it has and
// the host's threads the rest, at the same time.
//
//     few tokens    card    post -> multiply the hits -> collect: wait, add the host's sum
//                              \                        /
//                   host        multiply the misses ---
//
//     many tokens   card    post                                     multiply what is resident -> add the sum
//                              \                                    /
//                   link        upload the experts with many rows --+-- and the next layer's busiest
//                   host        multiply those with few -----------
//
// For few tokens the card does the waiting, so the call can be captured. For many, the caller's thread does: a card
// that waits for uploads can block them, since streams share a few queues in hardware, and since the caller's next call
// to the driver may hold its lock until the card is idle. Many tokens that are being captured go the way of few.
//
// `post` makes no request when nothing is missing, and `collect` then waits for nothing. For few tokens, the hits'
// GEMMs start beside `post`.
//
// One rule keeps a slot from being read while it is replaced: the card's tables change only with a reply. While a
// request is open, every earlier call has ended and no later one has begun. So a slot that this call does not use can
// be overwritten at once, since the reply will take it out of the tables. An expert is put into them by the first reply
// after its upload has ended.
#pragma once

#include "backend/interop.hpp"
#include "offload/dispatcher.hpp"

namespace moeblas::impl::offload {

struct CacheOptions {
    int64_t bytes, max_tokens;
    Element element;  // of the rows that cross the link
    bool pin;
    int threads;
};

class ExpertCache {
public:
    // Of `layers`, it reads the tensors, `top_k` and `on_host`. What they point to outlives the cache, as does the
    // card.
    ExpertCache(Device& card, std::vector<HostExperts> layers, const CacheOptions& options);

    // One of a layer's tensors, wherever its experts are on the card. Only that layer's plan may use it.
    std::unique_ptr<Weights> weights(size_t layer, size_t tensor) const;
    // Calls of a cache's plans must follow one another, as on one stream.
    std::unique_ptr<Plan<MoeCall>> plan(size_t layer, const MoeProblem& problem) const;

    const Slots& slots() const { return slots_; }
    const Dispatcher& dispatcher() const { return *dispatcher_; }

private:
    struct FreeOnCard {
        Device* card;
        void operator()(void* base) const { card->free(base); }
    };
    using CardMemory = std::unique_ptr<void, FreeOnCard>;
    void open_channel(const CacheOptions& options);

    Device& card_;
    std::vector<HostExperts> layers_;
    std::unique_ptr<Link> link_;
    CardMemory slot_memory_{nullptr, {&card_}}, tables_{nullptr, {&card_}};
    Slots slots_{};
    Channel channel_{};
    std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace moeblas::impl::offload
