#include "offload/dispatcher.hpp"

#include <algorithm>
#include <cstring>

#include "backend/workspace.hpp"
#include "os/parallel.hpp"
#include "os/processors.hpp"
#include "os/thread_pool.hpp"

namespace moeblas::impl::offload {
namespace {

using namespace std::chrono_literals;
using State = Residency::State;
using Seconds = std::chrono::duration<double>;

// While decoding, uploads only improve later tokens, and they take memory bandwidth from this one.
constexpr int64_t kMostPromotions = 32;
// The card cannot wake a thread, so one that has been idle for this long naps, for longer as time goes on. While
// it polls, a program's own team with a thread for each processor lacks one.
constexpr Clock::duration kAwake = 2ms, kLongestNap = 20ms;
// Less would leave the link idle. More would upload experts that the host could have taken meanwhile.
constexpr double kPrefetchedGaps = 1.3;

int64_t most_of(std::span<const HostExperts> layers, const auto& measure) {
    int64_t most = 0;
    for (const HostExperts& layer : layers) most = std::max<int64_t>(most, measure(layer));
    return most;
}

// The caller spins while it waits for the card, so it keeps a processor. These are never the program's OpenMP workers,
// whose barrier would wait for any that the caller or the uploader has pushed aside.
moeblas_threads own_threads(int wanted) {
    return {sizeof(moeblas_threads), std::max(std::min(wanted, usable_processors() - 1), 1), nullptr,
            [](void* /*pool*/, int32_t count, void (*task)(void*, int32_t), void* data) {
                run_on_threads(count, task, data);
            }};
}

double least_seconds(const auto& work) {
    Clock::duration least = Clock::duration::max();
    for (int run = 0; run < 3; ++run) {
        const Clock::time_point start = Clock::now();
        work(run);
        least = std::min(least, Clock::now() - start);
    }
    return Seconds(least).count();
}

}  // namespace

Dispatcher::Dispatcher(Link& link, const Channel& channel, std::span<const HostExperts> layers, const Slots& slots,
                       int64_t max_tokens, int threads)
    : channel_(channel),
      layers_(layers),
      slots_(slots),
      residency_(count_entries(layers), slots.count),
      own_ids_(max_tokens * most_of(layers, [](const HostExperts& layer) { return layer.top_k; })),
      own_weights_(own_ids_.size()),
      own_x_(max_tokens * channel.x.stride * element_bytes(channel.x.element)),
      workspace_(WorkspaceAllocator::kAlignment +
                 most_of(layers, [&](const HostExperts& layer) { return layer.on_host->workspace_bytes(max_tokens); })),
      threads_(own_threads(threads)),
      uploader_(link) {
    rates_ = measure_rates(max_tokens);
    residency_.rank_victims(kMostPromotions);
    thread_ = std::thread([this] { serve(); });
}

Dispatcher::~Dispatcher() {
    is_stopping_ = true;
    thread_.join();
    std::atomic_ref(channel_.mailbox->closed).store(1);
}

// Each run takes other experts, as far as there are any, since a real call finds none of them in a cache.
Rates Dispatcher::measure_rates(int64_t max_tokens) {
    const HostExperts& layer = layers_[0];
    const int32_t experts = std::min(layer.count(), layer.top_k);
    const auto multiply = [&](int64_t tokens) {
        std::fill_n(channel_.routing_weights, tokens * layer.top_k, 1);
        return least_seconds([&](int run) {
            rows_.assign(layer.count(), 0);
            for (int64_t pair = 0; pair < tokens * layer.top_k; ++pair)
                ++rows_[channel_.ids[pair] = static_cast<int32_t>((run * experts + pair % experts) % layer.count())];
            is_taken_.assign(layer.count(), false);
            compute(layer, tokens, chosen(layer, State::kAbsent));
        });
    };
    const int64_t many = std::min(max_tokens, kLeastStreamedTokens);
    const double for_many = multiply(many), for_one = multiply(1);
    host_pairs_ = 0;

    const auto uploadable = std::ranges::find_if(layers_, &HostExperts::can_upload);
    const int32_t batch = uploadable == layers_.end() ? 0 : std::min({uploadable->count(), slots_.count, 32});
    const auto upload = [&](int32_t count) {
        return least_seconds([&](int run) {
            for (int32_t slot = 0; slot < count; ++slot) {
                admitted_.push_back({&*uploadable, (run * count + slot) % uploadable->count(),
                                     Address{slots_.first.base, slots_.first.offset + slot * slots_.bytes}, true});
            }
            start_uploads();
            for (int64_t ended = 0; ended < count;) ended += std::ssize(uploader_.take_ended(Clock::now() + 1s));
        });
    };
    const double an_upload = batch > 0 ? upload(batch) / batch : 0;
    const double further_rows = static_cast<double>(std::max<int64_t>(many - 1, 1) * experts);
    return {batch > 0 ? an_upload / uploadable->bytes() : 0, batch > 0 ? std::max(upload(1) - an_upload, 0.0) : 0,
            for_one / (experts * layer.bytes()), std::max(for_many - for_one, 0.0) / (further_rows * layer.weights())};
}

void Dispatcher::serve() {
    last_reply_ = Clock::now();
    for (uint32_t answered = 0; !is_stopping_;) {
        const uint32_t request = std::atomic_ref(channel_.mailbox->request).load(std::memory_order_acquire);
        if (request != answered) {
            answer(answered = request);
        } else if (const Clock::duration idle = Clock::now() - last_reply_; idle > kAwake) {
            std::this_thread::sleep_for(std::min(idle / 64, kLongestNap));
        } else if (idle > 200us) {
            std::this_thread::yield();
        }
    }
}

// Whatever happens, it replies.
void Dispatcher::answer(uint32_t request) {
    Mailbox& mailbox = *channel_.mailbox;
    const HostExperts& layer = layers_[mailbox.layer];
    const int64_t tokens = mailbox.tokens;
    const bool streams = mailbox.streams != 0;
    const bool is_new_pass = std::exchange(last_layer_, mailbox.layer) >= static_cast<size_t>(mailbox.layer);
    mailbox.sums = 0;
    const auto attempt = [&](const auto& work) {
        try {
            work();
            return true;
        } catch (...) {
            if (!has_failed_) failure_ = std::current_exception();
            has_failed_ = true;
            return false;
        }
    };
    const bool succeeded = attempt([&] {
        residency_.start_round();
        rows_.assign(layer.count(), 0);
        is_taken_.assign(layer.count(), false);
        for (const int32_t expert : std::span(channel_.ids, tokens * layer.top_k)) {
            if (expert < 0) continue;
            if (rows_[expert]++ == 0) residency_.hold(layer.first_entry + expert);
        }
        for (const int32_t expert : missing(layer)) missed_pairs_ += rows_[expert];
        streams ? stream(layer, tokens) : overlap(layer, tokens);
    });
    if (!succeeded) {
        // These bits are NaN in either type.
        std::memset(channel_.sum.address.pointer(), 0xff,
                    tokens * channel_.sum.stride * element_bytes(channel_.sum.element));
        std::iota(channel_.summed_tokens, channel_.summed_tokens + tokens, 0);
        mailbox.sums = mailbox.tokens;
    }
    mailbox.changes = 0;
    residency_.take_changes([&](int32_t entry) {
        const auto owner = std::prev(std::ranges::upper_bound(layers_, entry, {}, &HostExperts::first_entry));
        const bool resident = residency_[entry].state == State::kResident;
        channel_.changes[mailbox.changes++] = {entry, resident ? entry - owner->first_entry : -1,
                                               residency_[entry].slot * slots_.bytes};
    });
    const std::atomic_ref reply(mailbox.reply);
    reply.store(request, std::memory_order_release);
    if (streams) reply.notify_all();
    last_reply_ = Clock::now();
    // Only now, since waking the uploader takes some microseconds.
    attempt([&] { start_uploads(); });

    // Once a token, while the card is busy with other steps. Layers that missed nothing made no request.
    if (!is_new_pass || streams) return;
    attempt([&] {
        for (const HostExperts& each : layers_) learn(each);
        residency_.rank_victims(kMostPromotions);
    });
}

// The card is already multiplying the experts that were resident when it asked, so the host takes all the others.
void Dispatcher::overlap(const HostExperts& layer, int64_t tokens) {
    const std::vector<int32_t> missed = missing(layer);
    for (const int32_t expert : missed) {
        if (residency_[layer.first_entry + expert].state == State::kAbsent && arriving_ < kMostPromotions)
            admit(layer, expert, false);
    }
    compute(layer, tokens, missed);
    note_arrivals(layer);
}

// The card waits, and will then multiply whatever is resident.
void Dispatcher::stream(const HostExperts& layer, int64_t tokens) {
    const double between_requests = Seconds(Clock::now() - last_reply_).count();
    const HostExperts* next = &layer != &layers_.back() ? &layer + 1 : nullptr;
    note_arrivals(layer);
    learn(layer);
    for (int32_t expert = 0; next != nullptr && expert < next->count(); ++expert)
        residency_.hold(next->first_entry + expert);
    residency_.rank_victims(layer.count() + (next != nullptr ? next->count() : 0));

    std::vector<int32_t> absent = chosen(layer, State::kAbsent);
    std::ranges::stable_sort(absent, std::greater(), [&](int32_t expert) { return rows_[expert]; });
    std::vector<int32_t> rows(absent.size());
    std::ranges::transform(absent, rows.begin(), [&](int32_t expert) { return rows_[expert]; });
    const size_t wanted = rates_.experts_to_upload(layer, rows, arriving_bytes_ * rates_.upload_a_byte);
    size_t started = 0;
    while (started < wanted && admit(layer, absent[started], true)) ++started;
    start_uploads();
    const double for_uploads = arriving_bytes_ * rates_.upload_a_byte;
    const Clock::time_point start = Clock::now();
    const auto deadline = start + std::chrono::duration_cast<Clock::duration>(4 * Seconds(for_uploads) + 50ms);
    // The link would be idle while the card runs this layer and the steps up to the next.
    if (next != nullptr && &layer != layers_.data()) prefetch(*next, kPrefetchedGaps * between_requests);
    start_uploads();

    compute(layer, tokens, std::span(absent).subspan(started));
    rates_.correct_host(Seconds(Clock::now() - start).count(), rates_.compute(layer, std::span(rows).subspan(started)));
    note_arrivals(layer);
    while (!chosen(layer, State::kArriving).empty() && note_arrivals(layer, deadline)) continue;
    // A few uploads say more about waking a thread than about the link.
    if (started > 0 && for_uploads > 8 * rates_.upload_latency && last_arrival_ > start)
        rates_.correct_uploads(Seconds(last_arrival_ - start).count(), for_uploads + rates_.upload_latency);
    // Those that are late, or that failed.
    compute(layer, tokens, missing(layer));
}

void Dispatcher::prefetch(const HostExperts& layer, double seconds) {
    std::vector<int32_t> experts(layer.count());
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::stable_sort(experts, std::greater(),
                             [&](int32_t expert) { return residency_[layer.first_entry + expert].rate; });
    for (const int32_t expert : experts) {
        if (residency_[layer.first_entry + expert].state != State::kAbsent) continue;
        if ((seconds -= rates_.upload(layer)) < 0 || !admit(layer, expert, true)) return;
    }
}

// The card may be writing the totals, and one that is a call behind does no harm.
void Dispatcher::learn(const HostExperts& layer) {
    uses_.resize(layer.count());
    for (uint32_t* reported = channel_.reported_uses + layer.first_entry; uint32_t & uses : uses_)
        uses = std::atomic_ref(*reported++).load(std::memory_order_relaxed);
    residency_.learn(layer.first_entry, uses_, layer.top_k);
}

bool Dispatcher::admit(const HostExperts& layer, int32_t expert, bool needed) {
    if (!layer.can_upload || !link_works_) return false;
    const std::optional<int32_t> slot = residency_.admit(layer.first_entry + expert, needed);
    if (!slot) return false;
    admitted_.push_back({&layer, expert, {slots_.first.base, slots_.first.offset + *slot * slots_.bytes}, needed});
    ++arriving_;
    arriving_bytes_ += layer.bytes();
    return true;
}

void Dispatcher::start_uploads() {
    uploader_.add(admitted_);
    admitted_.clear();
}

bool Dispatcher::note_arrivals(const HostExperts& current, Clock::time_point deadline) {
    const std::vector<Upload> ended = uploader_.take_ended(deadline);
    for (const Upload& upload : ended) {
        residency_.arrive(upload.entry(), upload.succeeded);
        if (upload.layer == &current) last_arrival_ = upload.end;
        --arriving_;
        arriving_bytes_ -= upload.layer->bytes();
        uploads_ += upload.succeeded ? 1 : 0;
        link_works_ = link_works_ && upload.succeeded;
    }
    return !ended.empty();
}

std::vector<int32_t> Dispatcher::chosen(const HostExperts& layer, State state) const {
    std::vector<int32_t> experts;
    for (int32_t expert = 0; expert < layer.count(); ++expert) {
        if (rows_[expert] > 0 && residency_[layer.first_entry + expert].state == state) experts.push_back(expert);
    }
    return experts;
}

std::vector<int32_t> Dispatcher::missing(const HostExperts& layer) const {
    std::vector<int32_t> experts;
    for (int32_t expert = 0; expert < layer.count(); ++expert) {
        if (rows_[expert] > 0 && residency_[layer.first_entry + expert].state != State::kResident)
            experts.push_back(expert);
    }
    return experts;
}

// A second call in one request, which only a late upload brings about, multiplies the first's experts again.
void Dispatcher::compute(const HostExperts& layer, int64_t tokens, std::span<const int32_t> experts) {
    if (experts.empty()) return;
    for (const int32_t expert : experts) {
        host_pairs_ += std::exchange(rows_[expert], 0);
        is_taken_[expert] = true;
    }
    // Most of a prompt's tokens have no pair here, and are left out.
    const bool gathers = channel_.mailbox->streams != 0;
    const int64_t top_k = layer.top_k;
    int32_t rows = 0;
    for (int32_t token = 0; token < tokens; ++token) {
        const std::span ids(&own_ids_[rows * top_k], top_k);
        std::transform(channel_.ids + token * top_k, channel_.ids + (token + 1) * top_k, ids.begin(),
                       [&](int32_t expert) { return expert >= 0 && is_taken_[expert] ? expert : -1; });
        if (gathers && std::ranges::max(ids) < 0) continue;
        std::copy_n(channel_.routing_weights + token * top_k, top_k, &own_weights_[rows * top_k]);
        channel_.summed_tokens[rows++] = token;
    }
    channel_.mailbox->sums = rows;
    layer.on_host->run({.tokens = rows,
                        .ids = {View{{own_ids_.data()}, top_k, Element::kI32}},
                        .x = rows < tokens ? gather_x(rows) : channel_.x,
                        .routing_weights = {{own_weights_.data()}, top_k},
                        .y = channel_.sum},
                       {workspace_.data()}, &threads_);
}

View Dispatcher::gather_x(int32_t rows) {
    const int64_t row_bytes = channel_.x.stride * element_bytes(channel_.x.element);
    for_each_index(rows, threads_.count, [&](int64_t row) {
        std::memcpy(own_x_.data() + row * row_bytes,
                    channel_.x.address.pointer() + channel_.summed_tokens[row] * row_bytes, row_bytes);
    });
    return {{own_x_.data()}, channel_.x.stride, channel_.x.element};
}

void Dispatcher::await_reply() const {
    const uint32_t request = std::atomic_ref(channel_.mailbox->request).load(std::memory_order_acquire);
    std::atomic_ref(channel_.mailbox->reply).wait(request - 1, std::memory_order_acquire);
}

Statistics Dispatcher::statistics() const {
    int64_t pairs = 0;
    for (uint32_t& uses : std::span(channel_.reported_uses, count_entries(layers_)))
        pairs += std::atomic_ref(uses).load(std::memory_order_relaxed);
    return {pairs, missed_pairs_, host_pairs_, uploads_};
}

void Dispatcher::check() const {
    if (has_failed_) std::rethrow_exception(failure_);
}

}  // namespace moeblas::impl::offload
