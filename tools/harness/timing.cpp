#include "tools/harness/timing.hpp"

#include <algorithm>
#include <numeric>

namespace jitccl::harness {
namespace {

constexpr int kRounds = 5;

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

}  // namespace

double time_in_graph(Rank& rank, int repeats, const std::function<void()>& enqueue) {
  const Queue::Replay replay = rank.queue->capture([&] {
    for (int i = 0; i < repeats; ++i) enqueue();
  });
  rank.barrier();
  replay();  // The first launch uploads the graph.
  rank.comm.synchronize(rank.stream);
  rank.barrier();
  std::vector<double> times = time_rounds(*rank.engine.device, *rank.queue, replay);
  rank.comm.check();
  for (double& time : times) time = std::ranges::max(rank.gather(time));
  return median(times) / repeats;
}

Measurement measure(Rank& rank, Batch& batch, int repeats) {
  batch.load(1);
  Measurement result;
  result.us = time_in_graph(rank, repeats, [&] { batch.enqueue(0, rank.stream); });
  std::size_t wrong = 0;
  for (const Mistake& mistake : batch.verify()) wrong += mistake.wrong;
  const std::vector<double> all = rank.gather(static_cast<double>(wrong));
  result.wrong = static_cast<std::size_t>(std::accumulate(all.begin(), all.end(), 0.0));
  return result;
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
