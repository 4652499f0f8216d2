// A parallel loop for set-up work on the host, whose body may throw.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>

namespace moeblas::impl {

// Calls body(i) for each i below `count`. If any throw, it passes on the exception of the lowest i, so the message does
// not depend on the threads. With 0 threads it takes OpenMP's default.
inline void for_each_index(int64_t count, int threads, const std::function<void(int64_t)>& body) {
    std::atomic<int64_t> failed = count;
    std::exception_ptr thrown;
#pragma omp parallel for schedule(dynamic) num_threads(threads > 0 ? threads : omp_get_max_threads()) if (count > 1)
    for (int64_t index = 0; index < count; ++index) {
        if (index > failed) continue;
        try {
            body(index);
        } catch (...) {
#pragma omp critical(moeblas_for_each_index)
            if (index < failed) {
                failed = index;
                thrown = std::current_exception();
            }
        }
    }
    if (thrown) std::rethrow_exception(thrown);
}

}  // namespace moeblas::impl
