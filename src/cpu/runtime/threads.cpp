#include "cpu/runtime/threads.hpp"

#include <algorithm>

#include "os/openmp.hpp"
#include "os/thread_pool.hpp"

namespace moeblas::impl::cpu {

void Team::launch(int64_t items, void (*task)(void*, int32_t), void* data) const {
    const auto threads = static_cast<int32_t>(std::min<int64_t>(items, size_));
    if (pool_ != nullptr) return pool_->parallel_for(pool_->pool, threads, task, data);
    if (!OpenMp::of_caller().try_run(size_, threads, task, data)) run_on_threads(threads, task, data);
}

}  // namespace moeblas::impl::cpu
