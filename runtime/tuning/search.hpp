#pragma once

// Looks for the fastest algorithm and launch shape at each size. It knows of no device, and its
// steps depend on the times alone, so ranks that are told the same times stay in step.

#include <optional>
#include <vector>

#include "runtime/tuning/merge.hpp"

namespace jitccl::tuning {

enum class Effort { quick, careful };

/// Runs the calls of one operation on one kind of buffers.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  /// Sets up the call that the other two run.
  virtual void load(std::size_t bytes) = 0;
  /// Microseconds a call, on the slowest rank. A quick timing that is skipped is infinite.
  virtual double time(const Choice& choice, Effort effort) = 0;
  virtual bool gives_right_results(const Choice& choice) = 0;
};

/// What to try. An empty list stands for the usual values.
struct Space {
  /// If given, each is tried in every shape, however far behind it is.
  std::vector<Algorithm> algorithms;
  std::vector<int> threads;
  /// If given, each is tried with every thread count, and otherwise only with the best ones.
  std::vector<int> blocks;
};

struct Sample {
  Choice choice;
  int blocks = 0;  ///< A small message launches fewer than the choice allows.
  Effort effort = Effort::quick;
  double us = 0;
};

/// What the search found at one size.
struct Verdict {
  std::size_t bytes = 0;
  std::vector<Sample> samples;
  Sample built_in;  ///< Its time is NaN if its algorithm is broken, and then nothing wins.
  std::optional<Sample> winner;  ///< If it beat the built-in choice clearly, with right results.
  std::vector<Choice> wrong;     ///< These gave wrong results when they were checked.
};

/// By how much a choice must beat the built-in one, in each of two careful timings.
inline constexpr double kMargin = 0.03;

class Search {
 public:
  /// The `broken` algorithms are never run, even as the built-in choice.
  Search(const Operation& op, Topology topology, BufferKind buffer_kind, Space space,
         Stopwatch& stopwatch, std::vector<Algorithm> broken = {}, Product product = {});

  /// Sizes must come in rising order.
  Verdict at(std::size_t bytes);
  /// What the stopwatch was running, if it threw.
  [[nodiscard]] std::optional<Choice> running() const { return running_; }

 private:
  [[nodiscard]] Sample untimed(const Choice& choice) const;
  Sample time(const Choice& choice, Effort effort);
  bool check(const Choice& choice);
  /// Times the choice quickly, unless the same launch has been.
  double screen(const Choice& choice);
  /// The quick samples, fastest first: of one algorithm, or of all.
  [[nodiscard]] std::vector<Sample> ranking(Algorithm algorithm = Algorithm::automatic) const;
  [[nodiscard]] Request request() const;
  void try_grids();
  void try_tilings();
  void try_threads(Algorithm algorithm);
  void try_fewer_blocks(Algorithm algorithm);
  [[nodiscard]] std::vector<Choice> finalists() const;
  void hold_final();

  const Operation& op_;
  Topology topology_;
  BufferKind buffer_kind_;
  Product product_;
  Space space_;
  Stopwatch& stopwatch_;
  Verdict verdict_;
  std::optional<Choice> last_winner_;
  std::optional<Choice> running_;
  std::vector<Algorithm> broken_;
  bool times_every_shape_;
};

/// The sizes that each verdict speaks for: down to the size before it or, if that is less than a
/// quarter of its own, to half its own. With `open_ended`, the first and last have no outer bound.
std::vector<Finding> findings_of(std::span<const Verdict> verdicts, BufferKind buffer_kind,
                                 bool open_ended, Product product = {});

}  // namespace jitccl::tuning
