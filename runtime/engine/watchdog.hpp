#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/base/this_process.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
#include "runtime/memory/workspace.hpp"

namespace jitccl {

/// A thread that watches over one rank of a communicator, whatever the caller's threads are doing.
/// It shows the peers that the rank is alive, keeps the clock by which kernels time their waits,
/// and takes a failure from wherever it was found to the kernels, the peers and the user.
class Watchdog {
 public:
  explicit Watchdog(bootstrap::Group& group);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Watches the kernels that are launched with `team` too, until `detach`.
  void attach(std::shared_ptr<Device> device, const TeamArgs& team, const Workspace& workspace);
  void detach();
  /// Detaches from a device on which no kernel of the communicator runs until the next `attach`.
  void suspend();

  /// For a group that has failed: ends the waits of running kernels, and makes those that start
  /// after this returns only poison their outputs. Any thread may call it.
  void stop_kernels();
  /// Logs the failure, if there is one that has been neither collected nor logged.
  void report();
  /// Waits until this many of the rank's blocks have finished, and for nothing else on the device.
  /// Returns false if that takes longer than `patience`, or the device has faulted.
  bool await_blocks(u64 blocks, std::chrono::milliseconds patience);

  /// A process that exits with communicators open has not died, and must not lose a failure.
  static void announce_exit();

 private:
  void run(const std::stop_token& stop);
  void talk_to_kernels(std::chrono::milliseconds now);
  void hear_peers();
  bool have_kernels_ended();
  // The next two need `device_mutex_`.
  u64 read(const u64* on_device);
  void copy_word(u64* to, const u64* from);

  bootstrap::Group& group_;
  Birthplace birthplace_;
  std::atomic<bool> has_reported_ = false;
  std::atomic<bool> has_stopped_kernels_ = false;
  std::atomic<bool> is_suspended_ = false;

  std::mutex status_mutex_;  ///< Guards the next two, and is never held while waiting.
  std::shared_ptr<Device> device_;
  TeamArgs team_{};
  std::mutex device_mutex_;       ///< Held while the device is in use, so that `detach` waits.
  std::unique_ptr<Queue> queue_;  ///< Made when first needed.
  std::vector<const u64*> running_marks_;

  // Only the thread uses these.
  int idle_looks_ = 0;
  std::optional<Deadline> grace_;

  std::jthread thread_;
};

}  // namespace jitccl
