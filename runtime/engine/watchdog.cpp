#include "runtime/engine/watchdog.hpp"

#include <fmt/core.h>

#include <bit>
#include <csignal>
#include <cstdlib>
#include <set>

#include "runtime/base/log.hpp"
#include "runtime/engine/failure_text.hpp"

namespace jitccl {
namespace {

using bootstrap::RankMask;
using bootstrap::StatusBoard;
using std::chrono::milliseconds;

/// A peer's death or failure is taken over only after this long. By then this rank has finished a
/// last call that the peer did make, or its own kernel has found out more.
constexpr milliseconds kGrace{1000};
/// A caller that is waiting for the failure has this long to collect it before it is logged.
constexpr milliseconds kTimeToCollect{150};

/// A kernel's other blocks may run for a little while after the one that holds its mark.
constexpr int kIdleLooks = 3;

struct Registry {
  std::mutex mutex;
  std::set<Watchdog*> watchdogs;
};

/// Never destroyed, since a static object of the caller's may hold a communicator.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

void publish(u64& word, u64 value) {
  std::atomic_ref(word).store(value, std::memory_order_relaxed);
}

}  // namespace

Watchdog::Watchdog(bootstrap::Group& group) : group_(group) {
  [[maybe_unused]] static const int kHooked = std::atexit(announce_exit);
  // The caller's signals are not for this thread, which inherits the mask.
  sigset_t all;
  sigset_t callers;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &callers);
  const std::shared_ptr<void> restore(
      nullptr, [&](void*) { ::pthread_sigmask(SIG_SETMASK, &callers, nullptr); });
  std::promise<void> alive;
  const auto started = alive.get_future();
  thread_ = std::jthread([this, alive = std::move(alive)](const std::stop_token& stop) mutable {
    const auto life = group_.board().show_life();
    alive.set_value();
    run(stop);
  });
  started.wait();
  const std::scoped_lock lock(registry().mutex);
  registry().watchdogs.insert(this);
}

Watchdog::~Watchdog() {
  group_.start_closing();
  const std::scoped_lock lock(registry().mutex);
  registry().watchdogs.erase(this);
}

void Watchdog::announce_exit() {
  // In a forked child, the mutex may be held by a thread that does not exist.
  const std::unique_lock lock(registry().mutex, std::try_to_lock);
  if (!lock) return;
  for (Watchdog* watchdog : registry().watchdogs) {
    if (!watchdog->birthplace_.is_here()) continue;
    watchdog->report();
    watchdog->group_.board().raise(StatusBoard::exiting);
  }
}

void Watchdog::attach(std::shared_ptr<Device> device, const TeamArgs& team,
                      const Workspace& workspace) {
  const std::scoped_lock lock(device_mutex_, status_mutex_);
  const auto add = [&](const Channel& channel) {
    if (channel.world != 0)
      running_marks_.push_back(&channel.team.signals[channel.team.rank]->running);
  };
  running_marks_.clear();
  add(workspace.all);
  std::ranges::for_each(workspace.to, add);
  std::ranges::for_each(workspace.from, add);
  device_ = std::move(device);
  team_ = team;
  is_suspended_ = false;
}

void Watchdog::detach() {
  const std::scoped_lock lock(device_mutex_, status_mutex_);
  queue_.reset();
  device_.reset();
}

void Watchdog::suspend() {
  is_suspended_ = true;
  detach();
}

void Watchdog::run(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  RunningClock clock;
  std::optional<Deadline> uncollected;
  bool is_quiet = false;
  do {
    group_.board().beat();
    talk_to_kernels(clock.read());
    hear_peers();
    if (group_.failure() == nullptr) continue;
    if (!uncollected) uncollected.emplace(kTimeToCollect);
    if (uncollected->passed()) report();
    if (is_quiet) continue;
    is_quiet = have_kernels_ended();
    if (is_quiet) group_.board().raise(StatusBoard::quiet);
  } while (!never.wait_for(lock, stop, kPollInterval, [&] { return stop.stop_requested(); }));
}

void Watchdog::talk_to_kernels(milliseconds now) {
  const std::scoped_lock lock(status_mutex_);
  if (!device_) return;
  HostStatus& status = *team_.host;
  const u64 clock = now.count() * device_->info().clock_ticks_per_ms >> team_.period_shift;
  publish(status.clock, clock);
  publish(status.gone, group_.gone());
  publish(status.interrupted, are_waits_interrupted() ? 1 : 0);
  trade_failures(status, group_);
}

void Watchdog::hear_peers() {
  if (group_.failure() != nullptr) return;
  const StatusBoard& board = group_.board();
  const RankMask ended = board.peers_with(StatusBoard::ended);
  const RankMask dead =
      ended & ~board.peers_with(StatusBoard::closing) & ~board.peers_with(StatusBoard::exiting);
  const RankMask failed = board.peers_with(StatusBoard::failed);
  if ((dead | failed) == 0) return;
  if (!grace_) grace_.emplace(kGrace);
  if (failed != 0) {
    const int peer = std::countr_zero(failed);
    const bool has_aborted = board.failure_of(peer)->code() == ErrorCode::aborted;
    if (has_aborted || grace_->passed()) group_.record(*group_.news_of(peer));
  } else if (grace_->passed()) {
    const int name = group_.name_of(std::countr_zero(dead));
    group_.record({ErrorCode::peer_failed,
                   fmt::format("rank {} lost rank {}, which has gone without closing its "
                               "communicator. Look at that rank's output for the cause.",
                               group_.name_of(group_.rank()), name),
                   name});
  }
}

void Watchdog::stop_kernels() {
  if (has_stopped_kernels_) return;
  std::unique_lock status(status_mutex_);
  if (!device_) return;
  // First, since the copy below may be queued behind a kernel that waits.
  trade_failures(*team_.host, group_);
  status.unlock();

  const std::scoped_lock lock(device_mutex_);
  if (!device_ || has_stopped_kernels_) return;
  // A device that has faulted runs no kernel either.
  attempt([&] {
    copy_word(&team_.home->failure, &team_.host->failure);
    has_stopped_kernels_ = true;
  });
}

void Watchdog::copy_word(u64* to, const u64* from) {
  if (!queue_) queue_ = device_->make_queue();
  device_->copy(to, from, sizeof(u64), queue_->stream());
  device_->synchronize(queue_->stream());
}

u64 Watchdog::read(const u64* on_device) {
  u64 word = 0;
  copy_word(&word, on_device);
  return word;
}

bool Watchdog::await_blocks(u64 blocks, milliseconds patience) try {
  for (const Deadline deadline(patience); !deadline.passed();) {
    std::unique_lock lock(device_mutex_);
    if (blocks == 0 || read(team_.finished) >= blocks) return true;
    lock.unlock();
    std::this_thread::sleep_for(milliseconds(1));
  }
  return false;
} catch (const std::exception&) {
  return false;
}

/// Waiting for the device instead would take in other communicators' kernels, which may in turn be
/// waiting for the peer that waits for this answer.
bool Watchdog::have_kernels_ended() try {
  std::unique_lock lock(device_mutex_);
  if (!device_) return is_suspended_;
  const auto relaxed = device_->ignore_captures();
  if (!has_stopped_kernels_) {
    read(team_.finished);  // It throws if the device has faulted.
    lock.unlock();
    stop_kernels();
    return false;
  }
  const auto is_set = [&](const u64* mark) { return read(mark) != 0; };
  idle_looks_ = std::ranges::any_of(running_marks_, is_set) ? 0 : idle_looks_ + 1;
  return idle_looks_ == kIdleLooks;
} catch (const Error&) {
  return true;  // A device that has faulted runs no kernel.
}

void Watchdog::report() {
  {
    const std::scoped_lock lock(status_mutex_);
    if (device_) trade_failures(*team_.host, group_);
  }
  const Error* const failure = group_.failure();
  if (failure == nullptr || group_.is_collected() || has_reported_.exchange(true)) return;
  log(LogLevel::warning,
      fmt::format("the communicator of rank {} has failed, and its results from here on are NaN "
                  "or all ones: {}",
                  group_.name_of(group_.rank()), failure->what()));
}

}  // namespace jitccl
