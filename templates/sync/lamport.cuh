#pragma once

#include "arch/types.cuh"

namespace jitccl {

JITCCL_DEVICE Pack empty_pack() { return {{kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord}}; }

/// How a pack travels with no flag, as in Lamport-style kernels: a slot holds kEmptyWord until data
/// lands in it. Only single words are assumed to land whole.
///
/// A data word that equals kEmptyWord travels as kEscapeWord. To floats both are just NaN. Where
/// every bit counts (`Exact`), the slot has a note, a byte that says which words were changed.
template <bool Exact>
struct Lamport {
  static constexpr u32 kEscapeWord = kEmptyWord - 1;

  static JITCCL_DEVICE u32 higher(u32 a, u32 b) { return a > b ? a : b; }
  /// It is kEmptyWord until the whole pack has landed, and kEscapeWord if there may be a note.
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

  static JITCCL_DEVICE void send(Pack* slot, u8* note, Pack pack) {
    pack = scrambled(pack);
    if (Exact && highest(pack) >= kEscapeWord) leave_note(note, pack);
    store_relaxed(slot, escaped(pack));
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
};

}  // namespace jitccl
