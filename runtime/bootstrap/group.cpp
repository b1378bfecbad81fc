#include "runtime/bootstrap/group.hpp"

#include <fmt/core.h>

#include <exception>
#include <thread>

#include "runtime/deadline.hpp"

namespace jitccl::bootstrap {
namespace {

// The first byte of a message says whether a result or an error's text follows.
constexpr char kDone = '+';
constexpr char kFailed = '-';
constexpr std::size_t kMaxReasonBytes = 4096;

}  // namespace

Group::Group(const Membership& membership, Timeout timeout)
    : names_(membership.names),
      job_world_(membership.job_world),
      mesh_([&] {
        try {
          return Mesh(membership.group, membership.rank, membership.world, timeout,
                      membership.unnamed_job);
        } catch (const Error& error) {
          throw renamed(error);
        }
      }()),
      timeout_(timeout) {}

Error Group::renamed(const Error& error) const {
  if (names_.empty() || names_.back() + 1 == std::ssize(names_)) return error;
  std::string names;
  for (const int name : names_) names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
  const int culprit = name_of(error.rank());
  return {
      error.code(),
      fmt::format("{} failed. Counting its node's ranks ({}) from 0: {}",
                  culprit < 0 ? "a rank" : fmt::format("rank {}", culprit), names, error.what()),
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

  std::vector<Message> all;
  try {
    all = mesh_.exchange(step, mine.bytes, timeout.value_or(timeout_), mine.fd.get(), ranks);
  } catch (const Error& error) {
    fail(renamed(error));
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

bool Group::leave(Timeout patience) {
  mesh_.leave();
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (int peer = 0; peer < world(); ++peer) {
    while (peer != rank() && !has_gone(peer)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return true;
}

void Group::fail(const Error& error) {
  if (!failure_) failure_ = error;
  throw Error(*failure_);
}

}  // namespace jitccl::bootstrap
