#pragma once

#include "abi.cuh"

namespace jitccl {

/// One thread's deadline for its waits, and its knowledge of whether the communicator has failed.
class Watch {
 public:
  JITCCL_DEVICE Watch(const TeamArgs& args, u32 call)
      : args_(args), call_(call), failure_(load_relaxed(&signals().failure)) {}

  [[nodiscard]] JITCCL_DEVICE Signals& signals() const { return *args_.signals[args_.rank]; }
  [[nodiscard]] JITCCL_DEVICE u32 call() const { return call_; }
  [[nodiscard]] JITCCL_DEVICE bool healthy() const { return failure_ == 0; }

  /// Spins until `missing()`, the rank that is still awaited, is negative, or until failure.
  ///
  /// A call's first wait hears from every rank, so it knows who is really absent. Later waits may
  /// be for a rank that is only held up, and they leave the first some time to speak.
  template <class Missing>
  JITCCL_DEVICE void wait(bool is_first, Missing missing) {
    u64 start = 0;
    for (u32 spins = 1;; ++spins) {
      const int peer = missing();
      if (peer < 0 || !healthy()) return;
      pause();
      if (spins % kSpinsPerLook != 0) continue;
      learn();
      const u64 now = clock_ticks();
      if (start == 0) start = now;
      const u64 allowed = args_.timeout + (is_first ? 0 : args_.timeout / 2);
      if (healthy() && now - start > allowed) fail(Failure::timeout, peer);
    }
  }

  /// Picks up a failure that another thread or rank has found.
  JITCCL_DEVICE void learn() { failure_ = load_relaxed(&signals().failure); }

  /// Ends the waits of this rank's other threads, and makes its later kernels do nothing.
  JITCCL_DEVICE void fail(Failure::Kind kind, int culprit) {
    failure_ = bit_cast<u64>(Failure{kind, args_.rank, static_cast<u8>(culprit), 0, call_});
    store_relaxed(&signals().failure, failure_);
  }

  /// Tells the host of a failure, and the peers unless they see it for themselves.
  JITCCL_DEVICE void report(int world) const {
    if (healthy()) return;
    store_relaxed(args_.host_failure, failure_);
    const auto failure = bit_cast<Failure>(failure_);
    if (failure.kind == Failure::mismatch || failure.reporter != args_.rank) return;
#pragma unroll 1
    for (int peer = 0; peer < world; ++peer) store_relaxed(&args_.signals[peer]->failure, failure_);
  }

 private:
  static constexpr u32 kSpinsPerLook = 64;

  const TeamArgs& args_;
  u32 call_;
  u64 failure_;
};

}  // namespace jitccl
