// Lets go of the GIL for a scope, in a way that is safe on a daemon thread.
#pragma once

#include <nanobind/nanobind.h>

#include <unistd.h>

// Python ends a thread that asks for the GIL during the interpreter's exit by unwinding its stack,
// which aborts the process when it meets C++. So such a thread sleeps here until the process ends.
inline void take_gil_back(PyThreadState *paused) noexcept {
    try {
        PyEval_RestoreThread(paused);
    } catch (...) {
        for (;;)
            pause();
    }
}

class WithoutGil {
public:
    WithoutGil() : paused(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil &) = delete;
    ~WithoutGil() { take_gil_back(paused); }

private:
    PyThreadState *paused;
};
