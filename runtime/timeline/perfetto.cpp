// A rank is a process. Its threads are the host, the callbacks' work, and each wave that records.

#include <fmt/core.h>

#include <fstream>
#include <limits>
#include <set>

#include "jit/files.hpp"
#include "runtime/timeline/trace.hpp"

namespace jitccl::timeline {
namespace {

constexpr u32 kHostTrack = 1;
constexpr u32 kCallbackTrack = 2;
constexpr u32 kWavesInABlock = 32;
/// The numbers of threads have to differ between processes too.
constexpr u32 kTracksOfARank = 1U << 20;

u64 nanoseconds(Timeline::Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

/// Its names are identifiers and plain words, so they need no escaping.
class Writer {
 public:
  Writer(std::ostream& out, u64 origin) : out_(out), origin_(origin) {}

  void add(const RankTrace& trace) {
    process_ = trace.rank + 1;
    named_.clear();
    label("process_name", 0, fmt::format("rank {}", trace.rank));
    label("thread_name", kHostTrack, "host");
    for (const Timeline::Arrival& one : trace.arrivals) {
      const char* const kind = one.compiled ? "compile" : "cache hit";
      slice(kHostTrack, kind, fmt::format("{} {}", kind, one.name.data()), nanoseconds(one.started),
            nanoseconds(one.fetched));
      slice(kHostTrack, "load", fmt::format("load {}", one.name.data()), nanoseconds(one.fetched),
            nanoseconds(one.loaded));
    }
    for (const Interval& interval : trace.intervals) add(trace, interval);
  }

 private:
  void add(const RankTrace& trace, const Interval& interval) {
    constexpr std::array kKinds{"kernel", "wait", "move", "compute", "callback"};
    const bool is_callback = interval.activity == Activity::callback_begins;
    const u32 track =
        is_callback ? kCallbackTrack : (interval.block + 1) * kWavesInABlock + interval.wave;
    if (named_.insert(track).second) {
      label("thread_name", track,
            is_callback ? "callbacks"
                        : fmt::format("block {} wave {}", interval.block, interval.wave));
    }
    const char* const kind = kKinds.at(static_cast<int>(interval.activity));
    if (interval.activity != Activity::kernel) {
      slice(track, kind, kind, interval.begin, interval.end);
      return;
    }
    const Timeline::Arrival& kernel = trace.kernels.at(interval.kernel);
    slice(track, kind, kernel.name.data(), interval.begin, interval.end);
    // A collective moves data whenever it does nothing else.
    if (!kernel.is_gemm) slice(track, "move", "move", interval.begin, interval.end);
  }

  void label(std::string_view what, u32 track, std::string_view name) {
    event(track, fmt::format(R"("ph":"M","name":"{}","args":{{"name":"{}"}})", what, name));
  }

  void slice(u32 track, std::string_view kind, std::string_view name, u64 begin, u64 end) {
    const auto us = [](u64 time) { return fmt::format("{}.{:03}", time / 1000, time % 1000); };
    event(track, fmt::format(R"("ph":"X","cat":"{}","name":"{}","ts":{},"dur":{})", kind, name,
                             us(begin - origin_), us(end - begin)));
  }

  void event(u32 track, std::string_view fields) {
    out_ << std::exchange(separator_, ",\n")
         << fmt::format(R"({{"pid":{},"tid":{},{}}})", process_,
                        track == 0 ? process_ : process_ * kTracksOfARank + track, fields);
  }

  std::ostream& out_;
  u64 origin_;
  u32 process_ = 0;
  std::set<u32> named_;
  const char* separator_ = "\n";
};

}  // namespace

void write_perfetto(std::span<const RankTrace> ranks, const std::filesystem::path& path) {
  u64 origin = std::numeric_limits<u64>::max();
  for (const RankTrace& trace : ranks) {
    if (!trace.intervals.empty()) origin = std::min(origin, trace.intervals.front().begin);
    if (!trace.arrivals.empty())
      origin = std::min(origin, nanoseconds(trace.arrivals.front().started));
  }
  std::ofstream out(path);
  if (out) {
    out << R"({"displayTimeUnit":"ns","traceEvents":[)";
    Writer writer(out, origin);
    for (const RankTrace& trace : ranks) writer.add(trace);
    out << "\n]}\n";
    out.close();
  }
  if (!out) jit::throw_system_error("write the trace " + path.string(), errno);
}

}  // namespace jitccl::timeline
