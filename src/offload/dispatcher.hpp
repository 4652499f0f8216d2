// The host's side of an expert cache: the thread that answers the card's requests.
#pragma once

#include <atomic>
#include <exception>

#include "moeblas/core.h"
#include "offload/rates.hpp"
#include "offload/residency.hpp"
#include "offload/uploader.hpp"
#include "os/pages.hpp"

namespace moeblas::impl::offload {

// See Mailbox::streams.
inline constexpr int64_t kLeastStreamedTokens = 32;

struct Slots {
    Address first;
    int64_t bytes;  // of each
    int32_t count;
};

struct Statistics {
    int64_t pairs, missed_pairs, host_pairs, uploads;
};

class Dispatcher {
public:
    // It measures the rates first. All that it is handed outlives it.
    Dispatcher(Link& link, const Channel& channel, std::span<const HostExperts> layers, const Slots& slots,
               int64_t max_tokens, int threads);
    Dispatcher(const Dispatcher&) = delete;
    ~Dispatcher();

    // Sleeps until the card's last request has been answered. The card must be idle.
    void await_reply() const;
    Statistics statistics() const;
    // Throws what the first request that failed did. Its result was NaN.
    void check() const;

private:
    Rates measure_rates(int64_t max_tokens);
    void serve();
    void answer(uint32_t request);
    void overlap(const HostExperts& layer, int64_t tokens);
    void stream(const HostExperts& layer, int64_t tokens);
    void prefetch(const HostExperts& layer, double seconds);
    void learn(const HostExperts& layer);

    // Gives the expert a slot if it can. Its upload then starts with the next `start_uploads`.
    bool admit(const HostExperts& layer, int32_t expert, bool needed);
    void start_uploads();
    // False if none had ended by the deadline.
    bool note_arrivals(const HostExperts& current, Clock::time_point deadline = {});
    // The layer's experts that are in this state, and that have rows in this request.
    std::vector<int32_t> chosen(const HostExperts& layer, Residency::State state) const;
    std::vector<int32_t> missing(const HostExperts& layer) const;  // absent or arriving
    // Adds these experts' pairs to the reply's sum, and takes their rows out of the request.
    void compute(const HostExperts& layer, int64_t tokens, std::span<const int32_t> experts);
    View gather_x(int32_t rows);

    Channel channel_;
    std::span<const HostExperts> layers_;
    Slots slots_;
    Residency residency_;
    std::vector<int32_t> rows_;      // by expert, in this request
    std::vector<uint8_t> is_taken_;  // likewise: whether the host multiplies it
    std::vector<uint32_t> uses_;
    std::vector<int32_t> own_ids_;
    std::vector<float> own_weights_;
    Pages own_x_, workspace_;
    moeblas_threads threads_;
    std::vector<Upload> admitted_;
    Uploader uploader_;
    int64_t arriving_ = 0;
    double arriving_bytes_ = 0;
    bool link_works_ = true;
    Rates rates_{};
    Clock::time_point last_reply_, last_arrival_;  // the second of the layer that is being served
    size_t last_layer_ = 0;

    std::atomic<int64_t> missed_pairs_ = 0, host_pairs_ = 0, uploads_ = 0;
    std::exception_ptr failure_;
    std::atomic<bool> has_failed_ = false, is_stopping_ = false;
    std::thread thread_;
};

}  // namespace moeblas::impl::offload
