#include "runtime/base/deadline.hpp"

#include <algorithm>
#include <atomic>
#include <jitccl/error.hpp>
#include <utility>

namespace jitccl {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

/// The most that one gap between two readings counts for.
constexpr steady_clock::duration kLongestGap = 5 * kPollInterval;
/// Ctrl-C spares a wait that ends sooner, so that a healthy communicator survives it.
constexpr milliseconds kShortWait{400};

/// A program that catches the interrupt and then only replays graphs never says that it goes on.
constexpr std::chrono::seconds kInterruptLasts{5};

std::atomic<steady_clock::time_point> interrupted_until;

}  // namespace

milliseconds RunningClock::read() {
  const auto now = steady_clock::now();
  total_ += std::min(now - std::exchange(last_, now), kLongestGap);
  return std::chrono::floor<milliseconds>(total_);
}

void interrupt_waits() noexcept { interrupted_until = steady_clock::now() + kInterruptLasts; }
void resume_waits() noexcept { interrupted_until = steady_clock::time_point(); }
bool are_waits_interrupted() noexcept { return steady_clock::now() < interrupted_until.load(); }

Deadline::Deadline(milliseconds timeout) : timeout_(std::max(timeout, milliseconds(0))) {}

milliseconds Deadline::left() const { return std::max(timeout_ - clock_.read(), milliseconds(0)); }

bool Deadline::is_interrupted() const {
  return clock_.read() > kShortWait && are_waits_interrupted();
}

void Deadline::check_interrupt() const {
  if (is_interrupted()) throw Error(ErrorCode::aborted, "a wait for other ranks was interrupted");
}

}  // namespace jitccl
