// A parallel loop for set-up work on the host, whose body may throw and which the program can interrupt.
#pragma once

#include <cstdint>
#include <functional>

#include "moeblas/core.h"

namespace moeblas::impl {

// Calls body(i) for each i below `count`. If any throw, it passes on the exception of the lowest i, so the message does
// not depend on the threads. With 0 threads it takes default_threads().
void for_each_index(int64_t count, int threads, const std::function<void(int64_t)>& body);
// The same for a body that keeps scratch memory for each thread, which it numbers from 0 to `threads` - 1.
void for_each_index(int64_t count, int threads, const std::function<void(int64_t index, int thread)>& body);

// As moeblas_set_interrupt_check. It stops this thread's loops, and the loops inside them, between two indices.
void set_interrupt_check(moeblas_interrupt_check check, void* data);

}  // namespace moeblas::impl
