#pragma once

// From what the ranks have recorded to a file and a summary.

#include <filesystem>
#include <jitccl/trace.hpp>
#include <map>
#include <span>

#include "runtime/timeline/timeline.hpp"

namespace jitccl::timeline {

/// All of one rank's timeline.
struct RankTrace {
  int rank = 0;
  std::vector<Timeline::Arrival> arrivals;  ///< Since the last trace.
  std::map<u32, Timeline::Arrival> kernels;
  /// By their beginning, in nanoseconds of Timeline::Clock. A callback's work is one interval of
  /// Activity::callback_begins.
  std::vector<Interval> intervals;
  std::uint64_t dropped = 0;
};

/// Leaves the text empty.
TraceSummary summarize(std::span<const RankTrace> ranks);
std::string describe(const TraceSummary& summary);
/// In Chrome's JSON trace format.
void write_perfetto(std::span<const RankTrace> ranks, const std::filesystem::path& path);

}  // namespace jitccl::timeline
