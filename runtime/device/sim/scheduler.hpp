#pragma once

#include <list>

#include "runtime/device/sim/block.hpp"

namespace jitccl::sim {

/// Runs the work of all simulated GPUs, in an order that depends on the seed and the work alone.
class Scheduler {
 public:
  void submit(const std::shared_ptr<Work>& work);
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] const Works& unfinished(int gpu) const { return queued_[gpu]; }

  /// Runs until all work is done or waiting. Returns whether a thread stored or ended.
  bool run();
  /// Advances the kernels' clock, and has the waiting threads look at it when they next run.
  void nudge(std::chrono::nanoseconds passed);
  /// For when a nudge has led to nothing and no more work can come. Throws, unless time will help.
  void report_if_deadlocked() const;
  /// Drops all work, and gives its hosts this error.
  void abandon(ErrorCode code, const std::string& reason);

 private:
  /// The schedule's character, which changes from time to time.
  struct Mood {
    u32 steps_left = 0;
    int starved_gpu = -1;    ///< Its blocks run only when no other can.
    int starved_block = -1;  ///< If set, only this one of them.
    u32 ending_odds = 1;     ///< Against ending a finished kernel, at each step.
    bool overlaps = false;
  };

  void reseed();
  void change_mood();
  bool step();
  bool run_a_block(bool starved, bool try_parked);
  bool end_a_kernel();
  void start_work();
  [[nodiscard]] bool may_start(const Work& work) const;
  void seat_blocks();

  Hardware hardware_;
  std::array<Works, kGpus> queued_;
  std::list<Grid> grids_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::array<u32, kGpus> seated_threads_{};
  Mood mood_;
  bool may_start_more_ = false;
};

}  // namespace jitccl::sim
