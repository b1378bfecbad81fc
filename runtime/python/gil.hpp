#pragma once

// Once the interpreter is ending, CPython before 3.14 ends a daemon thread that asks for the GIL by
// unwinding its stack, which aborts the process from within a destructor. These two stop the thread
// where it is, as 3.14 does.

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace jitccl::python {

template <class Take>
auto take_gil(Take take) {
  try {
    return take();
  } catch (const abi::__forced_unwind&) {
    for (;;) ::pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = take_gil(PyGILState_Ensure);
};

}  // namespace jitccl::python
