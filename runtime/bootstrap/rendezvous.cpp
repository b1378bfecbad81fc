#include "runtime/bootstrap/rendezvous.hpp"

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "cache/key.hpp"
#include "jit/text.hpp"
#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/rivals.hpp"

namespace jitccl::bootstrap {
namespace {

using Status = Received::Status;

constexpr std::string_view kStep = "set-up";
constexpr std::size_t kMaxSilentCallers = 32;
constexpr int kRetryMilliseconds = 1;
/// A rival may never come, and then the user should not have to wait out a long deadline.
constexpr std::chrono::seconds kRivalPatience{60};

struct Place {
  int rank;
  int world;
  const Deadline& deadline;
  const Variables& unnamed_job;

  [[nodiscard]] RankMask everyone() const { return mask_of(world) - 1; }
  void note_met(std::string_view token) const {
    if (!unnamed_job.empty()) label_as_met(unnamed_job, token);
  }
};

std::string process_name(pid_t process) {
  return process > 0 ? fmt::format("process {}", process) : "a process of another container";
}

Error rival_error(pid_t rival) {
  return {ErrorCode::mismatch,
          fmt::format("{}: the ranks may belong to two jobs, as process {} runs the same program "
                      "with the same variables but is not among them. End it, or give each job a "
                      "name of its own in JITCCL_JOB.",
                      kStep, rival)};
}

Error version_error(std::uint32_t other) {
  return {
      ErrorCode::mismatch,
      fmt::format("{}: the ranks speak versions {} and {} of the protocol. Give them all the same "
                  "release of jitccl.",
                  kStep, kWireVersion, other)};
}

class Host {
 public:
  Host(const Place& self, UniqueFd listener)
      : self_(self),
        listener_(std::move(listener)),
        guests_(self.world),
        processes_(self.world),
        present_(mask_of(self.rank)) {
    processes_[self.rank] = ::getpid();
  }

  Links run() {
    try {
      while (present_ != self_.everyone()) serve();
      if (!self_.unnamed_job.empty()) outwait_rivals();
      listener_.reset();
      return hand_out_links();
    } catch (const Error& error) {
      // First, so that a guest that hears of this and tries again finds the name free.
      listener_.reset();
      const Frame failure = to_failure(error, self_.rank);
      announce(guests_, failure);
      announce(callers_, failure);
      throw;
    }
  }

 private:
  void outwait_rivals() {
    const Deadline patience(kRivalPatience);
    pid_t reported = 0;
    while (const auto rival = find_rival(self_.unnamed_job, processes_)) {
      if (patience.passed() || self_.deadline.passed()) throw rival_error(*rival);
      if (std::exchange(reported, *rival) != *rival) send_roster(rival_error(*rival).what());
      serve();
    }
  }

  /// With it, a guest whose own deadline passes can say who is late, or else give the `obstacle`.
  void send_roster(const std::string& obstacle = {}) const {
    const Frame roster{
        .kind = FrameKind::roster, .rank = self_.rank, .ranks = present_, .bytes = obstacle};
    for (const UniqueFd& guest : guests_) {
      if (guest) send_frame(guest, roster, self_.deadline);
    }
  }

  void serve() {
    std::vector<int> sockets{listener_.get()};
    for (const UniqueFd& guest : guests_) sockets.push_back(guest.get());
    for (const UniqueFd& caller : callers_) sockets.push_back(caller.get());
    await_any(sockets, self_.deadline);

    if (UniqueFd caller = try_accept(listener_); caller && is_same_user(caller)) {
      // A rank that is dropped before its hello was read simply calls again.
      if (callers_.size() == kMaxSilentCallers) callers_.erase(callers_.begin());
      callers_.push_back(std::move(caller));
    }
    for (int rank = 0; rank < self_.world; ++rank) watch_guest(rank);
    for (UniqueFd& caller : callers_) hear_caller(caller);
    std::erase_if(callers_, [](const UniqueFd& caller) { return !caller; });

    const RankMask absent = self_.everyone() & ~present_;
    if (absent != 0 && self_.deadline.passed())
      throw late_error(kStep, self_.rank, absent, self_.deadline);
  }

  void watch_guest(int rank) {
    if (!guests_[rank]) return;
    const Received received = try_receive(guests_[rank]);
    if (received.status == Status::nothing_yet) return;
    if (received.frame.kind == FrameKind::failure) throw to_error(received.frame);
    throw gone_error(kStep, self_.rank, rank);
  }

  /// Leaves `caller` open while it is silent, admits it if it says hello, and otherwise closes it.
  void hear_caller(UniqueFd& caller) {
    const Received received = try_receive(caller);
    if (received.status == Status::nothing_yet) return;
    if (received.status != Status::frame || received.frame.kind != FrameKind::hello) {
      caller.reset();
      return;
    }
    const pid_t process = peer_process(caller.get());
    check_hello(received.frame, process);
    processes_[received.frame.rank] = process;
    guests_[received.frame.rank] = std::move(caller);
    present_ |= mask_of(received.frame.rank);
    send_roster();
  }

  void check_hello(const Frame& hello, pid_t process) const {
    if (hello.version != kWireVersion) throw version_error(hello.version);
    if (hello.world != self_.world) {
      throw Error(
          ErrorCode::mismatch,
          fmt::format(
              "{}: rank {} has a world size of {}, but rank {} has {}. Give every rank the same.",
              kStep, hello.rank, hello.world, self_.rank, self_.world),
          hello.rank);
    }
    if ((present_ & mask_of(hello.rank)) != 0) {
      throw Error(
          ErrorCode::mismatch,
          fmt::format(
              "{}: two ranks claim to be rank {}: {} and {}. Give each rank its own number, and "
              "each job its own group, which for from_env is a name in JITCCL_JOB.",
              kStep, hello.rank, process_name(processes_[hello.rank]), process_name(process)),
          hello.rank);
    }
  }

  Links hand_out_links() {
    Links links(self_.world);
    const std::string token = unique_group();
    const auto give = [&](int rank, int peer, UniqueFd end) {
      if (rank == self_.rank) {
        links[peer] = std::move(end);
      } else {
        send_frame(guests_[rank], {.kind = FrameKind::link, .rank = peer, .bytes = token},
                   self_.deadline, end.get());
      }
    };
    for (int low = 0; low < self_.world; ++low) {
      for (int high = low + 1; high < self_.world; ++high) {
        auto [low_end, high_end] = socket_pair();
        give(low, high, std::move(low_end));
        give(high, low, std::move(high_end));
      }
    }
    self_.note_met(token);
    return links;
  }

  Place self_;
  UniqueFd listener_;
  std::vector<UniqueFd> callers_;  ///< Connected, but yet to say hello.
  std::vector<UniqueFd> guests_;   ///< By rank.
  std::vector<pid_t> processes_;   ///< By rank.
  RankMask present_;
};

class Guest {
 public:
  Guest(const Place& self, UniqueFd socket)
      : self_(self),
        socket_(std::move(socket)),
        links_(self.world),
        present_(mask_of(self.rank)),
        linked_(present_) {}

  /// Nothing if the host hung up without admitting this rank, as it does when it is just leaving.
  std::optional<Links> run() {
    try {
      send_frame(socket_, {.kind = FrameKind::hello, .rank = self_.rank, .world = self_.world},
                 self_.deadline);
      while (linked_ != self_.everyone()) {
        Received received = try_receive(socket_);
        if (received.status == Status::nothing_yet) {
          wait();
        } else if (received.status == Status::frame) {
          take(received);
        } else if (host_ >= 0) {
          throw gone_error(kStep, self_.rank, host_);
        } else {
          return {};
        }
      }
      self_.note_met(token_);
      return std::move(links_);
    } catch (const Error& error) {
      announce({&socket_, 1}, to_failure(error, self_.rank));
      throw;
    }
  }

 private:
  void wait() const {
    if (self_.deadline.passed()) {
      if (!obstacle_.empty()) throw Error(ErrorCode::mismatch, obstacle_);
      const RankMask absent = self_.everyone() & ~present_;
      throw late_error(kStep, self_.rank, absent != 0 ? absent : mask_of(host_), self_.deadline);
    }
    const int socket = socket_.get();
    await_any({&socket, 1}, self_.deadline);
  }

  void take(Received& received) {
    const Frame& frame = received.frame;
    if (frame.version != kWireVersion) throw version_error(frame.version);
    if (frame.kind == FrameKind::failure) throw to_error(frame);
    if (frame.kind == FrameKind::roster) {
      host_ = frame.rank;
      present_ = frame.ranks;
      obstacle_ = frame.bytes;
    } else if (frame.kind == FrameKind::link && frame.rank < self_.world && received.fd) {
      links_[frame.rank] = std::move(received.fd);
      linked_ |= mask_of(frame.rank);
      token_ = frame.bytes;
    }
  }

  Place self_;
  UniqueFd socket_;
  Links links_;
  RankMask present_;
  RankMask linked_;
  int host_ = -1;
  std::string obstacle_;
  std::string token_;
};

}  // namespace

Links rendezvous(std::string_view group, int rank, int world, const Deadline& deadline,
                 const Variables& unnamed_job) {
  if (world == 1) return Links(1);
  if (!unnamed_job.empty()) label_as_waiting(unnamed_job);
  const Place self{rank, world, deadline, unnamed_job};
  int slot = 0;
  do {
    const std::string name = meeting_place(group, slot);
    if (UniqueFd listener = try_listen(name)) return Host(self, std::move(listener)).run();
    UniqueFd socket = try_connect(name);
    if (socket && !is_same_user(socket)) {
      ++slot;
    } else if (socket) {
      if (auto links = Guest(self, std::move(socket)).run()) return std::move(*links);
    }
    ::poll(nullptr, 0, kRetryMilliseconds);
    deadline.check_interrupt();
  } while (!deadline.passed());
  throw Error(
      ErrorCode::timeout,
      fmt::format("{}: rank {} waited {} for the socket @{}, which another program holds. End that "
                  "program, or use another group.",
                  kStep, rank, text::format_duration(deadline.timeout()),
                  meeting_place(group, slot)));
}

std::string meeting_place(std::string_view group, int slot) {
  return fmt::format("jitccl-{}-{}", cache::digest({std::to_string(::geteuid()), group}).hex(),
                     slot);
}

Error late_error(std::string_view step, int self, RankMask absent, const Deadline& deadline) {
  std::string names;
  for (RankMask rest = absent; rest != 0; rest &= rest - 1) {
    names += fmt::format("{}rank {}", rest == absent ? "" : ", ", std::countr_zero(rest));
  }
  const std::string_view advice = step == kStep
                                      ? "runs on this host, as this user, with the same group"
                                      : "makes the same calls in the same order";
  return {ErrorCode::timeout,
          fmt::format("{}: rank {} waited {} for {}. Check that every rank {}; JITCCL_TIMEOUT sets "
                      "the deadline.",
                      step, self, text::format_duration(deadline.timeout()), names, advice),
          std::countr_zero(absent)};
}

Error gone_error(std::string_view step, int self, int peer) {
  return {ErrorCode::peer_failed,
          fmt::format(
              "{}: rank {} lost rank {}, which has exited or closed its communicator. Look at that "
              "rank's output for the cause.",
              step, self, peer),
          peer};
}

}  // namespace jitccl::bootstrap
