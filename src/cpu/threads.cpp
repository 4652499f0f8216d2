#include "cpu/threads.hpp"

#include <algorithm>

namespace moeblas::impl::cpu {

void Team::launch(int64_t items, void (*task)(void*, int32_t), void* data) const {
    if (pool_ != nullptr) {
        return pool_->parallel_for(pool_->pool, static_cast<int32_t>(std::min<int64_t>(items, size_)), task, data);
    }
    // Always the whole team: OpenMP ends and starts threads whenever its size changes.
#pragma omp parallel num_threads(size_)
    task(data, 0);
}

}  // namespace moeblas::impl::cpu
