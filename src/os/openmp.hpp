// Running on the OpenMP team of the program that calls the library. OpenMP's workers spin between parallel regions, so
// the library's own would have to fight them for the cores. The library links no runtime, and finds it while it runs.
#pragma once

#include <cstdint>

namespace moeblas::impl {

class OpenMp {
public:
    using Task = void (*)(void* data, int32_t index);

    // The runtime that the loaded object `user` calls, where "" is the executable. With null there is none.
    explicit OpenMp(const char* user);

    // That of the executable, or else of an object that links this library. A runtime that is merely loaded is none.
    static const OpenMp& of_caller();

    // Calls task(data, i) for each i below `tasks`, which is at most the `threads` that the whole call may use.
    // It returns false instead where the library's own threads are better: without a runtime; in a forked child, whose
    // OpenMP would wait for workers that it does not have; inside parallel work; for more threads than OpenMP has; and
    // while its workers are short of cores.
    bool try_run(int32_t threads, int32_t tasks, Task task, void* data) const;
    // The same, and then on the library's own threads.
    void run(int32_t threads, int32_t tasks, Task task, void* data) const;

private:
    // GNU's, LLVM's and Intel's runtimes all have these.
    void (*parallel_)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
    int (*max_threads_)() = nullptr;
    int (*in_parallel_)() = nullptr;
};

}  // namespace moeblas::impl
