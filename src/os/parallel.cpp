#include "os/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "base/error.hpp"
#include "os/processors.hpp"
#include "os/thread_pool.hpp"

namespace moeblas::impl {
namespace {

struct InterruptCheck {
    moeblas_interrupt_check check;
    void* data;
};
constinit thread_local InterruptCheck own_check{};
// The flag of the outermost loop that this thread works for. It passes the caller's answer on to the workers.
constinit thread_local std::atomic<bool>* enclosing_interrupted = nullptr;

class IndexLoop {
public:
    IndexLoop(int64_t count, const std::function<void(int64_t, int)>& body)
        : count_(count), body_(body), failed_(count) {}

    void work(int thread) {
        std::atomic<bool>* const outer = std::exchange(enclosing_interrupted, &interrupted_);
        ++working_;
        for (int64_t index = 0; (index = next_++) < failed_ && !is_interrupted();) {
            try {
                body_(index, thread);
            } catch (...) {
                const std::scoped_lock lock(mutex_);
                if (index < failed_) {
                    failed_ = index;
                    thrown_ = std::current_exception();
                }
            }
        }
        enclosing_interrupted = outer;
        std::unique_lock lock(mutex_);
        if (--working_ == 0) idle_.notify_one();
        // Only this thread can ask, so it keeps asking while the others finish.
        const auto all_idle = [&] { return working_ == 0; };
        while (own_check.check != nullptr && !idle_.wait_for(lock, std::chrono::milliseconds(10), all_idle))
            is_interrupted();
    }

    void finish() const {
        if (interrupted_) fail(MOEBLAS_INTERRUPTED, "the call was interrupted");
        if (failed_ < count_) std::rethrow_exception(thrown_);
    }

private:
    bool is_interrupted() {
        if (!interrupted_ && own_check.check != nullptr) {
            // The check may call the library itself, as a Python signal handler can.
            const InterruptCheck asked = std::exchange(own_check, {});
            if (asked.check(asked.data) != 0) interrupted_ = true;
            own_check = asked;
        }
        return interrupted_;
    }

    const int64_t count_;
    const std::function<void(int64_t, int)>& body_;
    std::atomic<bool> own_flag_ = false;
    std::atomic<bool>& interrupted_ = enclosing_interrupted != nullptr ? *enclosing_interrupted : own_flag_;
    std::atomic<int64_t> next_ = 0, failed_, working_ = 0;
    std::exception_ptr thrown_;
    std::mutex mutex_;
    std::condition_variable idle_;
};

}  // namespace

void for_each_index(int64_t count, int threads, const std::function<void(int64_t, int)>& body) {
    IndexLoop loop(count, body);
    if (count <= 1) threads = 1;
    run_on_threads(
        static_cast<int>(std::min<int64_t>(count, threads > 0 ? threads : default_threads())),
        [](void* data, int32_t thread) { static_cast<IndexLoop*>(data)->work(thread); }, &loop);
    loop.finish();
}

void for_each_index(int64_t count, int threads, const std::function<void(int64_t)>& body) {
    for_each_index(count, threads, [&](int64_t index, int /*thread*/) { body(index); });
}

void set_interrupt_check(moeblas_interrupt_check check, void* data) { own_check = {check, data}; }

}  // namespace moeblas::impl
