#include "runtime/engine/trace.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/engine/barrier.hpp"
#include "runtime/timeline/trace.hpp"

namespace jitccl::timeline {
namespace {

using Clock = Timeline::Clock;
constexpr std::chrono::minutes kWritingTime{5};

/// What a rank tells the first of its node.
struct Report {
  Clock::time_point stamped;  ///< When its Activity::clock was taken, give or take a launch.
  Clock::time_point written_until;
  std::array<char, 16> uuid;
  std::uint64_t ticks_per_ms;
  std::size_t arrivals;
};

/// A moment on both clocks.
struct Reading {
  u64 ticks;
  Clock::time_point time;
};

/// The first stamp pays for a cold launch, so only the second counts.
Clock::time_point stamp_clock(Engine& engine, const Kernel& kernel, Stream stream) {
  Clock::time_point before;
  for (int round = 0; round < 2; ++round) {
    before = Clock::now();
    engine.sequencer.stamp(kernel, Activity::clock, stream);
    engine.device->synchronize(stream);
  }
  return before + (Clock::now() - before) / 2;
}

void download(Device& device, const TimelineMemory* memory, RankTrace& trace, Stream stream) {
  u64 count = 0;
  device.copy(&count, &memory->count, sizeof count, stream);
  device.synchronize(stream);
  trace.intervals.resize(std::min<u64>(count, kMaxIntervals));
  trace.dropped = count - trace.intervals.size();
  if (count == 0) return;
  device.copy(trace.intervals.data(), memory->intervals, trace.intervals.size() * sizeof(Interval),
              stream);
  device.synchronize(stream);
}

/// A full timeline has no room for the stamp, and is taken to have ended just then.
Reading reading_of(const RankTrace& trace, const Report& report) {
  u64 latest = 0;
  for (const Interval& interval : trace.intervals) latest = std::max(latest, interval.end);
  return {latest, report.stamped};
}

void to_host_time(RankTrace& trace, Reading reading, std::uint64_t ticks_per_ms) {
  const auto convert = [&](u64 ticks) {
    const auto since = static_cast<double>(static_cast<std::int64_t>(ticks - reading.ticks));
    return static_cast<u64>(
        std::chrono::nanoseconds(reading.time.time_since_epoch()).count() +
        static_cast<std::int64_t>(since * (1e6 / static_cast<double>(ticks_per_ms))));
  };
  // Of those that begin at one tick, a kernel comes before what it holds.
  std::ranges::stable_sort(trace.intervals, {}, [](const Interval& one) {
    return std::pair(one.begin, one.activity != Activity::kernel);
  });
  Interval* callback = nullptr;
  for (Interval& interval : trace.intervals) {
    interval.begin = convert(interval.begin);
    interval.end = convert(interval.end);
    if (interval.activity == Activity::callback_begins) callback = &interval;
    if (interval.activity == Activity::callback_ends && callback != nullptr) {
      std::exchange(callback, nullptr)->end = interval.begin;
    }
  }
  std::erase_if(trace.intervals,
                [](const Interval& one) { return one.activity > Activity::callback_begins; });
}

/// Collective. A list of kernels could outgrow a message, so they come one at a time.
std::vector<RankTrace> gather_arrivals(Engine& engine, const std::vector<Report>& reports) {
  std::vector<RankTrace> traces(reports.size());
  const auto& own = engine.timeline->arrivals;
  for (std::size_t i = 0; i < std::ranges::max(reports, {}, &Report::arrivals).arrivals; ++i) {
    const auto all = engine.group.gather("write_trace", [&] {
      return i < own.size() ? bootstrap::encode(own[i]) : bootstrap::Message{};
    });
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].bytes.empty()) continue;
      const auto arrival = bootstrap::decode<Timeline::Arrival>(all[rank]);
      traces[rank].kernels[arrival.trace] = arrival;
      if (arrival.started >= reports[rank].written_until) traces[rank].arrivals.push_back(arrival);
    }
  }
  return traces;
}

/// Each node writes a file, and all but the first put their first rank in its name.
std::filesystem::path path_for(const Engine& engine, const std::string& path) {
  std::filesystem::path file = parse_place(path, "write_trace");
  if (const int first = engine.group.name_of(0); first != 0) {
    file.replace_extension(fmt::format(".rank{}{}", first, file.extension().string()));
  }
  return file;
}

struct Figures {
  double communication_us;
  double exposed_us;
  int late_rank;
  double late_us;
  std::uint64_t dropped;
};

}  // namespace

TraceSummary write_trace(Engine& engine, const std::string& path) {
  if (!engine.timeline) {
    throw Error(ErrorCode::invalid_argument,
                "write_trace: this communicator keeps no timeline; make it with Options::trace");
  }
  bootstrap::Group& group = engine.group;
  Device& device = *engine.device;
  Timeline& timeline = *engine.timeline;
  const Kernel& kernel = barrier_kernel(engine);
  Stream stream = engine.side_queue().stream();
  group.together("write_trace", [] {});
  const auto own_report = [&] {
    device.synchronize_all();
    return bootstrap::encode(Report{stamp_clock(engine, kernel, stream), timeline.written_until,
                                    device.info().uuid, device.info().clock_ticks_per_ms,
                                    timeline.arrivals.size()});
  };
  std::vector<Report> reports;
  for (const auto& message :
       group.gather("write_trace", own_report, group.timeout() + kWritingTime)) {
    reports.push_back(bootstrap::decode<Report>(message));
  }
  std::vector<RankTrace> traces = gather_arrivals(engine, reports);

  const auto write = [&] {
    if (group.rank() != 0) return bootstrap::Message{};
    // Ranks on one GPU have one clock, and keep their exact distances.
    std::map<std::array<char, 16>, Reading> readings;
    for (int rank = 0; rank < group.world(); ++rank) {
      RankTrace& trace = traces[rank];
      trace.rank = group.name_of(rank);
      download(device, timeline.memory(rank), trace, stream);
      const auto reading =
          readings.try_emplace(reports[rank].uuid, reading_of(trace, reports[rank]));
      to_host_time(trace, reading.first->second, reports[rank].ticks_per_ms);
    }
    write_perfetto(traces, path_for(engine, path));
    const auto [communication, exposed, late, lateness, dropped, text] = summarize(traces);
    return bootstrap::encode(Figures{communication, exposed, late, lateness, dropped});
  };
  // If the file cannot be written, all throw here and keep their timelines.
  const auto figures = bootstrap::decode<Figures>(
      group.gather("write_trace", write, group.timeout() + kWritingTime).front());
  timeline.written_until = Clock::now();
  timeline.drop_intervals(stream);
  device.synchronize(stream);

  TraceSummary summary{figures.communication_us, figures.exposed_us, figures.late_rank,
                       figures.late_us, figures.dropped};
  summary.text = describe(summary);
  return summary;
}

}  // namespace jitccl::timeline
