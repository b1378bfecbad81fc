#pragma once

#include "runtime/engine/barrier.hpp"
#include "runtime/engine/engine.hpp"

namespace jitccl {

/// Runs the communicator's kernels on its side stream for a while. The side joins the caller's
/// stream again even after an error, without which a graph capture could not end.
class Fork {
 public:
  Fork(Engine& engine, Stream main) : engine_(engine), side_(engine.side_queue()), main_(main) {
    engine.sequencer.follow(barrier_kernel(engine), main);
    catch_up();
    engine.sequencer.continue_on(side());
  }
  Fork(const Fork&) = delete;
  Fork& operator=(const Fork&) = delete;
  ~Fork() {
    try {
      join();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way.
    }
  }

  [[nodiscard]] Stream side() const { return side_.stream(); }
  /// The side waits for what the caller's stream holds now.
  void catch_up() { side_.follow(main_); }
  /// The caller's stream waits for what the side holds now.
  void hand_back() { side_.lead(main_); }

  /// A stream for one copy to or from `peer`, which has caught up with the caller's. On a mesh each
  /// peer has its own, so that all links are busy at once. Elsewhere it is the side.
  Stream branch(int peer) {
    Queue& queue = engine_.topology.is_mesh() ? engine_.link_queue(peer) : side_;
    queue.follow(main_);
    if (&queue != &side_) branches_.at(peer) = &queue;
    return queue.stream();
  }
  /// The side waits for that copy.
  void merge(int peer) {
    if (Queue* const queue = std::exchange(branches_.at(peer), nullptr)) queue->lead(side());
  }

  void join() {
    if (std::exchange(has_joined_, true)) return;
    for (int peer = 0; peer < kMaxRanks; ++peer) merge(peer);
    hand_back();
    engine_.sequencer.continue_on(main_);
  }

 private:
  Engine& engine_;
  Queue& side_;
  Stream main_;
  std::array<Queue*, kMaxRanks> branches_{};
  bool has_joined_ = false;
};

}  // namespace jitccl
