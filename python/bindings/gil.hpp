// Giving up Python's lock, and running Python code that may. When the interpreter exits, it ends a daemon thread that
// asks for the lock again by unwinding the thread's stack. That aborts the process in any C++ frame that cannot throw,
// so these functions let such a thread sleep for good instead, as Python 3.14 itself does.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <functional>

namespace moeblas::python {

[[noreturn]] void sleep_for_good();

// For Python code, during which another thread may take the lock.
template <class Work>
auto surviving_exit(const Work& work) {
    try {
        return work();
    } catch (...) {
        if (std::current_exception() == nullptr) sleep_for_good();  // not an exception, but the thread's end
        throw;
    }
}

// Python's signal handlers still run during a long set-up call, which stops if one raises.
void without_gil(const std::function<void()>& work);

}  // namespace moeblas::python
