#pragma once

#include "sync/lamport.cuh"
#include "sync/team.cuh"

namespace jitccl {

/// Rows that a block publishes in its rank's own memory, where the same block of each rank polls
/// them. They need no flag and no fence. A row has many readers, so none can empty it. Instead each
/// block has two banks of its own, and empties one in the call that fills the other.
///
/// Use it only after the entry barrier, which says that the readers have finished with the last.
template <int World, bool Exact>
class Outbox {
 public:
  JITCCL_DEVICE Outbox(Team<World>& team, const Window& window)
      : team_(team), window_(window), state_(static_cast<u32>(load_relaxed(state()))) {}

  JITCCL_DEVICE void publish(u32 row, Pack pack) const {
    Words::send(slot(team_.rank(), bank(), row), note(team_.rank(), row), pack);
  }

  /// Every thread calls it once, with the number of rows that this call publishes.
  JITCCL_DEVICE void turn(u32 rows) const {
#pragma unroll 1
    for (u32 row = thread_index(); row < state_ / 2; row += thread_count()) {
      store_relaxed(slot(team_.rank(), bank() ^ 1, row), empty_pack());
    }
    if (thread_index() == 0) store_relaxed(state(), 2 * rows + (bank() ^ 1));
  }

  // Reading takes two steps, so that a thread can have several rows in flight.
  [[nodiscard]] JITCCL_DEVICE Pack peek(int owner, u32 row) const {
    return load_relaxed(slot(owner, bank(), row));
  }
  [[nodiscard]] JITCCL_DEVICE Pack await(int owner, u32 row, Pack peeked) const {
    if (Words::highest(peeked) == kEmptyWord) {
      const Timed timed(team_.args(), Activity::wait);
      team_.waiter().wait(Timeout::later, owner, [&] {
        peeked = peek(owner, row);
        return Words::highest(peeked) != kEmptyWord;
      });
    }
    if (Exact && Words::highest(peeked) == Words::kEscapeWord) {
      peeked = Words::unescaped(note(owner, row), peeked);
    }
    return Words::scrambled(peeked);
  }

 private:
  using Words = Lamport<Exact>;

  [[nodiscard]] JITCCL_DEVICE u64* state() const {
    return &team_.signals().outboxes[team_.block()];
  }
  [[nodiscard]] JITCCL_DEVICE u32 bank() const { return state_ % 2; }
  [[nodiscard]] JITCCL_DEVICE Pack* slot(int owner, u32 bank, u32 row) const {
    const u32 rows = window_.bank_packs;
    return window_.base[owner] + (team_.block() * (rows / 8 * kOutboxEighths) + bank * rows + row);
  }
  [[nodiscard]] JITCCL_DEVICE u8* note(int owner, u32 row) const {
    return reinterpret_cast<u8*>(slot(owner, 2, 0)) + (bank() * window_.bank_packs + row);
  }

  Team<World>& team_;
  const Window& window_;
  u32 state_;
};

}  // namespace jitccl
