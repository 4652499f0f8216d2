#include "torch_threads.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "backoff.hpp"

namespace moeblas::python {
namespace {

using Clock = Backoff::Clock;

// A process can hold several OpenMP runtimes. A preloaded one replaces GNU's for PyTorch, but cannot replace LLVM's.
template <class Function>
Function* torch_import(const char* name) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return nullptr;
    void* found = dlsym(library, "__kmpc_fork_call") == nullptr ? dlsym(RTLD_DEFAULT, name) : nullptr;
    if (found == nullptr) found = dlsym(library, name);
    dlclose(library);
    return reinterpret_cast<Function*>(found);
}

// GNU's, LLVM's and Intel's runtimes all have these.
struct OpenMp {
    using Parallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    Parallel* parallel = torch_import<Parallel>("GOMP_parallel");
    int (*max_threads)() = torch_import<int()>("omp_get_max_threads");
    int (*thread_number)() = torch_import<int()>("omp_get_thread_num");
};

bool is_forked = false;
const bool sees_forks = pthread_atfork(nullptr, nullptr, [] { is_forked = true; }) == 0;

// Each thread that uses OpenMP has a team of its own.
thread_local Backoff backoff;

struct Region {
    const OpenMp& openmp;
    int32_t tasks;
    void (*task)(void*, int32_t);
    void* data;
    std::atomic<int32_t> next = 0;
    Clock::duration worked{};  // by the caller

    void run() {
        const bool is_caller = openmp.thread_number() == 0;
        const Clock::time_point start = is_caller ? Clock::now() : Clock::time_point();
        for (int32_t index = 0; (index = next++) < tasks;) task(data, index);
        if (is_caller) worked = Clock::now() - start;
    }
};

void run_region(void* openmp, int32_t tasks, void (*task)(void*, int32_t), void* data) {
    Region region{*static_cast<const OpenMp*>(openmp), tasks, task, data};
    const Clock::time_point start = Clock::now();
    // Always PyTorch's whole team, since OpenMP ends and starts threads whenever the size changes.
    region.openmp.parallel([](void* self) { static_cast<Region*>(self)->run(); }, &region, 0, 0);
    const Clock::time_point end = Clock::now();
    backoff.record(end, region.worked, end - start - region.worked);
}

}  // namespace

std::optional<moeblas_threads> torch_threads(int32_t count) {
    static OpenMp openmp;
    const bool found = openmp.parallel != nullptr && openmp.max_threads != nullptr && openmp.thread_number != nullptr;
    if (!found || !sees_forks || is_forked || count > openmp.max_threads() || !backoff.is_over(Clock::now())) return {};
    return moeblas_threads{sizeof(moeblas_threads), count, &openmp, run_region};
}

}  // namespace moeblas::python
