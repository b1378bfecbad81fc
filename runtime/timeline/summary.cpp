#include <fmt/core.h>

#include <algorithm>

#include "runtime/timeline/trace.hpp"

namespace jitccl::timeline {
namespace {

constexpr double kNanosecondsInUs = 1000;

struct Cost {
  u64 communication = 0;
  u64 exposed = 0;
};

/// What an interval means for its block while it lasts.
enum Role { communicates, computes, stalls, is_hidden, roles };

/// Sweeps over the beginnings and ends of one block's intervals.
class Tally {
 public:
  void add(const Interval& interval, Role role) {
    edges_.push_back({interval.begin, role, 1});
    edges_.push_back({interval.end, role, -1});
  }

  Cost cost() {
    std::ranges::sort(edges_, {}, &Edge::time);
    Cost total;
    std::array<int, roles> open{};
    u64 before = 0;
    for (const auto& [time, role, change] : edges_) {
      const u64 passed = time - std::exchange(before, time);
      if (open[communicates] > 0) {
        total.communication += passed;
        const bool is_computing = open[computes] > 0 && open[stalls] == 0;
        if (!is_computing && open[is_hidden] == 0) total.exposed += passed;
      }
      open.at(role) += change;
    }
    return total;
  }

 private:
  struct Edge {
    u64 time;
    Role role;
    int change;
  };
  std::vector<Edge> edges_;
};

/// Returns the tally of the block with the most exposed time.
Cost cost_of(const RankTrace& trace) {
  std::map<u32, Tally> blocks;
  std::vector<Interval> callbacks;
  for (const Interval& interval : trace.intervals) {
    if (interval.activity == Activity::callback_begins) {
      callbacks.push_back(interval);
      continue;
    }
    Tally& tally = blocks[interval.block];
    const bool is_gemm = trace.kernels.at(interval.kernel).is_gemm;
    if (interval.activity == Activity::compute) {
      tally.add(interval, is_gemm ? is_hidden : computes);
    } else if (interval.activity != Activity::kernel || !is_gemm) {
      tally.add(interval, communicates);
      // A norm waits in the midst of its arithmetic, whereas a GEMM's other waves go on.
      if (interval.activity == Activity::wait) tally.add(interval, stalls);
    }
  }
  Cost worst;
  for (auto& [block, tally] : blocks) {
    for (const Interval& callback : callbacks) tally.add(callback, is_hidden);
    const Cost cost = tally.cost();
    if (std::pair(cost.exposed, cost.communication) >
        std::pair(worst.exposed, worst.communication)) {
      worst = cost;
    }
  }
  return worst;
}

/// For each call of all ranks, the longest that one of this rank's waves waited in it.
std::map<u32, u64> waits_by_call(const RankTrace& trace) {
  std::map<std::pair<u32, u32>, u32> running;  // The call, by kernel and block.
  std::map<std::tuple<u32, u32, u16>, u64> by_wave;
  std::map<u32, u64> longest;
  for (const Interval& interval : trace.intervals) {
    if (!trace.kernels.at(interval.kernel).is_of_all_ranks) continue;
    const std::pair place(interval.kernel, interval.block);
    if (interval.activity == Activity::kernel) longest.try_emplace(running[place] = interval.call);
    if (interval.activity != Activity::wait || !running.contains(place)) continue;
    const u32 call = running[place];
    u64& waited = by_wave[{call, interval.block, interval.wave}];
    waited += interval.end - interval.begin;
    longest[call] = std::max(longest[call], waited);
  }
  return longest;
}

/// The rank that came last waits least, so no two clocks need be compared.
void find_late_rank(std::span<const RankTrace> ranks, TraceSummary& summary) {
  std::map<u32, std::vector<u64>> calls;
  for (const RankTrace& trace : ranks) {
    for (const auto& [call, waited] : waits_by_call(trace)) calls[call].push_back(waited);
  }
  std::vector<u64> lateness(ranks.size());
  for (const auto& [call, waits] : calls) {
    if (waits.size() != ranks.size()) continue;
    const auto [least, most] = std::ranges::minmax_element(waits);
    lateness[least - waits.begin()] += *most - *least;
  }
  const auto latest = std::ranges::max_element(lateness);
  if (*latest == 0) return;
  summary.late_rank = ranks[latest - lateness.begin()].rank;
  summary.late_us = static_cast<double>(*latest) / kNanosecondsInUs;
}

}  // namespace

TraceSummary summarize(std::span<const RankTrace> ranks) {
  TraceSummary summary;
  Cost worst;
  for (const RankTrace& trace : ranks) {
    summary.dropped += trace.dropped;
    if (const Cost cost = cost_of(trace); cost.exposed >= worst.exposed) worst = cost;
  }
  summary.communication_us = static_cast<double>(worst.communication) / kNanosecondsInUs;
  summary.exposed_us = static_cast<double>(worst.exposed) / kNanosecondsInUs;
  find_late_rank(ranks, summary);
  return summary;
}

std::string describe(const TraceSummary& summary) {
  std::string text = fmt::format("{:.1f} us of {:.1f} us of communication were left exposed; ",
                                 summary.exposed_us, summary.communication_us);
  text += summary.late_rank < 0 ? "no rank was late"
                                : fmt::format("rank {} was late, by {:.1f} us in all",
                                              summary.late_rank, summary.late_us);
  if (summary.dropped == 0) return text;
  return fmt::format(
      "{}. The timeline was full, and lacks its last {} intervals; write it more often", text,
      summary.dropped);
}

}  // namespace jitccl::timeline
