#include "tools/harness/timing.hpp"

#include <algorithm>
#include <numeric>

#include "tools/harness/own_kernel.hpp"

namespace jitccl::harness {
namespace {

constexpr int kRounds = 5;

/// Enqueues a replay, with no rank's thread ahead of another's. A replay that finds its stream's
/// queue full blocks in NVIDIA's driver (seen in 580), and no thread of the process can record an
/// event meanwhile. If what fills the queue waits for such a thread's next call, that never ends.
/// Graphs with memsets, such as cuBLASLt's for few rows, fill a queue in about seven replays.
void replay_in_step(Rank& rank, const Queue::Replay& replay) {
  rank.barrier();
  replay();
  rank.barrier();
}

/// The rounds are enqueued together behind a warm-up, so none pays for ranks starting apart.
std::vector<double> time_rounds(Device& device, Queue& queue, const std::function<void()>& round) {
  round();
  const std::size_t first = queue.stamp();
  for (int i = 0; i < kRounds; ++i) {
    round();
    queue.stamp();
  }
  device.synchronize(queue.stream());
  std::vector<double> times(kRounds);
  for (int i = 0; i < kRounds; ++i) times[i] = queue.elapsed_us(first + i, first + i + 1);
  return times;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The median of the slowest rank's times for `round`.
double time_on_all(Rank& rank, const Queue::Replay& round) {
  rank.barrier();
  round();  // The first launch uploads a graph, or loads a kernel.
  rank.comm.synchronize(rank.stream);
  rank.barrier();
  std::vector<double> times =
      time_rounds(*rank.engine.device, *rank.queue, [&] { replay_in_step(rank, round); });
  rank.comm.check();
  for (double& time : times) time = std::ranges::max(rank.gather(time));
  return median(times);
}

std::function<void()> repeated(int repeats, const std::function<void()>& enqueue) {
  return [=] {
    for (int i = 0; i < repeats; ++i) enqueue();
  };
}

}  // namespace

double time_in_graph(Rank& rank, int repeats, const std::function<void()>& enqueue) {
  return time_on_all(rank, rank.queue->capture(repeated(repeats, enqueue))) / repeats;
}

double time_eagerly(Rank& rank, int repeats, const std::function<void()>& enqueue) {
  // More than this would fill the driver's queue; see `replay_in_step`.
  repeats = std::min(repeats, 50);
  return time_on_all(rank, repeated(repeats, enqueue)) / repeats;
}

std::vector<double> time_in_turns(Rank& rank, int repeats,
                                  std::span<const std::function<void()>> rivals,
                                  std::size_t turns) {
  std::vector<Queue::Replay> replays;
  for (const auto& enqueue : rivals) {
    replays.push_back(rank.queue->capture(repeated(repeats, enqueue)));
  }
  rank.comm.prepare(Op::barrier, DType::u8);
  rank.barrier();
  for (const Queue::Replay& replay : replays) replay_in_step(rank, replay);
  rank.comm.synchronize(rank.stream);
  rank.barrier();

  std::vector<std::vector<std::size_t>> starts(rivals.size());
  for (std::size_t turn = 0; turn < turns; ++turn) {
    for (std::size_t k = 0; k < rivals.size(); ++k) {
      // A rival inherits the clock of the one before it, so the order changes half way.
      const std::size_t rival = turn < turns / 2 ? k : rivals.size() - 1 - k;
      rank.comm.barrier(rank.stream);
      starts[rival].push_back(rank.queue->stamp());
      replay_in_step(rank, replays[rival]);
      rank.queue->stamp();
    }
  }
  rank.comm.synchronize(rank.stream);
  std::vector<double> medians;
  for (const auto& stamps : starts) {
    std::vector<double> times(stamps.size());
    std::ranges::transform(stamps, times.begin(), [&](std::size_t start) {
      return std::ranges::max(rank.gather(rank.queue->elapsed_us(start, start + 1)));
    });
    medians.push_back(median(times) / repeats);
  }
  return medians;
}

std::size_t count_wrong(Rank& rank, Batch& batch) {
  std::size_t wrong = 0;
  for (const Mistake& mistake : batch.verify()) wrong += mistake.wrong;
  const std::vector<double> all = rank.gather(static_cast<double>(wrong));
  return static_cast<std::size_t>(std::accumulate(all.begin(), all.end(), 0.0));
}

Measurement measure(Rank& rank, Batch& batch, int repeats, Method method) {
  std::optional<KernelBetween> between;
  if (method.has_kernel_between) between.emplace(rank);
  batch.load(1);
  const double us = (method.is_eager ? time_eagerly : time_in_graph)(rank, repeats, [&] {
    batch.enqueue(0, rank.stream);
    if (between) between->enqueue(batch, 0);
  });
  return {us, count_wrong(rank, batch)};
}

double copy_bandwidth(Device& device) {
  constexpr std::size_t kBytes = 1024 * kMiB;
  const Memory from = device.allocate(kBytes, Transport::ipc, MemoryUse::data);
  const Memory to = device.allocate(kBytes, Transport::ipc, MemoryUse::data);
  const auto queue = device.make_queue();
  device.fill(from.get(), 0x3F8A'1B2C, kBytes / 4, queue->stream());
  const auto copy = [&] { device.copy(to.get(), from.get(), kBytes, queue->stream()); };
  return 2.0 * kBytes / median(time_rounds(device, *queue, copy));
}

}  // namespace jitccl::harness
