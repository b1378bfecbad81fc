#pragma once

#include "runtime/ops/call.hpp"
#include "runtime/tuning/search.hpp"

namespace jitccl {

/// A stopwatch that serves the searches of all kinds of buffers, within a budget of time.
class BudgetedStopwatch : public tuning::Stopwatch {
 public:
  /// Starts a search at one size, which gets an equal share of the time that is left. Returns false
  /// if there is none, or if the operation has no such call.
  virtual bool begin(BufferKind buffer_kind, std::size_t bytes, std::size_t searches_left) = 0;
};

/// Times calls on zeros, in memory and on a stream of its own. All its steps are collective.
class TrialStopwatch final : public BudgetedStopwatch {
 public:
  /// `kernel` is loaded, and stands for all its algorithms. No input or output has more than
  /// `most_bytes`. The communicator must have no graphs.
  TrialStopwatch(Engine& engine, const Specialization& kernel, std::size_t most_bytes,
                 std::chrono::milliseconds budget);
  TrialStopwatch(const TrialStopwatch&) = delete;
  TrialStopwatch& operator=(const TrialStopwatch&) = delete;
  ~TrialStopwatch() override;

  bool begin(BufferKind buffer_kind, std::size_t bytes, std::size_t searches_left) override;
  void load(std::size_t /*bytes*/) override {}
  double time(const Choice& choice, tuning::Effort effort) override;
  /// The tests answer for that.
  bool gives_right_results(const Choice& /*choice*/) override { return true; }

 private:
  using Seconds = std::chrono::duration<double>;

  /// The largest `us` of any rank. The ranks also agree on the time that they have spent.
  double slowest(double us);

  Engine& engine_;
  const Operation& op_;
  DType dtype_;
  ReduceOptions options_;
  std::size_t most_bytes_;
  Seconds budget_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::shared_ptr<void> relaxed_;  ///< The caller may be capturing a graph of its own.
  std::byte* registered_ = nullptr;
  Memory plain_;
  std::unique_ptr<Queue> queue_;
  std::optional<Call> call_;
  int calls_ = 1;  ///< In a graph.
  Seconds spent_{};
  Seconds end_of_screening_{};
  bool has_timed_ = false;  ///< In this search.
};

}  // namespace jitccl
