#include "offload/uploader.hpp"

#include <algorithm>
#include <utility>

namespace moeblas::impl::offload {
namespace {

// An expert that fails to arrive is computed on the host, so the reason does not matter.
bool succeeds(const auto& work) {
    try {
        work();
        return true;
    } catch (const std::exception&) {
        return false;
    }
}

std::vector<Link::Transfer> transfers_of(std::span<const Upload> uploads) {
    std::vector<Link::Transfer> transfers;
    for (const Upload& upload : uploads) {
        for (size_t part = 0; const HostTensor& tensor : upload.layer->tensors) {
            transfers.push_back(
                {&tensor, upload.expert, {upload.slot.base, upload.slot.offset + upload.layer->offsets[part++]}});
        }
    }
    return transfers;
}

}  // namespace

Uploader::~Uploader() {
    {
        const std::scoped_lock lock(mutex_);
        is_stopping_ = true;
        waiting_.clear();
    }
    added_.notify_one();
    thread_.join();
}

void Uploader::add(std::span<const Upload> uploads) {
    if (uploads.empty()) return;
    const std::scoped_lock lock(mutex_);
    waiting_.insert(waiting_.end(), uploads.begin(), uploads.end());
    added_.notify_one();
}

std::vector<Upload> Uploader::take_ended(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    if (deadline != Clock::time_point{}) ended_.wait_until(lock, deadline, [&] { return !done_.empty(); });
    return std::exchange(done_, {});
}

// They end together, so those of a later layer stay behind.
std::vector<Upload> Uploader::take_for_lane() {
    const HostExperts* layer = waiting_.front().layer;
    const size_t most = std::clamp<size_t>(static_cast<size_t>(Link::kLaneBytes / layer->bytes()), 1,
                                           Link::kLaneTransfers / layer->tensors.size());
    std::vector<Upload> taken;
    for (; taken.size() < most && !waiting_.empty() && waiting_.front().layer == layer; waiting_.pop_front())
        taken.push_back(waiting_.front());
    return taken;
}

void Uploader::run() {
    std::array<std::vector<Upload>, Link::kLanes> lanes;
    std::array<bool, Link::kLanes> has_started{};
    for (uint64_t started = 0, finished = 0;;) {
        std::unique_lock lock(mutex_);
        added_.wait(lock, [&] { return is_stopping_ || !waiting_.empty() || started > finished; });
        if (!waiting_.empty() && started - finished < lanes.size()) {
            const auto lane = static_cast<int>(started++ % lanes.size());
            lanes[lane] = take_for_lane();
            lock.unlock();
            has_started[lane] = succeeds([&] { link_.upload(lane, transfers_of(lanes[lane])); });
        } else if (started > finished) {
            const auto lane = static_cast<int>(finished++ % lanes.size());
            lock.unlock();
            const bool succeeded = succeeds([&] { link_.finish(lane, lanes[lane][0].urgent); }) && has_started[lane];
            lock.lock();
            for (Upload& upload : lanes[lane]) {
                upload.succeeded = succeeded;
                upload.end = Clock::now();
                done_.push_back(upload);
            }
            ended_.notify_one();
        } else {
            return;
        }
    }
}

}  // namespace moeblas::impl::offload
