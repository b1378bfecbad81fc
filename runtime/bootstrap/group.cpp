#include "runtime/bootstrap/group.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>
#include <exception>

#include "runtime/bootstrap/rendezvous.hpp"

namespace jitccl::bootstrap {
namespace {

// The first byte of a message says whether a result or an error's text follows.
constexpr char kDone = '+';
constexpr char kFailed = '-';
constexpr std::size_t kMaxReasonBytes = 4096;

/// Notices a peer whose process has stood still for a whole deadline while this one ran. A step
/// that allows more than the deadline does so only for a peer that is at work.
class StopDetector {
 public:
  StopDetector(const StatusBoard& board, Group::Timeout timeout)
      : board_(board), timeout_(std::max<Group::Timeout>(timeout, std::chrono::seconds(1))) {}

  void check(std::string_view step, int self, RankMask absent) {
    absent &= board_.peers_with(StatusBoard::watched);
    for (; absent != 0; absent &= absent - 1) {
      const int peer = std::countr_zero(absent);
      auto& [beat, since] = seen_.at(peer);
      const std::uint64_t latest = board_.heartbeat(peer);
      if (std::exchange(beat, latest) != latest || !since) since.emplace(timeout_);
      if (since->passed()) throw late_error(step, self, mask_of(peer), *since);
    }
  }

 private:
  const StatusBoard& board_;
  Group::Timeout timeout_;
  std::array<std::pair<std::uint64_t, std::optional<Deadline>>, kMaxWorld> seen_{};
};

/// Ends an exchange with no word to the peers, who read the failure from the board.
struct HasFailed : std::exception {};

}  // namespace

template <class Work>
auto Group::with_names(Work work) const {
  try {
    return work();
  } catch (const Error& error) {
    throw renamed(error);
  }
}

Group::Group(const Membership& membership, Timeout timeout)
    : names_(membership.names),
      job_world_(membership.job_world),
      mesh_(with_names([&] {
        return Mesh(membership.group, membership.rank, membership.world, timeout,
                    membership.unnamed_job);
      })),
      board_(with_names([&] { return StatusBoard(mesh_, timeout); })),
      timeout_(timeout) {}

Error Group::renamed(const Error& error) const {
  if (names_.empty() || names_.back() + 1 == std::ssize(names_)) return error;
  const int culprit = name_of(error.rank());
  return {error.code(),
          fmt::format("{} failed. Counting its node's ranks ({}) from 0: {}",
                      culprit < 0 ? "a rank" : fmt::format("rank {}", culprit),
                      fmt::join(names_, ", "), error.what()),
          culprit};
}

std::vector<Message> Group::gather(std::string_view step, const std::function<Message()>& work,
                                   std::optional<Timeout> timeout, RankMask ranks) {
  check();
  Message mine;
  std::exception_ptr own_error;
  try {
    mine = work();
    mine.bytes = fmt::format("{}{}", kDone, mine.bytes);
  } catch (const std::exception& error) {
    own_error = std::current_exception();
    mine.bytes = kFailed + std::string(error.what()).substr(0, kMaxReasonBytes);
  }

  StopDetector stops(board_, timeout_);
  const auto lookout = [&](RankMask absent) {
    if (failure() != nullptr) throw HasFailed();
    stops.check(step, rank(), absent);
    return board_.peers_with(StatusBoard::ended) |
           (is_closing_ ? 0 : board_.peers_with(StatusBoard::closing));
  };
  std::vector<Message> all;
  try {
    all = mesh_.exchange(step, mine.bytes, timeout.value_or(timeout_), mine.fd.get(), ranks,
                         std::cref(lookout));
  } catch (const HasFailed&) {
    check();
  } catch (const Error& error) {
    // A peer may have gone because of a failure, which then says more.
    const bool is_gone = error.code() == ErrorCode::peer_failed && error.rank() >= 0;
    const auto cause = is_gone ? news_of(error.rank()) : std::nullopt;
    fail(cause.value_or(renamed(error)));
  }
  if (own_error) std::rethrow_exception(own_error);
  for (int peer = 0; peer < world(); ++peer) {
    if ((ranks & mask_of(peer)) == 0) continue;
    const bool done = all[peer].bytes.starts_with(kDone);
    all[peer].bytes.erase(0, 1);
    if (!done) {
      throw Error(ErrorCode::peer_failed,
                  fmt::format("{}: rank {} failed: {}", step, name_of(peer), all[peer].bytes),
                  name_of(peer));
    }
  }
  return all;
}

void Group::together(std::string_view step, const std::function<void()>& work,
                     std::optional<Timeout> timeout, RankMask ranks) {
  const auto with_no_result = [&] {
    work();
    return Message{};
  };
  gather(step, with_no_result, timeout, ranks);
}

void Group::while_idle(std::string_view step, const std::function<void()>& work) {
  together(step, [] {});  // A late rank gets no allowance.
  together(step, work, timeout_ + kCompileAllowance);
}

Error Group::interrupted(int rank) {
  return {ErrorCode::aborted, fmt::format("rank {} was interrupted while it waited", rank), rank};
}

std::optional<Error> Group::news_of(int peer) const {
  auto theirs = board_.failure_of(peer);
  if (!theirs) return {};
  if (theirs->code() == ErrorCode::aborted) {
    const std::string text = theirs->rank() >= 0
                                 ? theirs->what()
                                 : fmt::format("rank {}: {}", name_of(peer), theirs->what());
    return Error(ErrorCode::peer_failed, text, name_of(peer));
  }
  // Of two ranks that disagree, each names the other.
  const bool blames_this =
      theirs->code() == ErrorCode::mismatch && theirs->rank() == name_of(rank());
  return blames_this ? Error(theirs->code(), theirs->what(), name_of(peer)) : theirs;
}

void Group::record(const Error& error) {
  std::call_once(recording_, [&] {
    failure_.store(&recorded_.emplace(error), std::memory_order_release);
    board_.post(error);
  });
}

void Group::fail(const Error& error) {
  collect();
  record(error);
  throw Error(*failure());
}

}  // namespace jitccl::bootstrap
