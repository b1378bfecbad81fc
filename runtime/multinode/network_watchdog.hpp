#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/engine/engine.hpp"
#include "runtime/multinode/layout.hpp"
#include "runtime/multinode/network.hpp"
#include "templates/call_check_abi.cuh"

namespace jitccl::multinode {

/// Gives the calls that cross the network what those within a node have: the ranks' calls are
/// compared, every wait has a deadline, and an error names the rank.
///
/// A kernel before and after each call keeps a board in host memory. A thread watches it, and
/// aborts the networks if a call lasts too long or meets trouble. That works for a graph's replay
/// too, and for a caller who waits on the stream without jitccl.
class NetworkWatchdog {
 public:
  /// Collective within the node.
  NetworkWatchdog(Engine& engine, const Layout& layout, std::vector<Network*> networks);

  /// Enqueues `work` between the two kernels. It has to trade `sent` and `received`.
  void guard(const CallCheck& check, Stream stream, const std::function<void()>& work,
             const CheckedMessages& messages = {});
  [[nodiscard]] CallHeader* sent(int index) const { return &board_->sent[index]; }
  [[nodiscard]] CallHeader* received(int index) const { return &board_->received[index]; }

  // The guard's kernels keep no order among streams, and neither do copies. These two go around
  // all.
  void follow(Stream stream);
  /// It also poisons the call's `output` after a failure.
  void seal(Stream stream, const Poison& output = {}) {
    engine_.sequencer.poison_if_failed(kernel_, output, stream, true);
  }

 private:
  void launch(CallCheckArgs::Step step, const CallCheck& check, const CheckedMessages& messages,
              Stream stream);
  void watch(const std::stop_token& stop);
  [[nodiscard]] bool is_busy() const;
  [[nodiscard]] CallCheck current_check() const;
  [[nodiscard]] Failure judge() const;
  /// Whether the call under way is known to fail, here or on another node.
  [[nodiscard]] bool is_doomed() const;
  /// With no `async_error`, the deadline has passed.
  void give_up(const std::optional<std::string>& async_error);

  Engine& engine_;
  const Layout& layout_;
  std::vector<Network*> networks_;
  const Kernel& kernel_;
  Memory memory_;
  CallBoard* board_;

  std::mutex mutex_;
  std::atomic<bool> has_given_up_ = false;
  std::jthread thread_;
};

}  // namespace jitccl::multinode
