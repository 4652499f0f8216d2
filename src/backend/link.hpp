// What an expert cache needs of a card: uploads, and messages between the card's stream and a thread on the host.
#pragma once

#include "backend/device.hpp"
#include "backend/exchange.hpp"

namespace moeblas::impl {

class Link {
public:
    // One of an expert's matrices.
    struct Transfer {
        const HostTensor* tensor;
        int64_t expert;
        Address to;
    };
    // The link goes on to the next lane while the card packs one, or is too busy to. A lane takes one expert of any
    // size, or several within these limits.
    static constexpr int kLanes = 6;
    static constexpr size_t kLaneTransfers = 12;
    static constexpr int64_t kLaneBytes = 12 << 20;

    virtual ~Link() = default;

    // Zeroed, at the same address on both sides, and freed with the link.
    virtual std::byte* allocate_shared(int64_t bytes) = 0;
    // Makes uploads from these tensors faster, as far as the system allows. It never fails.
    virtual void pin(std::span<const HostTensor> tensors) noexcept = 0;
    // Gets ready to upload the tensor's experts, or says that it cannot.
    virtual bool prepare(const HostTensor& tensor) = 0;
    // Weights whose expert e lies at `first` + places[e]. Calls must not name an expert that is not present.
    virtual std::unique_ptr<Weights> scattered(const HostTensor& tensor, Address first, const int64_t* places) = 0;

    // These two are for one thread, which may be held up for as long as any other thread waits for the card.
    virtual void upload(int lane, std::span<const Transfer> transfers) = 0;
    // It sleeps, unless it is `urgent`: waking can take longer than an upload does.
    virtual void finish(int lane, bool urgent) = 0;

    // Hot calls. `post` resolves the ids, and counts their uses. If any is not present, it makes a request: it copies
    // x, the ids and their weights to the channel. `collect` waits for the reply if there was a request, applies its
    // changes, and adds its sums to y, if that is given. A second `collect` finds the same reply.
    virtual void post(const Exchange& exchange, Stream stream) const = 0;
    virtual void collect(const Exchange& exchange, Stream stream) const = 0;
    virtual bool is_capturing(Stream stream) const = 0;
};

}  // namespace moeblas::impl
