#include "runtime/failure_text.hpp"

#include <fmt/core.h>

#include "jit/text.hpp"
#include "templates/roll_call_abi.cuh"

namespace jitccl {
namespace {

Error describe_in_job(const Failure& failure, const bootstrap::Group& group) {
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
                who, text::format_duration(group.timeout())),
            culprit};
  }
  if (kind == Failure::mismatch) {
    return {ErrorCode::mismatch,
            fmt::format(
                "{} and {} disagree on a call across nodes. Check that every rank makes "
                "the same calls in the same order, with the same count, dtype and options.",
                fmt::format("rank {}", reporter < 0 ? group.name_of(group.rank()) : reporter), who),
            culprit};
  }
  return {ErrorCode::peer_failed, fmt::format("a call across nodes has lost {}.", who), culprit};
}

}  // namespace

Error describe(const Failure& failure, const bootstrap::Group& group) {
  if (failure.is_of_job) return describe_in_job(failure, group);
  const int reporter = group.name_of(failure.reporter);
  int peer = failure.culprit == Failure::kSomePeer ? -1 : failure.culprit;
  int culprit = group.name_of(peer);
  const u64 call = u64{failure.call} + 1;
  const std::string waited = text::format_duration(group.timeout());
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
  for (int other = 0; other < group.world() && peer < 0; ++other) {
    if (group.has_gone(other)) peer = other;
  }
  culprit = group.name_of(peer);
  std::string whom = "its peers' data";
  if (culprit >= 0) whom = fmt::format("rank {}", culprit);
  const bool gone = peer >= 0 && group.has_gone(peer);
  return {ErrorCode::timeout,
          fmt::format("rank {} waited {} for {} (call {}){}. Check that every rank makes the same "
                      "calls in the same order; JITCCL_TIMEOUT sets the deadline.",
                      reporter, waited, whom, call, gone ? ", which has gone" : ""),
          culprit};
}

}  // namespace jitccl
