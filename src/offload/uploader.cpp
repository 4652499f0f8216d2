#include "offload/uploader.hpp"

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

void Uploader::run() {
    std::array<Upload, Link::kLanes> lanes{};
    for (uint64_t started = 0, finished = 0;;) {
        std::unique_lock lock(mutex_);
        added_.wait(lock, [&] { return is_stopping_ || !waiting_.empty() || started > finished; });
        if (!waiting_.empty() && started - finished < lanes.size()) {
            const auto lane = static_cast<int>(started++ % lanes.size());
            Upload& upload = lanes[lane] = waiting_.front();
            waiting_.pop_front();
            lock.unlock();
            upload.succeeded = succeeds([&] {
                for (size_t part = 0; const HostTensor& tensor : upload.layer->tensors) {
                    link_.upload(lane, tensor, upload.expert,
                                 {upload.slot.base, upload.slot.offset + upload.layer->offsets[part++]});
                }
            });
        } else if (started > finished) {
            const auto lane = static_cast<int>(finished++ % lanes.size());
            lock.unlock();
            lanes[lane].succeeded = succeeds([&] { link_.finish(lane, lanes[lane].urgent); }) && lanes[lane].succeeded;
            lanes[lane].end = Clock::now();
            lock.lock();
            done_.push_back(lanes[lane]);
            ended_.notify_one();
        } else {
            return;
        }
    }
}

}  // namespace moeblas::impl::offload
