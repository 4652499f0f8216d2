#include "offload/expert_cache.hpp"

#include <algorithm>

#include "backend/workspace.hpp"

namespace moeblas::impl::offload {
namespace {

class CachedPlan final : public WorkspacePlan<CachedPlan, MoeCall> {
public:
    CachedPlan(Device& card, const Link& link, const Dispatcher& dispatcher, const Exchange& exchange,
               std::unique_ptr<Plan<MoeCall>> on_card, std::string host_kernels)
        : card_(card),
          link_(link),
          dispatcher_(dispatcher),
          exchange_(exchange),
          on_card_(std::move(on_card)),
          host_kernels_(std::move(host_kernels)) {}

    std::string kernels() const override { return on_card_->kernels() + "; on the host, " + host_kernels_; }

    struct Parts {
        View ids;
        Address scratch;
    };
    Parts lay_out(WorkspaceAllocator& allocator, int64_t tokens) const {
        return {allocator.take_rows(tokens, exchange_.top_k, Element::kI32),
                allocator.take(on_card_->workspace_bytes(tokens))};
    }

    void launch(MoeCall call, const Parts& parts, Stream stream) const {
        dispatcher_.check();
        const bool streams = call.tokens >= kLeastStreamedTokens && !link_.is_capturing(stream);
        Exchange exchange = exchange_;
        exchange.streams = streams;
        exchange.tokens = static_cast<int32_t>(call.tokens);
        exchange.ids = call.ids;
        exchange.x = call.x;
        exchange.routing_weights = call.routing_weights;
        // The table of present experts takes the place of the caller's map, so ids that have one are resolved first.
        const bool is_mapped = static_cast<bool>(call.ids.map);
        exchange.resolved_ids = is_mapped ? parts.ids.row<int32_t>(0) : nullptr;
        const View present{{exchange.channel.present + exchange.first_entry}, exchange.experts, Element::kI32};
        call.ids = {is_mapped ? parts.ids : call.ids.ids, present, exchange.experts};
        call.may_overlap = !streams && !is_mapped && call.x.address.pointer() != call.y.address.pointer();

        link_.post(exchange, stream);
        if (streams) {
            card_.wait(stream);
            dispatcher_.await_reply();
            link_.collect(exchange, stream);
        }
        exchange.y = call.y;
        // Without its `collect`, a request would lose its reply's changes, and the next would overwrite it.
        try {
            on_card_->run(call, parts.scratch, stream);
        } catch (...) {
            link_.collect(exchange, stream);
            throw;
        }
        link_.collect(exchange, stream);
    }

private:
    Device& card_;
    const Link& link_;
    const Dispatcher& dispatcher_;
    Exchange exchange_;
    std::unique_ptr<Plan<MoeCall>> on_card_;
    std::string host_kernels_;
};

}  // namespace

// Every slot fits the largest expert, so that any can take any other's place.
ExpertCache::ExpertCache(Device& card, std::vector<HostExperts> layers, const CacheOptions& options)
    : card_(card), layers_(std::move(layers)), link_(card.interop()->open_link()) {
    int32_t entries = 0;
    std::vector<HostTensor> uploadable;
    for (HostExperts& layer : layers_) {
        layer.first_entry = std::exchange(entries, entries + layer.count());
        layer.can_upload =
            std::ranges::all_of(layer.tensors, [&](const HostTensor& one) { return link_->prepare(one); });
        WorkspaceAllocator slot;
        for (const HostTensor& tensor : layer.tensors) {
            const Shape one{1, tensor.shape.rows, tensor.shape.columns};
            layer.offsets.push_back(slot.take(card.interop()->packed_bytes(tensor.layout, one)).offset);
            if (layer.can_upload) uploadable.push_back(tensor);
        }
        slots_.bytes = std::max(slots_.bytes, slot.used());
    }
    slots_.count = static_cast<int32_t>(std::min<int64_t>(options.bytes / slots_.bytes, entries));
    slot_memory_.reset(card.allocate(std::max<int64_t>(slots_.count * slots_.bytes, 1)));
    slots_.first = {slot_memory_.get()};
    if (options.pin && slots_.count > 0) link_->pin(uploadable);
    open_channel(options);
    dispatcher_ = std::make_unique<Dispatcher>(*link_, channel_, layers_, slots_, options.max_tokens, options.threads);
}

void ExpertCache::open_channel(const CacheOptions& options) {
    const int32_t entries = count_entries(layers_);
    const int64_t pairs = options.max_tokens * std::ranges::max_element(layers_, {}, &HostExperts::top_k)->top_k;
    const int64_t hidden = std::ranges::max_element(layers_, {}, &HostExperts::hidden)->hidden();
    const auto lay_out_shared = [&](Address memory) {
        WorkspaceAllocator shared(memory);
        channel_.mailbox = shared.take<Mailbox>(1);
        channel_.changes = shared.take<Change>(entries);
        channel_.reported_uses = shared.take<uint32_t>(entries);
        channel_.ids = shared.take<int32_t>(pairs);
        channel_.routing_weights = shared.take<float>(pairs);
        channel_.summed_tokens = shared.take<int32_t>(options.max_tokens);
        channel_.x = shared.take_rows(options.max_tokens, hidden, options.element, 8);
        channel_.sum = shared.take_rows(options.max_tokens, hidden, options.element, 8);
        return shared.used();
    };
    lay_out_shared({link_->allocate_shared(lay_out_shared({}))});

    const auto lay_out_tables = [&](Address memory) {
        WorkspaceAllocator tables(memory);
        channel_.progress = tables.take<Progress>(1);
        channel_.uses = tables.take<uint32_t>(entries);
        channel_.present = tables.take<int32_t>(entries);
        channel_.places = tables.take<int64_t>(entries);
        return tables.used();
    };
    const std::vector<std::byte> zeros(lay_out_tables({}));
    tables_.reset(card_.allocate(std::ssize(zeros)));
    lay_out_tables({tables_.get()});
    card_.write({tables_.get()}, zeros.data(), std::ssize(zeros));
    card_.write({channel_.present}, std::vector<int32_t>(entries, -1).data(), int64_t{4} * entries);
}

std::unique_ptr<Weights> ExpertCache::weights(size_t layer, size_t tensor) const {
    const HostExperts& experts = layers_[layer];
    return link_->scattered(experts.tensors[tensor], {slots_.first.base, experts.offsets[tensor]},
                            channel_.places + experts.first_entry);
}

std::unique_ptr<Plan<MoeCall>> ExpertCache::plan(size_t layer, const MoeProblem& problem) const {
    const HostExperts& experts = layers_[layer];
    const Exchange exchange{.channel = channel_,
                            .layer = static_cast<int32_t>(layer),
                            .first_entry = experts.first_entry,
                            .experts = experts.count(),
                            .top_k = experts.top_k,
                            .hidden = experts.hidden()};
    return std::make_unique<CachedPlan>(card_, *link_, *dispatcher_, exchange, card_.plan(problem),
                                        experts.on_host->kernels());
}

}  // namespace moeblas::impl::offload
