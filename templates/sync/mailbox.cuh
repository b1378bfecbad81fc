#pragma once

#include "sync/team.cuh"

namespace jitccl {

template <int N>
struct Packs {
  Pack of[N];
};

/// Every rank's pack in rank order, from the peers' and this rank's. Skipping the own rank among
/// the loads instead would keep them from overlapping.
template <int World, int Peers>
JITCCL_DEVICE Packs<World> with_own(const Packs<Peers>& peers, Pack own, int own_rank) {
  Packs<World> all;
#pragma unroll
  for (int rank = 0; rank < World; ++rank) {
    all.of[rank] = own;
    if (rank < World - 1 && rank < own_rank) all.of[rank] = peers.of[rank];
    if (rank > 0 && rank > own_rank) all.of[rank] = peers.of[rank - 1];
  }
  return all;
}

/// A rank's mailbox has a column for each of its peers, in rank order.
JITCCL_DEVICE u32 column_of(int sender, int receiver) {
  return sender > receiver ? sender - 1 : sender;
}
JITCCL_DEVICE int sender_in(u32 column, int receiver) {
  return static_cast<int>(column) + (static_cast<int>(column) >= receiver ? 1 : 0);
}

/// Where the slots of a Mailbox are.
template <int World>
struct Routes {
  JITCCL_DEVICE Routes(const Window& memory, int rank) : window(memory), own(memory.base[rank]) {
#pragma unroll
    for (u32 k = 0; k != World - 1; ++k) {
      to[k] = memory.base[sender_in(k, rank)] + column_of(rank, sender_in(k, rank)) * kRowGroup;
    }
  }

  const Window& window;
  Pack* own;
  Pack* to[World > 1 ? World - 1 : 1];  ///< This rank's column at each peer.
};

/// Works out the peers' addresses before the Team is made. That speeds up one-shot kernels, and
/// slows two-shot ones.
template <int World>
JITCCL_DEVICE Routes<World> early_routes(const CollectiveArgs& args) {
  Routes<World> routes(args.sources, args.team.rank);
  routes.own = settled(routes.own);
#pragma unroll
  for (u32 k = 0; k != World - 1; ++k) routes.to[k] = settled(routes.to[k]);
  return routes;
}

/// A Lamport-style buffer. It carries packs between ranks with no barrier and no flag: a slot holds
/// kEmptyWord until data lands in it, and the receiver empties it again. Only single words are
/// assumed to land whole. A rank's slots form rows and columns. A call may use each slot once.
///
/// A data word that equals kEmptyWord travels as kEscapeWord. To floats both are just NaN. Where
/// every bit counts (`Exact`), a note behind the two banks says which words were changed.
template <int World, bool Exact>
class Mailbox {
 public:
  static constexpr u32 kPeers = World - 1;
  static constexpr u32 kColumns = World > 1 ? kPeers : 1;
  struct Cell {
    int peer;
    u32 row;
  };

  JITCCL_DEVICE Mailbox(Team<World>& team, const Routes<World>& routes)
      : team_(team), routes_(routes) {}
  JITCCL_DEVICE Mailbox(Team<World>& team, const Window& window)
      : Mailbox(team, Routes<World>(window, team.rank())) {}

  /// Numbers the slots, so that threads can share out kPeers * `rows` of them (see kRowGroup).
  [[nodiscard]] JITCCL_DEVICE Cell cell(u32 n) const {
    const u32 group = n / kRowGroup;
    return {sender_in(group % kColumns, team_.rank()),
            group / kColumns * kRowGroup + n % kRowGroup};
  }

  JITCCL_DEVICE void send(int peer, u32 row, Pack pack) {
    pack = scrambled(pack);
    const u32 slot = first_slot(row) + column_of(team_.rank(), peer) * kRowGroup;
    if (Exact && highest(pack) >= kEscapeWord) leave_note(note(peer, slot), pack);
    store_relaxed(team_.at(routes_.window, peer, slot), escaped(pack));
  }

  JITCCL_DEVICE void send_to_peers(u32 row, Pack pack) {
    if (Exact && highest(scrambled(pack)) >= kEscapeWord) {
#pragma unroll 1
      for (u32 k = 0; k != kPeers; ++k) send(sender_in(k, team_.rank()), row, pack);
      return;
    }
    pack = escaped(scrambled(pack));
#pragma unroll
    for (u32 k = 0; k != kPeers; ++k) store_relaxed(routes_.to[k] + in_bank(first_slot(row)), pack);
  }

  JITCCL_DEVICE Pack receive(int peer, u32 row) {
    return take<1>(first_slot(row) + column_of(peer, team_.rank()) * kRowGroup, peer).of[0];
  }

  /// Every peer's pack of a row, in rank order, with `own` in this rank's place.
  JITCCL_DEVICE Packs<World> receive_from_peers(u32 row, Pack own) {
    if constexpr (World > 1) {
      return with_own<World>(take<kPeers>(first_slot(row), Failure::kSomePeer), own, team_.rank());
    } else {
      return {{own}};
    }
  }

 private:
  static constexpr u32 kEscapeWord = kEmptyWord - 1;

  static JITCCL_DEVICE u32 first_slot(u32 row) {
    return row / kRowGroup * kRowGroup * kColumns + row % kRowGroup;
  }
  [[nodiscard]] JITCCL_DEVICE u32 in_bank(u32 slot) const {
    return team_.bank() * routes_.window.bank_packs + slot;
  }
  [[nodiscard]] JITCCL_DEVICE u8* note(int peer, u32 slot) const {
    const Window& window = routes_.window;
    return reinterpret_cast<u8*>(window.base[peer] + 2 * window.bank_packs) + in_bank(slot);
  }

  static JITCCL_DEVICE u32 higher(u32 a, u32 b) { return a > b ? a : b; }
  static JITCCL_DEVICE u32 highest(Pack pack) {
    return higher(higher(pack.word[0], pack.word[1]), higher(pack.word[2], pack.word[3]));
  }
  /// Keeps common words, such as -1, off the slow path. It is its own inverse.
  static JITCCL_DEVICE Pack scrambled(Pack pack) {
    constexpr u32 kMask = Exact ? kMailboxScramble : 0;
    return {
        {pack.word[0] ^ kMask, pack.word[1] ^ kMask, pack.word[2] ^ kMask, pack.word[3] ^ kMask}};
  }
  static JITCCL_DEVICE Pack escaped(Pack pack) {
    const auto one = [](u32 word) { return word < kEscapeWord ? word : kEscapeWord; };
    return {{one(pack.word[0]), one(pack.word[1]), one(pack.word[2]), one(pack.word[3])}};
  }

  static JITCCL_COLD void leave_note(u8* note, Pack pack) {
    u32 changed = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) changed |= u32{pack.word[k] == kEmptyWord} << k;
    store(note, static_cast<u8>(changed));
    fence_release();  // The note must be there when the pack is.
  }

  static JITCCL_COLD Pack unescaped(const u8* note, Pack pack) {
    if (highest(pack) != kEscapeWord) return pack;
    fence_acquire();  // Read the note that came before this pack, not an older one.
    const u32 changed = load(note);
#pragma unroll
    for (int k = 0; k < 4; ++k) pack.word[k] += changed >> k & 1;
    return pack;
  }

  /// Waits for N neighbouring columns, from `slot` on, and empties them.
  template <int N>
  JITCCL_DEVICE Packs<N> take(u32 slot, int sender) {
    Pack* const first = routes_.own + in_bank(slot);
    Packs<N> packs;
    u32 top = 0;
    const Timed timed(team_.args(), Activity::wait);
    team_.waiter().wait(Timeout::later, sender, [&] {
      top = 0;
#pragma unroll
      for (int k = 0; k < N; ++k) packs.of[k] = load_relaxed(first + k * kRowGroup);
#pragma unroll
      for (int k = 0; k < N; ++k) top = higher(top, highest(packs.of[k]));
      return top != kEmptyWord;
    });
#pragma unroll
    for (int k = 0; k < N; ++k) {
      store_relaxed(first + k * kRowGroup, Pack{{kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord}});
    }
    if (Exact && top == kEscapeWord) {
      const u8* const notes = note(team_.rank(), slot);
#pragma unroll
      for (int k = 0; k < N; ++k) packs.of[k] = unescaped(notes + k * kRowGroup, packs.of[k]);
    }
#pragma unroll
    for (int k = 0; k < N; ++k) packs.of[k] = scrambled(packs.of[k]);
    return packs;
  }

  Team<World>& team_;
  const Routes<World> routes_;
};

}  // namespace jitccl
