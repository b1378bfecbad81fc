#pragma once

#include <atomic>
#include <mutex>

#include "runtime/engine/engine.hpp"

namespace jitccl {

/// A communicator from `split` that is set up at its first use.
struct Communicator::Deferred {
  /// Collective the first time. If set-up fails, every later call throws the same error.
  Engine& engine();
  // Any thread may call the next two at any time.
  void abort();
  void check() const;

  bootstrap::Membership membership;
  Settings settings;
  std::shared_ptr<Device> parents_device;
  Birthplace birthplace;

  std::once_flag setting_up;
  std::shared_ptr<Engine> made;
  std::optional<Error> failure;
  // The next two say that `made` or `failure` may be read.
  std::atomic<Engine*> ready = nullptr;
  std::atomic<bool> has_failed = false;
  std::atomic<bool> is_aborted = false;
};

}  // namespace jitccl
