#pragma once

// Takes the search through operations and sizes, and past candidates that fail.

#include "runtime/tuning/search.hpp"
#include "tools/harness/ranks.hpp"

namespace jitccl::harness {

/// One operation on one kind of buffers, and what is known of it so far.
struct Series {
  const Operation* op = nullptr;
  BufferKind buffer_kind = BufferKind::plain;
  std::vector<tuning::Verdict> verdicts;  ///< There is one for each size that is done.
  std::vector<Algorithm> broken;          ///< They failed once, and each try could cost a deadline.
  bool given_up = false;
  // A GEMM has these, and its rows take the place of the sweep's sizes.
  Product product{};
  std::vector<std::size_t> rows{};
};

struct Setback {
  const Series* series = nullptr;  ///< Null if the ranks did not start.
  std::size_t bytes = 0;
  std::optional<Choice> choice;  ///< Empty if it came between candidates.
  std::string error;
};

struct Sweep {
  std::vector<std::size_t> sizes;  ///< In rising order.
  tuning::Space space;
  /// Starts new ranks, and runs a body on those of this process. A failure spoils a communicator.
  std::function<void(const std::function<void(Rank&)>& body)> start;
  /// Ranks that are processes may not agree on what failed, so they cannot start again.
  bool can_restart = true;
  int lead = 0;  ///< The one rank of this process that keeps the results.
  std::function<std::unique_ptr<tuning::Stopwatch>(Rank&, const Series&)> make_stopwatch;
  /// Called by the lead, as a series gets another verdict.
  std::function<void(const Rank&, const Series&)> on_verdict;
  std::function<void(const Setback&)> on_setback;

  [[nodiscard]] std::span<const std::size_t> sizes_of(const Series& series) const {
    return series.rows.empty() ? sizes : series.rows;
  }
};

/// Fills in the series. After a failure it goes on without the algorithm that was running or, if
/// none was, without the rest of that series.
void run_sweep(const Sweep& sweep, std::vector<Series>& all);

}  // namespace jitccl::harness
