#include "gil.hpp"

#include <chrono>
#include <thread>
#include <utility>

#include "moeblas/core.h"

namespace moeblas::python {
namespace {

using namespace std::chrono_literals;

class ReleasedLock {
public:
    // A signal handler may call the library too.
    ReleasedLock() : outer_(std::exchange(innermost, this)), state_(PyEval_SaveThread()) { install(); }
    ~ReleasedLock() {
        innermost = outer_;
        install();
        reacquire();
    }
    ReleasedLock(const ReleasedLock&) = delete;
    ReleasedLock& operator=(const ReleasedLock&) = delete;

private:
    static inline thread_local ReleasedLock* innermost = nullptr;

    static void install() {
        const moeblas_interrupt_check check = [](void* self) -> int32_t {
            return static_cast<ReleasedLock*>(self)->has_handler_raised() ? 1 : 0;
        };
        moeblas_set_interrupt_check(innermost != nullptr ? check : nullptr, innermost);
    }

    void reacquire() const {
        surviving_exit([&] { PyEval_RestoreThread(state_); });
    }

    // Seldom, since a busy Python thread keeps the lock for 5 ms.
    bool has_handler_raised() {
        const auto now = std::chrono::steady_clock::now();
        if (raised_ || now < next_check_) return raised_;
        if (std::exchange(next_check_, now + 100ms) == decltype(now){}) return false;
        reacquire();
        raised_ = PyErr_CheckSignals() != 0;
        state_ = PyEval_SaveThread();
        return raised_;
    }

    ReleasedLock* outer_;
    PyThreadState* state_;
    std::chrono::steady_clock::time_point next_check_;
    bool raised_ = false;
};

}  // namespace

void sleep_for_good() {
    for (;;) std::this_thread::sleep_for(1h);
}

void without_gil(const std::function<void()>& work) {
    std::exception_ptr thrown;
    {
        const ReleasedLock released;
        try {
            work();
        } catch (...) {
            thrown = std::current_exception();
        }
    }
    if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
    if (thrown) std::rethrow_exception(thrown);
}

}  // namespace moeblas::python
