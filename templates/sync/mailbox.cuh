#pragma once

#include "sync/lamport.cuh"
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

struct Cell {
  int peer;
  u32 row;
};

/// Numbers the slots of such rows and columns, so that a wave's are contiguous and of one peer.
template <int World>
struct Cells {
  static constexpr u32 kColumns = World > 1 ? World - 1 : 1;

  static JITCCL_DEVICE Cell at(u32 slot, int receiver) {
    const u32 group = slot / kRowGroup;
    return {sender_in(group % kColumns, receiver), group / kColumns * kRowGroup + slot % kRowGroup};
  }
  static JITCCL_DEVICE u32 first_slot(u32 row, u32 columns = kColumns) {
    return row / kRowGroup * kRowGroup * columns + row % kRowGroup;
  }
  static JITCCL_DEVICE u32 slot(u32 row, int sender, int receiver) {
    return first_slot(row) + column_of(sender, receiver) * kRowGroup;
  }
};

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

/// Carries packs to peers with no barrier and no flag. The receiver empties a slot again. A rank's
/// slots form rows and columns, and their notes lie behind the two banks. A call may use each once.
template <int World, bool Exact, class Layout = Cells<World>>
class Mailbox {
  using Words = Lamport<Exact>;

 public:
  static constexpr u32 kPeers = World - 1;

  JITCCL_DEVICE Mailbox(Team<World>& team, const Routes<World>& routes)
      : team_(team), routes_(routes) {}
  JITCCL_DEVICE Mailbox(Team<World>& team, const Window& window)
      : Mailbox(team, Routes<World>(window, team.rank())) {}

  /// Numbers the slots, so that threads can share out kPeers * `rows` of them (see kRowGroup).
  [[nodiscard]] JITCCL_DEVICE Cell cell(u32 n) const { return Layout::at(n, team_.rank()); }

  JITCCL_DEVICE void send(int peer, u32 row, Pack pack) {
    const u32 slot = Layout::slot(row, team_.rank(), peer);
    Words::send(team_.at(routes_.window, peer, slot), note(peer, slot), pack);
  }

  JITCCL_DEVICE void send_to_peers(u32 row, Pack pack) {
    if (Exact && Words::highest(Words::scrambled(pack)) >= Words::kEscapeWord) {
#pragma unroll 1
      for (u32 k = 0; k != kPeers; ++k) send(sender_in(k, team_.rank()), row, pack);
      return;
    }
    pack = Words::escaped(Words::scrambled(pack));
#pragma unroll
    for (u32 k = 0; k != kPeers; ++k)
      store_relaxed(routes_.to[k] + in_bank(Layout::first_slot(row)), pack);
  }

  JITCCL_DEVICE Pack receive(int peer, u32 row) {
    return take<1>(Layout::slot(row, peer, team_.rank()), peer).of[0];
  }

  /// Every peer's pack of a row, in rank order, with `own` in this rank's place.
  JITCCL_DEVICE Packs<World> receive_from_peers(u32 row, Pack own) {
    if constexpr (World > 1) {
      return with_own<World>(take<kPeers>(Layout::first_slot(row), Failure::kSomePeer), own,
                             team_.rank());
    } else {
      return {{own}};
    }
  }

  // A thread can have many loads in flight if it first looks at several rows, which waits for
  // nothing, and then receives each with what it has seen.
  using Seen = Packs<Layout::kColumns>;

  [[nodiscard]] JITCCL_DEVICE Seen look_at_peers(u32 row) const {
    if constexpr (World > 1)
      return look_at<kPeers>(Layout::first_slot(row));
    else
      return {};
  }
  JITCCL_DEVICE Packs<World> receive_from_peers(u32 row, Pack own, const Seen& seen) {
    if constexpr (World > 1) {
      return with_own<World>(take(Layout::first_slot(row), Failure::kSomePeer, seen), own,
                             team_.rank());
    } else {
      return {{own}};
    }
  }
  [[nodiscard]] JITCCL_DEVICE Pack look_at_peer(int peer, u32 row) const {
    return look_at<1>(Layout::slot(row, peer, team_.rank())).of[0];
  }
  JITCCL_DEVICE Pack receive(int peer, u32 row, Pack seen) {
    return take<1>(Layout::slot(row, peer, team_.rank()), peer, {{seen}}).of[0];
  }
  /// Waits until the row could be received.
  JITCCL_DEVICE void await_peers(u32 row) {
    if constexpr (World > 1) await<kPeers>(Layout::first_slot(row), Failure::kSomePeer);
  }

 private:
  [[nodiscard]] JITCCL_DEVICE u32 in_bank(u32 slot) const {
    return team_.bank() * routes_.window.bank_packs + slot;
  }
  [[nodiscard]] JITCCL_DEVICE u8* note(int peer, u32 slot) const {
    const Window& window = routes_.window;
    return reinterpret_cast<u8*>(window.base[peer] + 2 * window.bank_packs) + in_bank(slot);
  }

  // These take N neighbouring columns, from `slot` on.
  template <int N>
  [[nodiscard]] JITCCL_DEVICE Packs<N> look_at(u32 slot) const {
    Packs<N> packs;
#pragma unroll
    for (int k = 0; k < N; ++k)
      packs.of[k] = load_relaxed(routes_.own + in_bank(slot) + k * kRowGroup);
    return packs;
  }
  template <int N>
  static JITCCL_DEVICE u32 highest(const Packs<N>& packs) {
    u32 top = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) top = Words::higher(top, Words::highest(packs.of[k]));
    return top;
  }
  template <int N>
  JITCCL_DEVICE Packs<N> await(u32 slot, int sender) {
    Packs<N> packs;
    const Timed timed(team_.args(), Activity::wait);
    team_.waiter().wait(Timeout::later, sender, [&] {
      packs = look_at<N>(slot);
      return highest(packs) != kEmptyWord;
    });
    return packs;
  }
  template <int N>
  JITCCL_DEVICE Packs<N> take(u32 slot, int sender) {
    return emptied(slot, await<N>(slot, sender));
  }
  template <int N>
  JITCCL_DEVICE Packs<N> take(u32 slot, int sender, const Packs<N>& seen) {
    return emptied(slot, highest(seen) != kEmptyWord ? seen : await<N>(slot, sender));
  }

  /// Empties the slots in which `packs` have landed, and returns what was sent.
  template <int N>
  JITCCL_DEVICE Packs<N> emptied(u32 slot, Packs<N> packs) {
    Pack* const first = routes_.own + in_bank(slot);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      store_relaxed(first + k * kRowGroup, empty_pack());
    }
    if (Exact && highest(packs) == Words::kEscapeWord) {
      const u8* const notes = note(team_.rank(), slot);
#pragma unroll
      for (int k = 0; k < N; ++k)
        packs.of[k] = Words::unescaped(notes + k * kRowGroup, packs.of[k]);
    }
#pragma unroll
    for (int k = 0; k < N; ++k) packs.of[k] = Words::scrambled(packs.of[k]);
    return packs;
  }

  Team<World>& team_;
  const Routes<World> routes_;
};

}  // namespace jitccl
