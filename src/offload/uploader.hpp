// The thread that puts experts into slots. It alone calls the driver while the card may be waiting for a reply: a
// driver's call can block until the card is idle, and the thread that replies must never depend on that.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "backend/link.hpp"
#include "offload/host_experts.hpp"

namespace moeblas::impl::offload {

using Clock = std::chrono::steady_clock;

struct Upload {
    const HostExperts* layer;
    int32_t expert;
    Address slot;
    bool urgent = false;  // a prompt waits for it, or soon will
    bool succeeded = false;
    Clock::time_point end{};

    int32_t entry() const { return layer->first_entry + expert; }
};

class Uploader {
public:
    explicit Uploader(Link& link) : link_(link), thread_([this] { run(); }) {}
    Uploader(const Uploader&) = delete;
    ~Uploader();

    // Uploads start and end in this order.
    void add(std::span<const Upload> uploads);
    // Those that have ended since the last call. If there are none, it waits for one until the deadline.
    std::vector<Upload> take_ended(Clock::time_point deadline = {});

private:
    void run();
    std::vector<Upload> take_for_lane();

    Link& link_;
    std::mutex mutex_;
    std::condition_variable added_, ended_;
    std::deque<Upload> waiting_;
    std::vector<Upload> done_;
    bool is_stopping_ = false;
    std::thread thread_;
};

}  // namespace moeblas::impl::offload
