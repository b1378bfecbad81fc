#pragma once

// How long the host waits, and what ends a wait early.

#include <chrono>
#include <future>
#include <thread>

namespace jitccl {

/// How often a wait, and the watchdog, look around.
inline constexpr std::chrono::milliseconds kPollInterval{50};
/// On top of the deadline, for steps that are slow with no rank at fault: starting a driver or a
/// library, and another node's compile.
inline constexpr std::chrono::minutes kSlowStart{1};
/// A rank that is compiling gets this on top of the deadline, as long as its process runs.
inline constexpr std::chrono::minutes kCompileAllowance{15};

/// The time for which this process has run. It has to be read every kPollInterval or so, because a
/// much longer gap is taken for a suspension and left out.
class RunningClock {
 public:
  std::chrono::milliseconds read();

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::duration total_{};
};

/// Ends the long waits of this process, until `resume_waits` or for a few seconds. A kernel's wait
/// may start after the interrupt, behind work that was queued. A signal handler may call it.
void interrupt_waits() noexcept;
void resume_waits() noexcept;
bool are_waits_interrupted() noexcept;

/// One wait of one thread.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds timeout);

  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }
  [[nodiscard]] std::chrono::milliseconds left() const;
  [[nodiscard]] bool passed() const { return left().count() == 0; }
  [[nodiscard]] bool is_interrupted() const;
  /// Throws Error{aborted} if it is.
  void check_interrupt() const;

 private:
  std::chrono::milliseconds timeout_;
  mutable RunningClock clock_;
};

/// Starts a call into a library that has no deadline of its own. Whoever stops waiting for it
/// leaves the thread behind, so `work` must own all that it uses.
template <class Work>
auto start_abandonable(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace jitccl
