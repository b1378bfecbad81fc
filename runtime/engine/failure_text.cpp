#include "runtime/engine/failure_text.hpp"

#include <fmt/core.h>

#include <atomic>
#include <bit>

#include "jit/text.hpp"
#include "templates/call_check_abi.cuh"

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
  if (kind == Failure::mismatch || kind == Failure::contents) {
    return {ErrorCode::mismatch,
            fmt::format(
                "{} and {} disagree on a call across nodes. Check that every rank makes "
                "the same calls in the same order, with the same shape, dtype, options and bias.",
                fmt::format("rank {}", reporter < 0 ? group.name_of(group.rank()) : reporter), who),
            culprit};
  }
  return {ErrorCode::peer_failed, fmt::format("a call across nodes has lost {}.", who), culprit};
}

/// It is empty for a failure that has nothing to do with experts.
std::string_view problem_with_routing(Failure::Kind kind) {
  switch (kind) {
    case Failure::expert_id:
      return "moe_dispatch met an expert id that is neither -1 nor one of the experts";
    case Failure::expert_row:
      return "the tokens that are grouped by expert need a row that their buffer does not have";
    case Failure::lost_token:
      return "moe_combine was sent results for more tokens than it was told of";
    default:
      return {};
  }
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
  if (const std::string_view problem = problem_with_routing(failure.kind); !problem.empty()) {
    return {ErrorCode::invalid_argument,
            fmt::format("on rank {}, {} (call {}).", reporter, problem, call), reporter};
  }
  if (failure.kind == Failure::mismatch) {
    return {ErrorCode::mismatch,
            fmt::format("rank {} and rank {} disagree on call {}. Check that every rank makes the "
                        "same calls in the same order, with the same shape, dtype and options, and "
                        "the same registered buffers at the same offsets.",
                        reporter, culprit, call),
            culprit};
  }
  if (failure.kind == Failure::contents) {
    return {ErrorCode::mismatch,
            fmt::format("rank {} and rank {} pass different values in a bias or in an epilogue's "
                        "tensor (call {}). In an all-reduce one rank may apply them for all, so "
                        "they must be the same on every rank.",
                        reporter, culprit, call),
            peer == group.rank() ? reporter : culprit};
  }
  if (failure.kind == Failure::lost) {
    // It may have gone because of a failure, which then says more.
    return group.news_of(peer).value_or(
        Error(ErrorCode::peer_failed,
              fmt::format("rank {} lost rank {}, which has gone (call {}). Look at that rank's "
                          "output for the cause.",
                          reporter, culprit, call),
              culprit));
  }
  if (failure.kind == Failure::interrupted || failure.kind == Failure::on_host) {
    Error own = bootstrap::Group::interrupted(reporter);
    if (failure.reporter == group.rank()) return own;
    return group.news_of(failure.reporter)
        .value_or(Error(ErrorCode::peer_failed, own.what(), reporter));
  }
  if (culprit == reporter) {
    return {ErrorCode::timeout,
            fmt::format("rank {} waited over {} for its own earlier call on another stream; "
                        "JITCCL_TIMEOUT sets the deadline.",
                        reporter, waited),
            culprit};
  }
  // A rank that has joined a call leaves it unfinished only by dying.
  const bootstrap::RankMask ended = group.board().peers_with(bootstrap::StatusBoard::ended);
  if (peer < 0 && ended != 0) peer = std::countr_zero(ended);
  culprit = group.name_of(peer);
  std::string whom = "its peers' data";
  if (culprit >= 0) whom = fmt::format("rank {}", culprit);
  const bool gone = peer >= 0 && (ended & bootstrap::mask_of(peer)) != 0;
  return {ErrorCode::timeout,
          fmt::format("rank {} waited {} for {} (call {}){}. Check that every rank makes the same "
                      "calls in the same order; JITCCL_TIMEOUT sets the deadline.",
                      reporter, waited, whom, call, gone ? ", which has gone" : ""),
          culprit};
}

void trade_failures(HostStatus& status, bootstrap::Group& group) {
  const std::atomic_ref word(status.failure);
  const Error* const known = group.failure();
  u64 reported = word.load(std::memory_order_relaxed);
  if (known == nullptr && reported != 0) {
    group.record(describe(std::bit_cast<Failure>(reported), group));
  }
  if (known == nullptr || reported != 0) return;
  const auto self = static_cast<u8>(group.rank());
  Failure failure{.kind = Failure::on_host, .reporter = self, .culprit = self};
  for (int peer = 0; peer < group.world(); ++peer) {
    if (group.name_of(peer) == known->rank()) failure.culprit = static_cast<u8>(peer);
  }
  word.compare_exchange_strong(reported, std::bit_cast<u64>(failure));
}

}  // namespace jitccl
