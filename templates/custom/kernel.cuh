#pragma once

// What a user's kernel runs on. docs/custom-code.md states what each of these promises.

#include "collectives/elements.cuh"
#include "collectives/pieces.cuh"
#include "custom/arguments.cuh"
#include "custom/math.cuh"

// Marks the function that is launched; the host reads its parameters from the text.
#define JITCCL_ENTRY JITCCL_DEVICE

namespace jitccl::custom {

/// The same elements on every rank.
template <class E>
class Peers {
 public:
  JITCCL_DEVICE Peers(const Window& window, u32 first_pack, i64 size)
      : window_(&window), first_pack_(first_pack), size_(size) {}
  JITCCL_DEVICE Peers(const Window& window, const Slot& slot)
      : Peers(window, 0, static_cast<i64>(slot.value)) {}

  [[nodiscard]] JITCCL_DEVICE i64 size() const { return size_; }

  /// It is empty for a rank that does not exist.
  [[nodiscard]] JITCCL_DEVICE Output<E> on(int rank) const {
    Pack* const base = static_cast<u32>(rank) < kMaxRanks ? window_->base[rank] : nullptr;
    if (base == nullptr) return {nullptr, 0};
    return {base + first_pack_, size_};
  }

 private:
  const Window* window_;
  u32 first_pack_;
  i64 size_;
};

/// The ranks of one call, as a user's kernel sees them. Block b deals only with block b of its
/// peers. Thread p of a block does all its signalling with rank p, and so keeps those counts.
template <int World>
class Ranks {
 public:
  /// Runs `Entry::run(ranks, args)` between two barriers, which keep the protocol's promises
  /// whatever it does.
  template <class Entry>
  static JITCCL_DEVICE void run(const KernelArgs& args) {
    Team<World> team(args.team, args.poison);
    Ranks ranks(team, args);
    // The counters lie in staging memory, which holds anything. No peer signals before the barrier.
    if (thread_index() < World) {
      store_relaxed(ranks.counter(ranks.signals_, team.rank(), thread_index()), 0);
      store_relaxed(ranks.counter(ranks.barriers_, team.rank(), thread_index()), 0);
    }
    // Peers may still be producing their inputs, or be in another call.
    if (!team.barrier(Phase::entry, Ordering::release)) return;
    Entry::run(ranks, args);
    // Every store has to land before the memory is reused, signals that nobody waited for too.
    team.barrier(Phase::exit, Ordering::release);
  }

  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;

  [[nodiscard]] JITCCL_DEVICE int rank() const { return team_.rank(); }

  /// Calls `work(i)` for this thread's share of the indices below `count`. An index goes to the
  /// same thread on every rank, whatever the count.
  template <class Work>
  JITCCL_DEVICE void each(i64 count, Work work) {
    sweep<1>(count, [](i64) { return 0; }, [&](i64 i, int) { work(i); });
  }

  /// Copies `from` to the start of `to`. Pack i is moved by the thread to which `each` gives i.
  template <class E>
  JITCCL_DEVICE void put(const Output<E>& to, const Tensor<E>& from) {
    if (!require(from.size() <= to.size())) return;
    const Output<E> exact = to.slice(0, from.size());
    sweep<4>(
        from.packs(), [&](i64 i) { return from.pack(i); },
        [&](i64 i, Pack pack) { exact.set_pack(i, pack); });
  }

  // All threads of a block make the next four calls together. After a failure they do nothing, and
  // those that wait return false.

  /// Tells `peer` that this block's accesses so far are done.
  JITCCL_DEVICE void signal(int peer) { post(signals_, speaks_to(peer)); }

  /// Takes the next signal of `peer`.
  JITCCL_DEVICE bool wait(int peer) { return await(signals_, speaks_to(peer)); }

  /// Signals every rank and waits for each, apart from the signals above.
  JITCCL_DEVICE bool barrier() {
    post(barriers_, thread_index() < World);
    return await(barriers_, thread_index() < World);
  }

  /// Each thread spins on its own `arrived()`, under the deadline. A timeout is blamed on `peer`.
  template <class Arrived>
  JITCCL_DEVICE bool wait_until(int peer, Arrived arrived) {
    const Timed timed(args_.team, Activity::wait);
    // The closing barrier has a longer timeout, so a rank that skipped its part cannot blame this
    // one.
    if (require(static_cast<u32>(peer) < World)) waiter_.wait(Timeout::first, peer, arrived);
    return team_.vote();
  }

  /// Workspace of every rank, for the length of the call.
  template <class E>
  [[nodiscard]] JITCCL_DEVICE Peers<E> scratch(E /*type*/) const {
    return {args_.scratch, team_.bank() * args_.scratch.bank_packs,
            static_cast<i64>(args_.scratch_bytes / sizeof(E))};
  }

 private:
  /// What a thread has traded with its peer, of one kind.
  struct Line {
    u32 first_counter;
    u32 sent = 0;
    u32 taken = 0;
  };

  JITCCL_DEVICE Ranks(Team<World>& team, const KernelArgs& args)
      : team_(team), waiter_(team.waiter()), args_(args) {}

  JITCCL_DEVICE bool require(bool holds) {
    if (!holds && waiter_.healthy()) waiter_.fail(Failure::misuse, rank());
    return holds;
  }

  JITCCL_DEVICE bool speaks_to(int peer) {
    return require(static_cast<u32>(peer) < World) && static_cast<int>(thread_index()) == peer;
  }

  [[nodiscard]] JITCCL_DEVICE u64* counter(const Line& line, int receiver, u32 sender) const {
    auto* const all = reinterpret_cast<u64*>(team_.at(args_.counters, receiver, 0));
    return all + (team_.block() * kCountersPerBlock + line.first_counter + sender);
  }

  /// A count, so that a sender may run ahead; and a store, as atomics do not cross PCIe.
  JITCCL_DEVICE void post(Line& line, bool speaks) {
    // One thread speaks for the whole block, and must not vouch for skipped work.
    if (!team_.vote() || !speaks) return;
    fence_release();
    store_relaxed(counter(line, static_cast<int>(thread_index()), rank()), ++line.sent);
  }

  JITCCL_DEVICE bool await(Line& line, bool listens) {
    const u32 sender = listens ? thread_index() : 0;
    const u64* const posted = counter(line, rank(), sender);
    if (listens) ++line.taken;
    return wait_until(static_cast<int>(sender), [&] {
      return !listens || static_cast<i32>(load_acquire(posted) - line.taken) >= 0;
    });
  }

  /// Team::each counts in 32 bits.
  template <int Batch, class Get, class Put>
  JITCCL_DEVICE void sweep(i64 count, Get get, Put put) {
    constexpr i64 kStretch = i64{1} << 30;
#pragma unroll 1
    for (i64 first = 0; first < count; first += kStretch) {
      team_.template each<Batch>(
          static_cast<u32>(min(count - first, kStretch)), [&](u32 i) { return get(first + i); },
          [&](u32 i, decltype(get(0)) value) { put(first + i, value); });
    }
  }

  Team<World>& team_;
  Waiter& waiter_;
  const KernelArgs& args_;
  Line signals_{0};
  Line barriers_{kMaxRanks};
};

/// Two packs of T, combined element by element and rounded to T.
template <class T, class Op = Sum>
JITCCL_DEVICE Pack combine(Pack a, Pack b) {
  return reduce_in_rank_order<T, Op>(Packs<2>{{a, b}});
}

/// The reduction of every rank's pack `index`, with the bits that all_reduce gives.
template <class Op = Sum, class T, int World>
JITCCL_DEVICE Pack reduce(const Ranks<World>& /*ranks*/, const Peers<T>& peers, i64 index) {
  return reduce_in_rank_order<T, Op>(
      from_each_rank<World>([&](int rank) { return peers.on(rank).pack(index); }));
}

}  // namespace jitccl::custom
