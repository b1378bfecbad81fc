#pragma once

#include <jitccl/communicator.hpp>
#include <memory>

#include "runtime/python/ctrl_c.hpp"
#include "runtime/python/gil.hpp"

namespace jitccl::python {

/// A communicator as Python holds it. A call keeps it alive, so another thread may close it
/// meanwhile.
class Core {
 public:
  explicit Core(Communicator comm)
      : comm_(std::make_shared<Communicator>(std::move(comm))), until_closed_(comm_) {}
  Core(Core&&) = default;
  Core& operator=(Core&&) = default;
  ~Core() { static_cast<void>(end(false)); }

  /// Returns `work(communicator)`, which runs without the GIL.
  template <class Work>
  auto use(Work work) const {
    end_waits_on_ctrl_c();
    std::shared_ptr<Communicator> held = comm_;
    if (!held) refuse_closed();
    const WithoutGil released;
    const Call call{std::move(held)};
    return work(*call.comm);
  }

  /// A failure that nobody has collected is thrown if `raises`, and otherwise logged.
  void close(bool raises);
  /// It also ends the wait of a thread that is in `close`.
  void abort() const;

 private:
  /// Counts the calls that this thread is in.
  struct Call {
    explicit Call(std::shared_ptr<Communicator> held) : comm(std::move(held)) { ++depth; }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { --depth; }

    static inline thread_local int depth = 0;
    std::shared_ptr<Communicator> comm;
  };

  [[noreturn]] static void refuse_closed();
  std::exception_ptr end(bool collects) noexcept;

  std::shared_ptr<Communicator> comm_;
  std::weak_ptr<Communicator> until_closed_;
};

}  // namespace jitccl::python
