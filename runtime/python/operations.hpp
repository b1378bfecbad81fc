#pragma once

#include <nanobind/nanobind.h>

#include <jitccl/communicator.hpp>
#include <memory>

namespace jitccl::python {

/// A communicator as Python holds it. A call keeps it alive, so another thread may close it
/// meanwhile.
class Core {
 public:
  explicit Core(Communicator comm) : comm_(std::make_shared<Communicator>(std::move(comm))) {}
  Core(Core&&) = default;
  Core& operator=(Core&&) = default;
  ~Core() { close(); }

  /// Returns `work(communicator)`, which runs without the GIL.
  template <class Work>
  auto use(Work work) const {
    std::shared_ptr<Communicator> held = comm_;
    if (!held) refuse_closed();
    const nanobind::gil_scoped_release released;
    const auto last_to_go = std::move(held);
    return work(*last_to_go);
  }

  void close() {
    if (!comm_) return;
    std::shared_ptr<Communicator> held = std::move(comm_);
    const nanobind::gil_scoped_release released;
    held.reset();
  }

 private:
  [[noreturn]] static void refuse_closed();

  std::shared_ptr<Communicator> comm_;
};

/// How many of this thread's calls the library has counted. A call adds itself once its arguments
/// have passed the checks here. Python has any other call that fails counted afterwards.
inline thread_local std::size_t counted_calls = 0;

void define_operations(nanobind::class_<Core>& core);

}  // namespace jitccl::python
