#pragma once

#include <functional>

#include "tools/harness/batch.hpp"

namespace jitccl::harness {

/// Collective: microseconds for one `enqueue` on the rank's stream. Every rank replays a graph of
/// `repeats` of them, once to warm up and five times more; this is the median of the slowest
/// rank's times.
double time_in_graph(Rank& rank, int repeats, const std::function<void()>& enqueue);

/// Times several rivals, whose replays take turns. The ranks start each replay together.
std::vector<double> time_in_turns(Rank& rank, int repeats,
                                  std::span<const std::function<void()>> rivals,
                                  std::size_t turns = 12);

/// How many calls a benchmark puts in a graph.
inline int repeats_for(std::size_t bytes) { return bytes > 1 * kMiB ? 20 : 500; }

struct Measurement {
  double us = 0;
  std::size_t wrong = 0;  ///< Over all ranks, in the results that the timed calls left.
};

/// Collective: the wrong elements in all ranks' outputs.
std::size_t count_wrong(Rank& rank, Batch& batch);

/// As `time_in_graph`, with no graph. It shows the device's time only if the hosts keep ahead.
double time_eagerly(Rank& rank, int repeats, const std::function<void()>& enqueue);

struct Method {
  bool is_eager = false;
  bool has_kernel_between = false;  ///< The time then includes a KernelBetween.
};

/// Collective: times the first call of a batch.
Measurement measure(Rank& rank, Batch& batch, int repeats, Method method = {});

/// The bytes that a large copy reads plus writes in a microsecond.
double copy_bandwidth(Device& device);

}  // namespace jitccl::harness
