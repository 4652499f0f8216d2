#include "os/thread_pool.hpp"

#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <thread>
#include <utility>

#include "os/processors.hpp"

namespace moeblas::impl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Processors fetch cache lines in pairs.
constexpr size_t kApart = 128;

void pause_briefly() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

// How long a waiting thread keeps its core, and until when it stays awake while offering the core to others.
struct Patience {
    Clock::duration spinning, awake;
};
// Waking a worker takes longer than a small job, so it stays awake between a model's layers.
constexpr Patience kBetweenJobs{20us, 2ms};
// The caller never yields, since a busy neighbour would keep the core for a time slice. A sleeper gets it back at once.
constexpr Patience kForWorkers{200us, 200us};

// Where one thread waits for a condition. Whoever makes the condition true calls wake(), which never blocks.
class Waiter {
public:
    Waiter() { sem_init(&signal_, 0, 0); }
    ~Waiter() { sem_destroy(&signal_); }
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;

    template <class Ready>
    void wait(Patience patience, Ready ready) {
        if (ready()) return;
        const Clock::time_point start = Clock::now();
        for (Clock::duration waited{}; waited < patience.awake; waited = Clock::now() - start) {
            if (waited > patience.spinning) std::this_thread::yield();
            for (int turn = 0; turn < 64; ++turn) {
                if (ready()) return;
                pause_briefly();
            }
        }
        // A signal that is left over from an earlier wait only costs one more turn.
        for (asleep_ = true; !ready(); asleep_ = true) sem_wait(&signal_);
        asleep_ = false;
    }

    void wake() {
        if (asleep_ && asleep_.exchange(false)) sem_post(&signal_);
    }

private:
    std::atomic<bool> asleep_ = false;
    sem_t signal_{};
};

// A hot call may start workers, and must neither throw nor use the program's operator new.
template <class Object>
Object* create() {
    void* memory = std::aligned_alloc(alignof(Object), sizeof(Object));
    return memory != nullptr ? new (memory) Object : nullptr;
}

template <class Object>
void destroy(Object* object) {
    std::destroy_at(object);
    std::free(object);
}

constinit thread_local bool inside_task = false;

class ThreadPool {
public:
    ~ThreadPool() {
        announce(kStop);
        while (first_ != nullptr) {
            pthread_join(first_->handle, nullptr);
            destroy(std::exchange(first_, first_->next));
        }
    }

    void run(int threads, void (*task)(void*, int32_t), void* data) {
        start_workers(threads);
        gate_.task = task;
        gate_.data = data;
        gate_.threads = threads;
        gate_.state += kOpen;
        announce(threads);
        task(data, 0);
        gate_.state -= kOpen;
        caller_.wait(kForWorkers, [&] { return gate_.state == 0; });
    }

private:
    static constexpr int32_t kOpen = 1 << 30, kStop = INT32_MAX;

    struct alignas(kApart) Worker {
        Waiter waiter;
        ThreadPool* pool = nullptr;
        int32_t index = 0;
        pthread_t handle{};
        Worker* next = nullptr;
    };

    // Aligned so that Clang loads and stores it in one instruction.
    struct alignas(uint64_t) Notice {
        uint32_t serial;
        int32_t threads;
    };

    // The job may be read only by those who entered while it was open.
    struct Gate {
        std::atomic<int32_t> state = 0;  // kOpen, plus the number of workers inside
        int32_t threads = 0;
        void (*task)(void*, int32_t) = nullptr;
        void* data = nullptr;
    };

    void announce(int32_t threads) {
        notice_ = {++serial_, threads};
        for (Worker* worker = first_; worker != nullptr && worker->index < threads; worker = worker->next)
            worker->waiter.wake();
    }

    void serve(Worker& self) {
        inside_task = true;
        for (Notice notice{};;) {
            self.waiter.wait(kBetweenJobs, [&, served = notice.serial] {
                notice = notice_;
                return notice.serial != served && self.index < notice.threads;
            });
            if (notice.threads == kStop) return;
            if (gate_.state++ >= kOpen && self.index < gate_.threads) gate_.task(gate_.data, self.index);
            if (--gate_.state == 0) caller_.wake();
        }
    }

    void start_workers(int threads) {
        if (size_ >= threads || Clock::now() < next_attempt_) return;
        const auto serve = [](void* data) -> void* {
            Worker& self = *static_cast<Worker*>(data);
            self.pool->serve(self);
            return nullptr;
        };
        while (size_ < threads) {
            auto* worker = create<Worker>();
            if (worker == nullptr) break;
            worker->pool = this;
            worker->index = size_;
            if (pthread_create(&worker->handle, nullptr, serve, worker) != 0) {
                destroy(worker);
                break;
            }
            place_worker(worker->handle, worker->index);
            *std::exchange(end_, &worker->next) = worker;
            ++size_;
        }
        if (size_ < threads) next_attempt_ = Clock::now() + 1s;
    }

    alignas(kApart) std::atomic<Notice> notice_{};
    alignas(kApart) Gate gate_;
    alignas(kApart) Waiter caller_;
    // Only the caller uses these.
    alignas(kApart) uint32_t serial_ = 0;
    int32_t size_ = 1;  // with the caller
    Worker *first_ = nullptr, **end_ = &first_;
    Clock::time_point next_attempt_;
};

// A key and not a thread_local object, which exit() would destroy while static destructors may still call the library.
pthread_key_t pool_key;
const bool has_pool_key =
    pthread_key_create(&pool_key, [](void* pool) { destroy(static_cast<ThreadPool*>(pool)); }) == 0 &&
    // A forked child has none of the workers, so it forgets them and starts its own.
    pthread_atfork(nullptr, nullptr, [] { pthread_setspecific(pool_key, nullptr); }) == 0;

// Null if there is no memory for one.
ThreadPool* own_pool() {
    if (!has_pool_key) return nullptr;
    if (void* pool = pthread_getspecific(pool_key)) return static_cast<ThreadPool*>(pool);
    auto* pool = create<ThreadPool>();
    if (pool == nullptr || pthread_setspecific(pool_key, pool) == 0) return pool;
    destroy(pool);
    return nullptr;
}

}  // namespace

void run_on_threads(int threads, void (*task)(void*, int32_t), void* data) {
    ThreadPool* pool = threads > 1 && !inside_task ? own_pool() : nullptr;
    if (pool == nullptr) return task(data, 0);
    inside_task = true;
    pool->run(threads, task, data);
    inside_task = false;
}

void Spinner::pause() {
    constexpr int kPauses = 1024, kYields = 4096;
    if (turns_ == kPauses + kYields) return std::this_thread::sleep_for(50us);
    ++turns_ <= kPauses ? pause_briefly() : std::this_thread::yield();
}

bool is_inside_task() { return inside_task; }

}  // namespace moeblas::impl
