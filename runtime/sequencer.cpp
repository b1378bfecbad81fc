#include "runtime/sequencer.hpp"

#include <atomic>
#include <bit>

#include "runtime/failure_text.hpp"

namespace jitccl {
namespace {

std::atomic<int> ranks_alive = 0;  ///< In this process, of all communicators.

/// A waiting kernel that lets the next one in holds twice its seats. That must not keep out a
/// kernel that a peer is waiting for: another rank's, or another communicator's.
bool can_let_ahead(const Topology& topology, const Plan& plan) {
  const bool is_light = plan.blocks * plan.threads <= topology.max_blocks * kMaxThreads / 2;
  const bool is_alone = ranks_alive.load(std::memory_order_relaxed) == topology.ranks_in_process;
  return !topology.contended && (is_light || is_alone);
}

}  // namespace

Sequencer::Sequencer(bootstrap::Group& group, Device& device, const Workspace& workspace,
                     Memory host_failure, const Topology& topology, TimelineMemory* timeline)
    : group_(group),
      device_(device),
      host_failure_(std::move(host_failure)),
      topology_(topology),
      team_(workspace.all.team) {
  team_.host_failure = new (host_failure_.get()) u64{0};
  team_.finished = &workspace.signals(group.rank())->finished;
  team_.timeline = timeline;
  team_.timeout = group.timeout().count() * device.info().clock_ticks_per_ms;
  ++ranks_alive;
}

Sequencer::~Sequencer() { --ranks_alive; }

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

void Sequencer::enlist(TeamArgs& team, Channel& channel, const Kernel& kernel, const Plan& plan,
                       u64 call, Stream stream) {
  follow(kernel, stream);
  team = channel.team;
  team.host_failure = team_.host_failure;
  team.finished = capturing_ ? nullptr : team_.finished;
  team.fingerprint = fingerprint({kernel.id, ++channel.position, call,
                                  static_cast<u64>(plan.blocks), static_cast<u64>(plan.threads)});
  team.timeline = team_.timeline;
  team.timeout = team_.timeout;
  team.blocks = static_cast<u16>(plan.blocks);
  team.lets_ahead = can_let_ahead(topology_, plan);
}

void Sequencer::enlist_alone(TeamArgs& team, const Kernel& kernel, Stream stream, bool ordered) {
  if (ordered) follow(kernel, stream);
  team = team_;
  if (!ordered || capturing_) team.finished = nullptr;
}

void Sequencer::check() {
  group_.check();
  const u64 word = std::atomic_ref(*team_.host_failure).load(std::memory_order_relaxed);
  if (word != 0) group_.fail(describe(std::bit_cast<Failure>(word), group_));
}

}  // namespace jitccl
