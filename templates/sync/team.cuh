#pragma once

#include "sync/gate.cuh"
#include "sync/watch.cuh"

namespace jitccl {

/// A call meets its peers at most three times. Each meeting has its own flags, because a fast rank
/// reaches the next while a slow one still polls the one before.
enum class Phase { entry, exit, last };

/// What a meeting hands over, beyond what earlier kernels wrote.
enum class Handover {
  nothing,  ///< It only says that this block has arrived, and has used what it loaded.
  writes,   ///< Peers will read what this block has stored.
};

/// The threads that take part in a meeting are the block's first, and by default all.
struct WholeBlock {
  static JITCCL_DEVICE bool all(bool mine) { return block_all(mine); }
};

/// For the gate. Every thread calls it, last thing.
JITCCL_DEVICE void count_ended_block(const TeamArgs& args) {
  if (args.finished == nullptr) return;
  block_sync();
  if (thread_index() != 0) return;
  local_fence();  // A call on another stream starts as soon as the count is complete.
  local_fetch_add(args.finished, 1);
}

/// The ranks of one call, as one thread sees them. Every thread of a kernel makes one, first thing.
///
/// Block b meets only block b of its peers, and `each` gives an index to the same block on every
/// rank. After a failure no wait waits and `each` stores nothing, so kernels need no error paths.
template <int World>
class Team {
 public:
  /// The kernel has at least `argument_bytes` of arguments, from `args` on.
  JITCCL_DEVICE explicit Team(const TeamArgs& args, u32 argument_bytes = sizeof(CollectiveArgs))
      : args_(args),
        counts_(enter(args, argument_bytes)),
        watch_(args, static_cast<u32>(counts_)) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  JITCCL_DEVICE ~Team() {
    Signals& mine = watch_.signals();
    watch_.report(World);
    block_sync();  // Every thread has read the call count, and made its last store.
    // No sooner: the thread that made the mark waits for nobody, so it may be done long before.
    if (is_last_block() && thread_index() == 0) store_relaxed(&mine.running, 0);
    // The last block also counts for those that this launch does not have.
    const u32 end = is_last_block() ? args_.max_blocks : block() + 1;
#pragma unroll 1
    for (u32 copy = block() + thread_index(); copy < end; copy += thread_count()) {
      store_relaxed(&mine.calls[copy], counts_ + 1);
    }
    count_ended_block(args_);
  }

  [[nodiscard]] JITCCL_DEVICE u32 block() const { return block_index() - args_.first_block; }
  [[nodiscard]] JITCCL_DEVICE u32 blocks() const { return args_.blocks; }
  [[nodiscard]] JITCCL_DEVICE u32 threads() const { return blocks() * thread_count(); }
  [[nodiscard]] JITCCL_DEVICE int rank() const { return args_.rank; }
  [[nodiscard]] JITCCL_DEVICE const TeamArgs& args() const { return args_; }
  [[nodiscard]] JITCCL_DEVICE Watch& watch() { return watch_; }
  [[nodiscard]] JITCCL_DEVICE u32 bank() const { return watch_.call() % 2; }
  /// The same on every rank, never zero, and different for every call.
  [[nodiscard]] JITCCL_DEVICE u64 serial() const { return counts_ + 1; }

  /// Counts this call among those that use the row statistics, and returns its number there.
  JITCCL_DEVICE u32 count_statistics_call() {
    counts_ += u64{1} << 32;
    return static_cast<u32>(counts_ >> 32);
  }

  /// Pack `index` of this call's part of `window`, on rank `peer`.
  [[nodiscard]] JITCCL_DEVICE Pack* at(const Window& window, int peer, u32 index) const {
    return window.base[peer] + (bank() * window.bank_packs + index);
  }

  /// Calls `put(i, get(i))` for this thread's share of the indices below `count`, with `Batch`
  /// gets in flight. Waves are dealt to the blocks in turn, so a short range uses all blocks.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each(u32 count, Get get, Put put) {
    sweep<Batch, true>(first_index(), threads(), count, get, put);
  }

  /// For a kernel's first loads. The first `get` stands before the loop, which keeps the assembler
  /// from making it wait for the call count; only the puts need that.
  template <class Get, class Put>
  JITCCL_DEVICE void each_ahead(u32 count, Get get, Put put) {
    u32 i = first_index();
    if (i >= count) return;
    auto value = get(i);
#pragma unroll 1
    while (watch_.healthy()) {
      put(i, value);
      i += threads();
      if (i >= count) break;
      value = get(i);
    }
  }

  /// As `each`, but it carries on after a failure, so that a wave's lanes stay together for their
  /// shuffles. `put` must then send nothing to peers.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each_in_step(u32 count, Get get, Put put) {
    sweep<Batch, false>(first_index(), threads(), count, get, put);
  }

  /// As `each_in_step`, for indices that this block has to itself.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each_in_block(u32 count, Get get, Put put) {
    sweep<Batch, false>(thread_index(), thread_count(), count, get, put);
  }

  /// A barrier with the same block of every peer. Returns false, to all threads, after a failure.
  template <class Threads = WholeBlock>
  JITCCL_DEVICE bool meet(Phase phase, Handover handover, Threads crew = {}) {
    // The threads that signal speak for the whole block, and must not vouch for skipped work.
    if (!agree(crew)) return false;
    const Timed timed(args_, Activity::wait);
    if (thread_index() < World) {
      if (handover == Handover::writes) fence_release();
      // A peer that gave up on this rank leaves its flag behind, and may have reused its input.
      if (phase != Phase::entry) watch_.learn();
      trade_flags(phase, block(), static_cast<int>(thread_index()), true);
    }
    return agree(crew);
  }

  /// Stands in for the entry meeting in a kernel that has none: it hears from every rank and
  /// compares their calls. It falls to the wave that `each` serves last, and holds up no other.
  JITCCL_DEVICE void greet() {
    const u32 peer = thread_index() - (thread_count() - kWaveSize);
    if (is_last_block() && peer < World && watch_.may_greet()) {
      const Timed timed(args_, Activity::wait, peer == (rank() == 0 ? 1 : 0));
      trade_flags(Phase::entry, 0, static_cast<int>(peer), false);
    }
  }

  /// A barrier of the block. Returns false, to all threads, if any knows of a failure.
  template <class Threads = WholeBlock>
  JITCCL_DEVICE bool agree(Threads /*crew*/ = {}) {
    if (Threads::all(watch_.healthy())) return true;
    watch_.learn();
    return false;
  }

 private:
  static JITCCL_DEVICE u64 enter(const TeamArgs& args, u32 argument_bytes) {
    const u64* const counts = &args.signals[args.rank]->calls[block_index() - args.first_block];
    warm_up(&args, argument_bytes, counts);
    await_previous_kernel();
    if (args.lets_ahead) admit_next_kernel();
    // After an ordinary load, NVIDIA's assembler makes the first load of data wait for this one.
    return load_relaxed(counts);
  }

  [[nodiscard]] JITCCL_DEVICE bool is_last_block() const { return block() + 1 == blocks(); }

  [[nodiscard]] JITCCL_DEVICE u32 first_index() const {
    const u32 wave = thread_index() / kWaveSize * blocks() + block();
    return wave * kWaveSize + thread_index() % kWaveSize;
  }

  template <int Batch, bool StopsOnFailure, class Get, class Put>
  JITCCL_DEVICE void sweep(u32 first, u32 stride, u32 count, Get get, Put put) {
#pragma unroll 1
    for (u32 i = first; i < count; i += Batch * stride) {
      // Without a value on every path, these would keep their registers outside the loop too.
      decltype(get(i)) values[Batch] = {};
#pragma unroll
      for (u32 k = 0; k < Batch; ++k) {
        if (k == 0 || i + k * stride < count) values[k] = get(i + k * stride);
      }
      if (StopsOnFailure && !watch_.healthy()) return;
#pragma unroll
      for (u32 k = 0; k < Batch; ++k) {
        if (k == 0 || i + k * stride < count) put(i + k * stride, values[k]);
      }
    }
  }

  /// The host orders the launches that it sees, but it cannot see graphs being replayed.
  JITCCL_DEVICE void mark_running() {
    if (local_fetch_add(&watch_.signals().running, 1) != 0) watch_.fail(Failure::overlap, rank());
  }

  JITCCL_DEVICE void trade_flags(Phase phase, u32 row, int peer, bool reads_after) {
    const int meeting = static_cast<int>(phase);
    if (peer != rank()) {
      store_relaxed(&args_.signals[peer]->flags[row][bank()][meeting][rank()], args_.fingerprint);
    }
    if (peer == rank()) {
      if (phase == Phase::entry && is_last_block()) mark_running();
      return;
    }
    u64* const flag = &watch_.signals().flags[row][bank()][meeting][peer];
    u64 theirs = 0;
    watch_.wait(phase == Phase::entry ? Patience::first : Patience::later, peer, [&] {
      // What the peer wrote before its flag must not be read stale.
      theirs = reads_after ? load_acquire(flag) : load_relaxed(flag);
      return theirs != 0;
    });
    if (theirs == 0) return;
    // A cleared flag cannot match a later call, whatever the grid and however the count wraps.
    store_relaxed(flag, 0);
    if (theirs != args_.fingerprint) watch_.fail(Failure::mismatch, peer);
  }

  const TeamArgs& args_;
  u64 counts_;
  Watch watch_;
  const Timed timed_{args_, Activity::kernel, thread_index() == 0, watch_.call()};
};

}  // namespace jitccl
