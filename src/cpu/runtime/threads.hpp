// The threads of one call: the caller's pool, or else the library's.
#pragma once

#include <atomic>
#include <cstdint>

#include "backend/device.hpp"
#include "moeblas/core.h"

namespace moeblas::impl::cpu {

class Team {
public:
    Team(Stream stream, int own_threads)
        : pool_(static_cast<const moeblas_threads*>(stream)), size_(pool_ != nullptr ? pool_->count : own_threads) {}

    int size() const { return size_; }

    // One parallel-for, in which each thread calls `worker`, and finds its own work. `items` is how much there is.
    template <class Worker>
    void run(int64_t items, Worker worker) const {
        if (items <= 1 || size_ <= 1) return worker();
        launch(
            items, [](void* data, int32_t /*index*/) { (*static_cast<Worker*>(data))(); }, &worker);
    }

    // Calls body(i) for each i below `count`, handing out `grain` of them at a time.
    template <class Body>
    void for_each(int64_t count, int64_t grain, Body body) const {
        std::atomic<int64_t> next = 0;
        run((count + grain - 1) / grain, [&] {
            for (int64_t first = 0; (first = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
                for (int64_t index = first; index < count && index < first + grain; ++index) body(index);
            }
        });
    }

private:
    void launch(int64_t items, void (*task)(void*, int32_t), void* data) const;

    const moeblas_threads* pool_;
    int size_;
};

}  // namespace moeblas::impl::cpu
