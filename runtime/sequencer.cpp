#include "runtime/sequencer.hpp"

#include <fmt/core.h>

#include <atomic>
#include <bit>

#include "jit/text.hpp"
#include "templates/roll_call_abi.cuh"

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
  if (word != 0) group_.fail(describe(std::bit_cast<Failure>(word)));
}

Error Sequencer::describe_in_job(const Failure& failure) const {
  const auto rank = [](u32 half) { return half == kNobody ? -1 : static_cast<int>(half); };
  const int culprit = rank(failure.call & kNobody);
  const int reporter = rank(failure.call >> 16);
  const Failure::Kind kind = failure.kind;
  const std::string who = culprit < 0 ? "a rank" : fmt::format("rank {}", culprit);
  if (kind == Failure::timeout) {
    return {ErrorCode::timeout,
            fmt::format(
                "{} was over {} late for a call across nodes, or has gone. Check that every "
                "rank makes the same calls in the same order; JITCCL_TIMEOUT sets the deadline.",
                who, text::format_duration(group_.timeout())),
            culprit};
  }
  if (kind == Failure::mismatch) {
    return {
        ErrorCode::mismatch,
        fmt::format("{} and {} disagree on a call across nodes. Check that every rank makes "
                    "the same calls in the same order, with the same count, dtype and options.",
                    fmt::format("rank {}", reporter < 0 ? group_.name_of(group_.rank()) : reporter),
                    who),
        culprit};
  }
  return {ErrorCode::peer_failed, fmt::format("a call across nodes has lost {}.", who), culprit};
}

Error Sequencer::describe(const Failure& failure) const {
  if (failure.is_of_job) return describe_in_job(failure);
  const int reporter = group_.name_of(failure.reporter);
  int peer = failure.culprit == Failure::kSomePeer ? -1 : failure.culprit;
  int culprit = group_.name_of(peer);
  const u64 call = u64{failure.call} + 1;
  const std::string waited = text::format_duration(group_.timeout());
  if (failure.kind == Failure::overlap) {
    return {ErrorCode::mismatch,
            fmt::format("two calls ran at once on rank {} (call {}). Order a graph's replay "
                        "against the communicator's calls on other streams.",
                        reporter, call),
            reporter};
  }
  if (failure.kind == Failure::misuse) {
    return {ErrorCode::invalid_argument,
            fmt::format("on rank {}, a custom kernel named a rank that does not exist, or put more "
                        "elements than their destination has (call {}).",
                        reporter, call),
            reporter};
  }
  if (failure.kind == Failure::mismatch) {
    return {ErrorCode::mismatch,
            fmt::format("rank {} and rank {} disagree on call {}. Check that every rank makes the "
                        "same calls in the same order, with the same count, dtype and options, and "
                        "the same registered buffers at the same offsets.",
                        reporter, culprit, call),
            culprit};
  }
  if (culprit == reporter) {
    return {ErrorCode::timeout,
            fmt::format("rank {} waited over {} for its own earlier call on another stream; "
                        "JITCCL_TIMEOUT sets the deadline.",
                        reporter, waited),
            culprit};
  }
  // A rank that has joined a call leaves it unfinished only by dying.
  for (int other = 0; other < group_.world() && peer < 0; ++other) {
    if (group_.has_gone(other)) peer = other;
  }
  culprit = group_.name_of(peer);
  std::string whom = "its peers' data";
  if (culprit >= 0) whom = fmt::format("rank {}", culprit);
  const bool gone = peer >= 0 && group_.has_gone(peer);
  return {ErrorCode::timeout,
          fmt::format("rank {} waited {} for {} (call {}){}. Check that every rank makes the same "
                      "calls in the same order; JITCCL_TIMEOUT sets the deadline.",
                      reporter, waited, whom, call, gone ? ", which has gone" : ""),
          culprit};
}

}  // namespace jitccl
