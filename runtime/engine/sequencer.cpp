#include "runtime/engine/sequencer.hpp"

#include <atomic>
#include <bit>

#include "runtime/dispatch/registry.hpp"

namespace jitccl {
namespace {

/// Half as much again as the longest deadline, a year, then fits in 32 bits.
constexpr std::chrono::milliseconds kShortestPeriod{16};
constexpr int kPoisonThreads = 256;

std::atomic<int> ranks_alive = 0;  ///< In this process, of all communicators.

}  // namespace

Sequencer::Sequencer(bootstrap::Group& group, Device& device, const Workspace& workspace,
                     Memory host_memory, const Topology& topology, TimelineMemory* timeline)
    : group_(group),
      device_(device),
      host_memory_(std::move(host_memory)),
      topology_(topology),
      team_(workspace.all.team) {
  auto& [status, runs] = *new (host_memory_.get()) HostMemory{};
  for (std::size_t value = 0; value < runs.size(); ++value)
    runs.at(value).fill(static_cast<u8>(value));
  for (int rank = 0; rank < group.world(); ++rank) {
    status.failure_words[rank] = reinterpret_cast<u64>(&workspace.signals(rank)->failure);
  }
  team_.host = &status;
  team_.home = workspace.signals(group.rank());
  team_.finished = &team_.home->finished;
  team_.timeline = timeline;
  const u64 ticks_per_ms = device.info().clock_ticks_per_ms;
  team_.period_shift = static_cast<u8>(std::bit_width(kShortestPeriod.count() * ticks_per_ms - 1));
  team_.timeout =
      static_cast<u32>((group.timeout().count() * ticks_per_ms >> team_.period_shift) + 1);
  ++ranks_alive;
}

Sequencer::~Sequencer() { --ranks_alive; }

// With PDL, a waiting kernel and the next are resident together. They must not keep out a kernel
// that a peer is waiting for: another rank's, or another communicator's.
bool Sequencer::can_overlap_heavy_kernels() const {
  return !topology_.contended &&
         ranks_alive.load(std::memory_order_relaxed) == topology_.ranks_in_process;
}

void Sequencer::follow(const Kernel& kernel, Stream stream) {
  const std::uint64_t capture = device_.capture_id(stream);
  capturing_ = capture != 0;
  if (capturing_) {
    if (capture == capture_id_ && stream != captured_stream_) {
      device_.order(captured_stream_, stream);
    }
    capture_id_ = capture;
    captured_stream_ = stream;
  } else if (stream != eager_stream_) {
    if (counted_blocks_ != 0) {
      const GateArgs gate{team_, counted_blocks_};
      device_.launch({kernel.gate.get(), 1, 1, std::as_bytes(std::span(&gate, 1)), stream});
    }
    eager_stream_ = stream;
  }
}

void Sequencer::stamp(const Kernel& kernel, Activity activity, Stream stream) {
  const GateArgs gate{team_, 0, activity};
  device_.launch({kernel.gate.get(), 1, 1, std::as_bytes(std::span(&gate, 1)), stream});
}

void Sequencer::fill_team_args(TeamArgs& team, Channel& channel, const Kernel& kernel,
                               const Plan& plan, u64 call, Stream stream) {
  if (plan.blocks > topology_.waiting_blocks)
    enqueue_barrier(*barrier_, channel, fingerprint({kernel.id, call}), {}, stream);
  follow(kernel, stream);
  team = channel.team;
  team.home = team_.home;
  team.host = team_.host;
  team.finished = capturing_ ? nullptr : team_.finished;
  team.fingerprint = fingerprint({kernel.id, ++channel.position, channel.facts, call,
                                  static_cast<u64>(plan.blocks), static_cast<u64>(plan.threads)});
  team.timeline = team_.timeline;
  team.timeout = team_.timeout;
  team.period_shift = team_.period_shift;
  team.blocks = static_cast<u16>(plan.blocks);
  const bool is_light = plan.blocks * plan.threads <= topology_.max_blocks * kMaxThreads / 2;
  team.uses_pdl = is_light ? !topology_.contended : can_overlap_heavy_kernels();
}

void Sequencer::enqueue_barrier(const Kernel& barrier, Channel& channel, u64 mark,
                                const Poison& output, Stream stream) {
  const Plan grid = plan(kBarrier, topology_, {});
  CollectiveArgs args{.poison = {output}};
  fill_team_args(args.team, channel, barrier, grid, mark, stream);
  launch(barrier, grid.blocks, grid.threads, args, stream,
         std::array{Extent{output.data, output.bytes}});
}

void Sequencer::fill_local_args(TeamArgs& team, const Kernel& kernel, Stream stream, bool ordered) {
  if (ordered) follow(kernel, stream);
  team = team_;
  if (!ordered || capturing_) team.finished = nullptr;
}

void Sequencer::poison_if_failed(const Kernel& barrier, const Poison& output, Stream stream,
                                 bool ordered) {
  PoisonArgs args{.poison = {output}};
  fill_local_args(args.team, barrier, stream, ordered);
  const std::array extents{Extent{output.data, output.bytes}};
  launch({.function = barrier.poison.get(),
          .threads = kPoisonThreads,
          .args = std::as_bytes(std::span(&args, 1)),
          .stream = stream,
          .buffers = extents,
          .may_start_early = false},
         ordered);
}

void Sequencer::poison(const Poison& output, Stream stream) {
  constexpr std::size_t kWord = sizeof(u32);
  auto* const first = static_cast<std::byte*>(output.data);
  const std::size_t head =
      std::min<std::size_t>(-reinterpret_cast<std::uintptr_t>(first) % kWord, output.bytes);
  const std::size_t words = (output.bytes - head) / kWord;
  const std::size_t tail = (output.bytes - head) % kWord;
  const u8* const run =
      reinterpret_cast<HostMemory*>(host_memory_.get())->runs.at(output.value).data();
  if (head != 0) device_.copy(first, run, head, stream);
  if (words != 0) device_.fill(first + head, output.value * 0x01010101U, words, stream);
  if (tail != 0) device_.copy(first + head + words * kWord, run, tail, stream);
}

}  // namespace jitccl
