#pragma once

#include "sync/failure.cuh"
#include "sync/gate.cuh"
#include "sync/stamp.cuh"

namespace jitccl {

/// A call has at most three barriers with its peers. Each has its own flags, because a fast rank
/// reaches the next while a slow one still polls the one before.
enum class Phase { entry, exit, last };

/// The memory ordering that a barrier gives, beyond what earlier kernels wrote.
enum class Ordering {
  relaxed,  ///< It only says that this block has arrived and, after the entry, used what it loaded.
  release,  ///< Peers will read what this block has stored.
};

/// The threads that take part in a barrier are the block's first, and by default all.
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

/// Calls `put(i, get(i))` for those of `Batch` indices, `stride` apart, that are below `count`. All
/// gets are in flight together.
template <int Batch, class Get, class Put>
JITCCL_DEVICE void take_batch(u32 first, u32 stride, u32 count, Get get, Put put) {
  // Without a value on every path, these would keep their registers outside the caller's loop too.
  decltype(get(first)) values[Batch] = {};
#pragma unroll
  for (u32 k = 0; k < Batch; ++k) {
    if (first + k * stride < count) values[k] = get(first + k * stride);
  }
#pragma unroll
  for (u32 k = 0; k < Batch; ++k) {
    if (first + k * stride < count) put(first + k * stride, values[k]);
  }
}

/// The ranks of one call, as one thread sees them. Every thread of a kernel makes one before it
/// touches memory, since that waits for the previous kernel. Work out addresses before making
/// it, as that overlaps the previous kernel.
///
/// Block b waits only for block b of its peers, and `each` gives an index to the same block on
/// every rank. After a failure no wait waits and `each` stores nothing, so kernels need no error
/// paths. The outputs are poisoned when the team goes out of scope.
template <int World>
class Team {
 public:
  JITCCL_DEVICE Team(const TeamArgs& args, Outputs outputs, bool is_link = false)
      : args_(args),
        outputs_(outputs),
        first_index_(settled((thread_index() / kWaveSize * blocks() + block()) * kWaveSize +
                             thread_index() % kWaveSize)),
        // The last block's last wave does the handshake, as it has the least data.
        handshake_peer_(settled(is_last_block() ? lane_in_last_wave() : World)),
        own_(*settled(args.signals[rank()])),
        waiter_(enter(World > 1 && !is_link)) {}
  JITCCL_DEVICE explicit Team(const CollectiveArgs& args, bool is_link = false)
      : Team(args.team, args.poison, is_link) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  JITCCL_DEVICE ~Team() {
    if (!waiter_.healthy()) report_and_poison(args_, outputs_);
    if (!has_counted_ || is_last_block()) sync_block();
    // No sooner: the thread that made the mark waits for nobody, so it may be done long before.
    if (is_last_block() && thread_index() == 0) store_relaxed(&signals().running, 0);
    count_ended_block(args_);
  }

  [[nodiscard]] JITCCL_DEVICE u32 block() const { return block_index() - args_.first_block; }
  [[nodiscard]] JITCCL_DEVICE u32 blocks() const { return args_.blocks; }
  [[nodiscard]] JITCCL_DEVICE u32 threads() const { return blocks() * thread_count(); }
  /// The first index that `each` gives to this thread.
  [[nodiscard]] JITCCL_DEVICE u32 first_index() const { return first_index_; }
  [[nodiscard]] JITCCL_DEVICE int rank() const { return args_.rank; }
  [[nodiscard]] JITCCL_DEVICE const TeamArgs& args() const { return args_; }
  [[nodiscard]] JITCCL_DEVICE Waiter& waiter() { return waiter_; }
  [[nodiscard]] JITCCL_DEVICE Signals& signals() const { return own_; }
  [[nodiscard]] JITCCL_DEVICE u32 bank() const { return waiter_.call() % 2; }
  /// It is the same on every rank, never zero, and different for every call.
  [[nodiscard]] JITCCL_DEVICE u64 serial() const { return counts_ + 1; }

  /// Counts this call among those that use the row statistics, and returns its number there. It
  /// must come before `handshake` and `sync_block`.
  JITCCL_DEVICE u32 count_statistics_call() {
    counts_ += u64{1} << 32;
    return static_cast<u32>(counts_ >> 32);
  }

  /// For a launch that makes several calls, each of which has a barrier in Phase::entry.
  JITCCL_DEVICE void use_fingerprints(const u64* of_calls) { fingerprints_ = of_calls; }
  JITCCL_DEVICE void start_next_call() {
    ++earlier_calls_;
    ++counts_;
    waiter_.count_call();
    // This thread makes the mark, in that barrier.
    if (is_last_block() && thread_index() == args_.rank) store_relaxed(&signals().running, 0);
  }

  /// Pack `index` of this call's part of `window`, on rank `peer`.
  [[nodiscard]] JITCCL_DEVICE Pack* at(const Window& window, int peer, u32 index) const {
    return window.base[peer] + (bank() * window.bank_packs + index);
  }

  /// Calls `put(i, get(i))` for this thread's share of the indices below `count`, with `Batch`
  /// gets in flight. Waves are dealt to the blocks in turn, so a short range uses all blocks.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each(u32 count, Get get, Put put) {
    sweep<Batch, true>(first_index_, threads(), count, get, put);
  }

  /// For a kernel's first loads. The first `get` stands before the loop, which keeps the assembler
  /// from making it wait for the call count; only the puts need that.
  template <class Get, class Put>
  JITCCL_DEVICE void each_ahead(u32 count, Get get, Put put) {
    u32 i = first_index_;
    if (i >= count) return;
    auto value = get(i);
#pragma unroll 1
    while (waiter_.healthy()) {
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
    sweep<Batch, false>(first_index_, threads(), count, get, put);
  }

  /// As `each_in_step`, for indices that this block has to itself.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each_in_block(u32 count, Get get, Put put) {
    sweep<Batch, false>(thread_index(), thread_count(), count, get, put);
  }

  /// As `each`, for indices that the block's first `threads` have to themselves.
  template <int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each_of_first(u32 threads, u32 count, Get get, Put put) {
    sweep<Batch, true>(thread_index() < threads ? thread_index() : count, threads, count, get, put);
  }

  /// A barrier with the same block of every peer. Returns false, to all threads, after a failure.
  template <class Threads = WholeBlock>
  JITCCL_DEVICE bool barrier(Phase phase, Ordering ordering, Threads threads = {}) {
    // The threads that signal speak for the whole block, and must not vouch for skipped work.
    const bool vouches = phase != Phase::entry || ordering == Ordering::release;
    if (vouches && !vote(threads)) return false;
    const Timed timed(args_, Activity::wait);
    if (vouches || waiter_.may_handshake()) trade_flags(phase, ordering, thread_index());
    return vote(threads);
  }

  /// What a barrier does between its votes. One thread calls it for each `peer` below World.
  JITCCL_DEVICE void trade_flags(Phase phase, Ordering ordering, u32 peer) {
    if (peer >= World) return;
    if (ordering == Ordering::release) fence_release();
    // A peer that gave up on this rank leaves its flag behind, and may have reused its input.
    if (phase != Phase::entry) waiter_.read_abort_flag();
    if (peer != args_.rank) {
      send_flag(phase, block(), peer);
      await_flag(phase, block(), peer, true);
    } else if (phase == Phase::entry && is_last_block()) {
      expect_alone(mark_running());
    }
  }

  /// A relaxed entry barrier whose flags have no bank, so that they go out without waiting for the
  /// call count or the abort flag. That saves a trip to memory. The kernel must go on to
  /// `exit_barrier` or what stands in for it, and to no other barrier.
  JITCCL_DEVICE bool early_barrier() {
    const Timed timed(args_, Activity::wait);
    const u32 peer = lane_in_last_wave();
    if (is_peer(peer)) send_stamp(peer, Stamp::kEarly);
    read_last_exit();
    if (is_peer(peer)) await_entry(peer);
    if (is_last_block() && thread_index() == 0) {
      const u64 running = mark_running();
      if (waiter_.healthy()) expect_alone(running);
    }
    is_early_ = vote();
    count_call();
    // A peer that makes another call may be in a kernel that looks only at the banked flags.
    if (!is_early_ && block() == 0 && is_peer(peer) && waiter_.may_handshake()) {
      send_flag(Phase::entry, 0, peer);
    }
    return is_early_;
  }

  /// The kernel's last step after an `early_barrier`. Only one wave waits for the peers.
  JITCCL_DEVICE void exit_barrier(Ordering ordering) {
    const u32 peer = lane_in_last_wave();
    // The fence hides this load, which frees a register during the work.
    if (ordering != Ordering::relaxed) read_last_exit();
    if (!vote() || peer >= World) return;
    const Timed timed(args_, Activity::wait, peer == (rank() == 0 ? 1 : 0));
    if (ordering == Ordering::release) fence_release();
    send_stamp(peer, Stamp::exit_after(last_exit_));
    // A peer that gave up on this rank leaves its flag behind, and may have reused its input.
    waiter_.read_abort_flag();
    if (is_peer(peer)) await_exit(peer);
  }

  // These two take the place of `exit_barrier` in a kernel whose data shows when the peers have
  // finished. They say nothing of the work, so they are best placed where the block has to wait.
  JITCCL_DEVICE void announce_exit() {
    const u32 peer = lane_in_last_wave();
    if (is_early_ && peer < World) send_stamp(peer, Stamp::exit_after(last_exit_));
  }
  JITCCL_DEVICE void await_exits() {
    if (is_early_ && is_peer(lane_in_last_wave())) await_exit(lane_in_last_wave());
  }

  /// It is kWaveSize or more in the other waves.
  static JITCCL_DEVICE u32 lane_in_last_wave() {
    return thread_index() + kWaveSize - thread_count();
  }

  /// Stands in for the entry barrier in a kernel that has none: it hears from every rank and
  /// compares their calls. The whole block calls it, but only one wave waits for the peers.
  /// A kernel that serves every world size has a team of kMaxRanks, and gives the actual `world`.
  JITCCL_DEVICE void handshake(u32 world = World) {
    const u32 peer = handshake_peer_;
    const bool shakes_hands = peer < world && waiter_.may_handshake();
    u64 running = 0;
    if (shakes_hands && peer != args_.rank) send_flag(Phase::entry, 0, peer);
    if (shakes_hands && peer == args_.rank) running = mark_running();
    sync_block();
    if (!shakes_hands) return;
    expect_alone(settled(running));
    const Timed timed(args_, Activity::wait, peer == (rank() == 0 ? 1 : 0));
    if (peer != args_.rank) await_flag(Phase::entry, 0, peer, false);
  }

  /// A barrier of the block, of which the first also counts the call. It is best placed between
  /// sending and receiving: the block has nothing else to do, and a poll that comes before its data
  /// costs a second trip.
  JITCCL_DEVICE void sync_block() {
    block_sync();  // Every thread has read the call count.
    count_call();
  }

  /// A barrier of the block. Returns false, to all threads, if any knows of a failure.
  template <class Threads = WholeBlock>
  JITCCL_DEVICE bool vote(Threads /*threads*/ = {}) {
    if (Threads::all(waiter_.healthy())) return true;
    waiter_.read_abort_flag();
    return false;
  }

 private:
  /// Waits for the previous kernel, and reads `counts_`.
  [[nodiscard]] JITCCL_DEVICE Waiter enter(bool is_at_home) {
    const u64* const counts = &own_.calls[block()];
    // The first store waits for this word, and an address that is at hand comes sooner.
    const u64* const failure = is_at_home ? &own_.failure : &args_.home->failure;
    // This is never zero. It keeps the assembler from putting off these values until after the
    // wait.
    const u64 at_hand = reinterpret_cast<u64>(counts) |
                        reinterpret_cast<u64>(args_.signals[lane_in_last_wave() % World]) |
                        first_index_;
    if (at_hand != 0) await_previous_kernel();
    if (args_.uses_pdl) admit_next_kernel();
    // After an ordinary load, NVIDIA's assembler makes the first load of data wait for this one.
    counts_ = load_relaxed(counts);
    return {args_, static_cast<u32>(counts_), load_relaxed(failure)};
  }

  JITCCL_DEVICE void count_call() {
    if (has_counted_) return;
    has_counted_ = true;
    // The last block also counts for those that this launch does not have.
    const u32 end = is_last_block() ? args_.max_blocks : block() + 1;
#pragma unroll 1
    for (u32 copy = block() + thread_index(); copy < end; copy += thread_count()) {
      store_relaxed(&signals().calls[copy], counts_ + 1);
    }
  }

  [[nodiscard]] JITCCL_DEVICE bool is_last_block() const { return block() + 1 == blocks(); }
  [[nodiscard]] JITCCL_DEVICE bool is_peer(u32 lane) const {
    return lane < World && lane != args_.rank;
  }

  template <int Batch, bool StopsOnFailure, class Get, class Put>
  JITCCL_DEVICE void sweep(u32 first, u32 stride, u32 count, Get get, Put put) {
#pragma unroll 1
    for (u32 i = first; i < count; i += Batch * stride) {
      take_batch<Batch>(i, stride, count, get, [&](u32 index, const decltype(get(i))& value) {
        if (!StopsOnFailure || waiter_.healthy()) put(index, value);
      });
      if (StopsOnFailure && !waiter_.healthy()) return;
    }
  }

  /// The host orders the launches that it sees, but it cannot see graphs being replayed.
  [[nodiscard]] JITCCL_DEVICE u64 mark_running() const {
    return local_fetch_add(&signals().running, 1);
  }
  JITCCL_DEVICE void expect_alone(u64 running) {
    if (running != 0) waiter_.fail(Failure::overlap, rank());
  }

  JITCCL_DEVICE void send_flag(Phase phase, u32 row, u32 peer) const {
    store_relaxed(&args_.signals[peer]->flags[row].banked[bank()][static_cast<int>(phase)][rank()],
                  fingerprints_[earlier_calls_]);
  }
  [[nodiscard]] JITCCL_DEVICE u64* flag_of(Phase phase, u32 row, u32 peer) const {
    return &signals().flags[row].banked[bank()][static_cast<int>(phase)][peer];
  }

  /// `theirs` is what the caller has already seen of the flag.
  JITCCL_DEVICE void await_flag(Phase phase, u32 row, u32 peer, bool reads_after, u64 theirs = 0) {
    u64* const flag = flag_of(phase, row, peer);
    const int culprit = static_cast<int>(peer);
    if (theirs == 0) {
      waiter_.wait(phase == Phase::entry ? Timeout::first : Timeout::later, culprit, [&] {
        // What the peer wrote before its flag must not be read stale.
        theirs = reads_after ? load_acquire(flag) : load_relaxed(flag);
        return theirs != 0;
      });
    }
    if (theirs == 0) return;
    // A cleared flag cannot match a later call, whatever the grid and however the count wraps.
    store_relaxed(flag, 0);
    if (theirs != fingerprints_[earlier_calls_]) waiter_.fail(Failure::mismatch, culprit);
  }

  /// What a rank sends to itself keeps its step for the next call.
  JITCCL_DEVICE void send_stamp(u32 peer, u32 step) const {
    store_relaxed(&args_.signals[peer]->flags[block()].stamps[rank()],
                  Stamp::of(args_.fingerprint, step));
  }
  [[nodiscard]] JITCCL_DEVICE u64* stamp_from(u32 peer) const {
    return &signals().flags[block()].stamps[peer];
  }
  [[nodiscard]] JITCCL_DEVICE u64 poll_stamp(u32 peer) const {
    return load_acquire(stamp_from(peer));
  }

  JITCCL_DEVICE void read_last_exit() {
    last_exit_ = lane_in_last_wave() < World ? Stamp::step_of(load_relaxed(stamp_from(rank()))) : 0;
  }

  JITCCL_DEVICE void await_entry(u32 peer) {
    constexpr u32 kUsualPolls = 3;
    const auto& banked = signals().flags[0].banked;
    u64 theirs = 0;
    u32 polls = 0;
    waiter_.wait(Timeout::first, static_cast<int>(peer), [&] {
      // A peer that makes another call may send a banked flag instead.
      const u64 other =
          block() != 0 ? 0 : load_relaxed(&banked[0][0][peer]) | load_relaxed(&banked[1][0][peer]);
      theirs = poll_stamp(peer);
      if (Stamp::has_entered(theirs, last_exit_)) return true;
      if (++polls == kUsualPolls) send_stamp(peer, Stamp::entry_after(last_exit_));
      theirs = other;
      return other != 0 && other != args_.fingerprint;
    });
    if (waiter_.healthy() && !Stamp::matches(theirs, args_.fingerprint)) {
      waiter_.fail(Failure::mismatch, static_cast<int>(peer));
    }
  }

  JITCCL_DEVICE void await_exit(u32 peer) {
    waiter_.wait(Timeout::later, static_cast<int>(peer),
                 [&] { return Stamp::has_exited(poll_stamp(peer), last_exit_); });
  }

  const TeamArgs& args_;
  // Advancing the pointer would make AMD's compiler copy all arguments to scratch memory.
  const u64* fingerprints_ = &args_.fingerprint;
  u32 earlier_calls_ = 0;
  const Outputs outputs_;
  const u32 first_index_;
  const u32 handshake_peer_;  ///< This thread's peer in the handshake, if it is below World.
  Signals& own_;
  u64 counts_ = 0;
  Waiter waiter_;
  bool has_counted_ = false;
  bool is_early_ = false;
  u32 last_exit_ = 0;  ///< A step of Stamp.
  const Timed timed_{args_, Activity::kernel, thread_index() == 0, waiter_.call()};
};

}  // namespace jitccl
