#include "torch_threads.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace moeblas::python {
namespace {

using Clock = std::chrono::steady_clock;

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

// OpenMP's barrier waits a time slice for a worker that has no core. Such stalls may take a twentieth of the time: each
// runs up a debt, and once that is more than a passing hiccup's, OpenMP is avoided until it is paid.
class Backoff {
public:
    bool is_over() const { return Clock::now() >= until_; }

    void record(Clock::duration worked, Clock::duration waited) {
        using namespace std::chrono_literals;
        if (waited < 1ms || waited < worked / 4) return;
        const Clock::time_point now = Clock::now();
        paid_at_ = std::min<Clock::time_point>(std::max(paid_at_, now) + 20 * waited, now + 5s);
        if (paid_at_ > now + 500ms) until_ = paid_at_;
    }

private:
    Clock::time_point paid_at_, until_;
};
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
    backoff.record(region.worked, Clock::now() - start - region.worked);
}

}  // namespace

std::optional<moeblas_threads> torch_threads(int32_t count) {
    static OpenMp openmp;
    const bool found = openmp.parallel != nullptr && openmp.max_threads != nullptr && openmp.thread_number != nullptr;
    if (!found || !sees_forks || is_forked || count > openmp.max_threads() || !backoff.is_over()) return {};
    return moeblas_threads{sizeof(moeblas_threads), count, &openmp, run_region};
}

}  // namespace moeblas::python
