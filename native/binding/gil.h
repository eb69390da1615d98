// Lets go of the GIL, in ways that are safe on a daemon thread.
#pragma once

#include <nanobind/nanobind.h>

#include <unistd.h>

// Python ends a thread that asks for the GIL during the interpreter's exit by unwinding its stack,
// which aborts the process when it meets C++. So such a thread sleeps here until the process ends.
// `call` uses Python's C API, and throws nothing of its own.
template <typename Call> auto sleep_if_exiting(Call call) noexcept {
    try {
        return call();
    } catch (...) {
        for (;;)
            pause();
    }
}

// For a scope. Short work should keep the GIL, since getting it back may take milliseconds.
class WithoutGil {
public:
    explicit WithoutGil(bool is_long = true) : paused(is_long ? PyEval_SaveThread() : nullptr) {}
    WithoutGil(const WithoutGil &) = delete;
    ~WithoutGil() {
        if (paused)
            sleep_if_exiting([this] { PyEval_RestoreThread(paused); });
    }

private:
    PyThreadState *paused;
};
