#pragma once

#include <cstdint>
#include <string>

namespace jitccl {

/// What a timeline shows. docs/timeline.md says how each figure is reckoned.
struct TraceSummary {
  // The times are those of the rank with the most exposed time.
  double communication_us = 0;  ///< Spent waiting for peers or moving data.
  double exposed_us = 0;        ///< The part of that which no computation hid.

  int late_rank = -1;  ///< The one that the others waited for longest; -1 if none waited.
  double late_us = 0;
  std::uint64_t dropped = 0;  ///< Intervals that found no room.
  std::string text;           ///< These figures as text for people.
};

}  // namespace jitccl
