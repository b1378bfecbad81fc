#pragma once

#include <functional>

#include "tools/harness/batch.hpp"

namespace jitccl::harness {

/// Collective: microseconds for one `enqueue` on the rank's stream. Every rank replays a graph of
/// `repeats` of them, once to warm up and five times more; this is the median of the slowest
/// rank's times.
double time_in_graph(Rank& rank, int repeats, const std::function<void()>& enqueue);

struct Measurement {
  double us = 0;
  std::size_t wrong = 0;  ///< Over all ranks, in the results that the timed calls left.
};

/// Collective: times the first call of a batch, 500 to a graph or 20 if it is `large`.
Measurement measure(Rank& rank, Batch& batch, bool large);

/// The bytes that a large copy reads plus writes in a microsecond.
double copy_bandwidth(Device& device);

}  // namespace jitccl::harness
