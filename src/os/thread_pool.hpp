// The library's own threads. Each thread that calls the library gets a pool of workers, which start when it first needs
// them and end when it ends.
//
// A barrier on all threads, as in OpenMP, costs a whole time slice whenever one of them has no core. Our tasks take
// their items from a counter, so any subset of the threads can finish a job, and this pool has a gate instead:
//
//   caller     open | task ............. | close | wait for those inside |
//   worker 1        | enter | task ............... | leave
//   worker 2        (has no core)                            | finds the gate closed
//
// With no free core, a job therefore takes as long as on one thread. A worker that cannot be started, or that a forked
// child did not inherit, is just one more that never enters.
#pragma once

#include <cstdint>

namespace moeblas::impl {

// Calls task(data, 0) on this thread, and task(data, i) on each worker i below `threads` that gets there before that
// call returns. It returns when all those calls have. The task must not throw. Inside a task, it uses no workers.
void run_on_threads(int threads, void (*task)(void* data, int32_t thread), void* data);

// Whether this thread is running such a task beside others.
bool is_inside_task();

// For a thread that waits until another, which is running, ends a short job. If that takes long, the other has probably
// lost its core, so this one offers its own, and in the end sleeps.
class Spinner {
public:
    void pause();

private:
    int turns_ = 0;
};

}  // namespace moeblas::impl
