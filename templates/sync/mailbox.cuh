#pragma once

#include "sync/team.cuh"

namespace jitccl {

template <int N>
struct Packs {
  Pack of[N];
};

/// Carries packs between ranks with no barrier and no flag: a slot holds kEmptyWord until data
/// lands in it, and the receiver empties it again. Only single words are assumed to land whole.
///
/// A data word that equals kEmptyWord travels as kEscapeWord. To floats both are just NaN. Where
/// every bit counts (`Exact`), a note behind the two banks says which words were changed.
template <int World, bool Exact>
class Mailbox {
 public:
  JITCCL_DEVICE Mailbox(Team<World>& team, const Window& window) : team_(team), window_(window) {}

  JITCCL_DEVICE void send(int peer, u32 slot, Pack pack) {
    if (Exact && is_ambiguous(pack)) leave_note(peer, slot, pack);
    store_relaxed(team_.at(window_, peer, slot), escaped(pack));
  }

  JITCCL_DEVICE void send_to_peers(u32 slot, Pack pack) {
    if (Exact && is_ambiguous(pack)) {
#pragma unroll 1
      for (int peer = 0; peer < World; ++peer) {
        if (peer != team_.rank()) leave_note(peer, slot, pack);
      }
    }
    pack = escaped(pack);
#pragma unroll
    for (int peer = 0; peer < World; ++peer) {
      if (peer != team_.rank()) store_relaxed(team_.at(window_, peer, slot), pack);
    }
  }

  JITCCL_DEVICE Pack receive(int peer, u32 slot) {
    Pack pack;
    team_.watch().wait(false, [&] {
      pack = load_relaxed(mine(slot));
      return contains(pack, kEmptyWord) ? peer : -1;
    });
    return take(slot, pack);
  }

  /// Rank p's pack from slot `first + p * stride`, for every peer, and `own` for this rank.
  JITCCL_DEVICE Packs<World> receive_from_peers(u32 first, u32 stride, Pack own) {
    Packs<World> packs;
#pragma unroll
    for (Pack& pack : packs.of) pack = own;
    team_.watch().wait(false, [&] {
#pragma unroll
      for (int peer = 0; peer < World; ++peer) {
        if (peer != team_.rank()) packs.of[peer] = load_relaxed(mine(first + peer * stride));
      }
      int missing = -1;
#pragma unroll
      for (int peer = 0; peer < World; ++peer) {
        if (peer != team_.rank() && contains(packs.of[peer], kEmptyWord)) missing = peer;
      }
      return missing;
    });
#pragma unroll
    for (int peer = 0; peer < World; ++peer) {
      if (peer != team_.rank()) packs.of[peer] = take(first + peer * stride, packs.of[peer]);
    }
    return packs;
  }

 private:
  static constexpr u32 kEscapeWord = kEmptyWord ^ 1;

  static JITCCL_DEVICE bool contains(Pack pack, u32 word) {
    return pack.word[0] == word || pack.word[1] == word || pack.word[2] == word ||
           pack.word[3] == word;
  }
  static JITCCL_DEVICE bool is_ambiguous(Pack pack) {
    return contains(pack, kEmptyWord) || contains(pack, kEscapeWord);
  }
  static JITCCL_DEVICE Pack escaped(Pack pack) {
#pragma unroll
    for (u32& word : pack.word) word = word == kEmptyWord ? kEscapeWord : word;
    return pack;
  }

  [[nodiscard]] JITCCL_DEVICE Pack* mine(u32 slot) const {
    return team_.at(window_, team_.rank(), slot);
  }
  [[nodiscard]] JITCCL_DEVICE u8* note(int peer, u32 slot) const {
    u8* const notes = reinterpret_cast<u8*>(window_.base[peer] + 2 * window_.bank_packs);
    return notes + (team_.bank() * window_.bank_packs + slot);
  }

  JITCCL_DEVICE void leave_note(int peer, u32 slot, Pack pack) {
    u32 changed = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) changed |= u32{pack.word[k] == kEmptyWord} << k;
    store(note(peer, slot), static_cast<u8>(changed));
    fence_release();  // The note must be there when the pack is.
  }

  JITCCL_DEVICE Pack take(u32 slot, Pack pack) {
    store_relaxed(mine(slot), Pack{{kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord}});
    if (Exact && contains(pack, kEscapeWord)) {
      fence_acquire();  // Read the note that came before this pack, not an older one.
      const u32 changed = load(note(team_.rank(), slot));
#pragma unroll
      for (int k = 0; k < 4; ++k) pack.word[k] ^= changed >> k & 1;
    }
    return pack;
  }

  Team<World>& team_;
  const Window& window_;
};

}  // namespace jitccl
