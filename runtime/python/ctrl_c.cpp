#include "runtime/python/ctrl_c.hpp"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "runtime/base/deadline.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;
using Handler = void (*)(int);

/// Looking takes a system call, which would slow a run of small calls.
constexpr std::chrono::milliseconds kLookInterval{100};

/// It is set once. A later handler of another library may call ours, which must not call it back.
std::atomic<Handler> pythons_handler = nullptr;
std::atomic<bool> has_interrupted = false;

void on_sigint(int number) {
  interrupt_waits();
  has_interrupted = true;
  pythons_handler.load()(number);
}

}  // namespace

void end_waits_on_ctrl_c() {
  // The main thread is back in Python, so it has had its KeyboardInterrupt, or gets it now.
  if (has_interrupted && ::gettid() == ::getpid()) {
    has_interrupted = false;
    resume_waits();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  static std::chrono::steady_clock::time_point last_look;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_look < kLookInterval) return;
  last_look = now;

  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  const Handler current = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || current == SIG_DFL || current == SIG_IGN) return;
  if (pythons_handler != nullptr && current != pythons_handler) return;
  const nb::module_ signal = nb::module_::import_("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
  pythons_handler = current;
  action.sa_handler = on_sigint;
  ::sigaction(SIGINT, &action, nullptr);
}

}  // namespace jitccl::python
