#pragma once

#include "abi.cuh"
#include "sync/timeline.cuh"

namespace jitccl {

/// A call's first wait hears from every rank, so it knows who is really absent. Later waits may be
/// for a rank that is only held up, so they allow half as long again and let the first speak.
enum class Timeout { first, later };

JITCCL_DEVICE u32 current_period(const TeamArgs& args) {
  return static_cast<u32>(clock_ticks() >> args.period_shift);
}

/// One thread's deadline for its waits, and its knowledge of whether the communicator has failed.
class Waiter {
 public:
  JITCCL_DEVICE Waiter(const TeamArgs& args, u32 call) : args_(args), call_(call) {
    read_abort_flag();
  }
  /// For a caller that has loaded the failure word itself.
  JITCCL_DEVICE Waiter(const TeamArgs& args, u32 call, u64 failure)
      : args_(args), call_(call), failed_(failure) {}

  [[nodiscard]] JITCCL_DEVICE u32 call() const { return call_; }
  JITCCL_DEVICE void count_call() { ++call_; }
  [[nodiscard]] JITCCL_DEVICE bool healthy() const { return failed_ == 0; }
  /// Peers learn of a mismatch only from this rank's flags, so those of that call must all go out.
  [[nodiscard]] JITCCL_DEVICE bool may_handshake() const {
    const auto failure = bit_cast<Failure>(failed_);
    return healthy() || (failure.kind == Failure::mismatch && failure.call == call_);
  }

  /// Spins until `arrived()`, or until failure. A timeout is blamed on `peer`.
  template <class Arrived>
  JITCCL_DEVICE void wait(Timeout timeout, int peer, Arrived arrived) {
    Deadline deadline = {};
#pragma unroll 1
    for (u32 spins = 1;; ++spins) {
      if (arrived() || !healthy()) return;
      pause();
      if (spins % kSpinsPerPoll != 0) continue;
      deadline = poll(args_, deadline, timeout, peer, call_);
      if (deadline.state == Deadline::over) failed_ = 1;
    }
  }

  /// Picks up a failure that another thread or rank has found.
  JITCCL_DEVICE void read_abort_flag() { failed_ = load_relaxed(&args_.home->failure); }

  /// Ends the waits of this rank's other threads, and makes its later kernels do nothing.
  JITCCL_DEVICE void fail(Failure::Kind kind, int culprit) {
    record(args_, kind, culprit, call_);
    failed_ = 1;
  }

 private:
  static constexpr u32 kSpinsPerPoll = 64;
  /// Ctrl-C spares a wait that ends within this many periods, at most half a second.
  static constexpr u32 kShortWait = 15;

  /// How long a wait has lasted, in periods.
  struct Deadline {
    enum Stage : u32 { fresh, started, asking_host, peer_gone, over };
    static constexpr u32 kStages = 8;

    [[nodiscard]] JITCCL_DEVICE u32 stage() const { return state % kStages; }

    u32 device_start;
    u32 host_start;
    /// The period in which it last polled, times kStages, plus the stage. Bit-fields would swell
    /// every spin loop.
    u32 state;
  };

  static JITCCL_DEVICE void record(const TeamArgs& args, Failure::Kind kind, int culprit,
                                   u32 call) {
    const u32 blamed = culprit == Failure::kSomePeer ? culprit : args.members[culprit];
    const u64 failure = u64{call} << 32 | blamed << 16 | u32{args.members[args.rank]} << 8 | kind;
    store_relaxed(&args.home->failure, failure);
  }

  /// Decides whether the wait goes on. Host memory is slow, so it is read only once a period.
  static JITCCL_COLD Deadline poll(const TeamArgs& args, Deadline so_far, Timeout timeout, int peer,
                                   u32 call) {
    constexpr Deadline kOver = {0, 0, Deadline::over};
    if (load_relaxed(&args.home->failure) != 0) return kOver;
    const u32 now = current_period(args);
    const u32 latest = now * Deadline::kStages;
    if (so_far.stage() == Deadline::fresh) return {now, 0, latest + Deadline::started};
    if (so_far.state - so_far.stage() == latest) return so_far;
    if (const u64 failure = load_relaxed(&args.host->failure); failure != 0) {
      store_relaxed(&args.home->failure, failure);
      return kOver;
    }

    // The device's clock goes on while the job is suspended, and the host's while a simulation is
    // slow. So a wait has lasted the lesser of the two.
    const auto host_now = static_cast<u32>(load_relaxed(&args.host->clock));
    if (so_far.stage() == Deadline::started) so_far.host_start = host_now;
    const u32 on_device = now - so_far.device_start;
    const u32 on_host = host_now - so_far.host_start;
    const u32 waited = on_device < on_host ? on_device : on_host;
    Failure::Kind kind = Failure::none;
    if (waited > args.timeout + (timeout == Timeout::later ? args.timeout / 2 : 0)) {
      kind = Failure::timeout;
    }
    if (waited > kShortWait && load_relaxed(&args.host->interrupted) != 0) {
      kind = Failure::interrupted;
    }
    // A peer may have sent its part just before it went, so the wait first has another period.
    if (so_far.stage() == Deadline::peer_gone) kind = Failure::lost;
    if (kind != Failure::none) {
      record(args, kind, peer, call);
      return kOver;
    }
    const bool is_gone = peer != Failure::kSomePeer &&
                         (load_relaxed(&args.host->gone) >> args.members[peer] & 1) != 0;
    return {so_far.device_start, so_far.host_start,
            latest + (is_gone ? Deadline::peer_gone : Deadline::asking_host)};
  }

  const TeamArgs& args_;
  u32 call_;
  u64 failed_ = 0;  ///< Kept as loaded: making it a bool would wait for the load on the spot.
};

}  // namespace jitccl
