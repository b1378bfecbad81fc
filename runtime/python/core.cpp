#include "runtime/python/core.hpp"

#include <thread>

#include "runtime/engine/engine.hpp"

namespace jitccl::python {
namespace {

/// How long `close` lets another thread's call go on, before it aborts the communicator.
constexpr std::chrono::milliseconds kTimeToFinish{1000};

}  // namespace

void Core::refuse_closed() {
  throw Error(ErrorCode::invalid_argument, "the communicator has been closed");
}

std::exception_ptr Core::end(bool collects) noexcept {
  if (!comm_) return {};
  std::shared_ptr<Communicator> taken = std::move(comm_);
  const WithoutGil released;
  const auto held = std::move(taken);
  // One that has not been set up has nothing to close, or is left to the call that sets it up.
  if (EngineAccess::if_set_up(*held) == nullptr) return {};
  Engine& engine = EngineAccess::of(*held);
  // From a callback, the closing is left to the call that is under way.
  if (engine.is_in_forked_child() || (Call::depth != 0 && held.use_count() > 1)) return {};
  for (const Deadline deadline(kTimeToFinish); held.use_count() > 1;) {
    if (deadline.passed()) engine.abort();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const std::optional<Error> failure = engine.close(collects);
  return failure ? std::make_exception_ptr(*failure) : nullptr;
}

void Core::close(bool raises) {
  end_waits_on_ctrl_c();
  if (const std::exception_ptr failure = end(raises)) std::rethrow_exception(failure);
}

void Core::abort() const {
  const WithoutGil released;
  if (const auto comm = until_closed_.lock()) comm->abort();
}

}  // namespace jitccl::python
