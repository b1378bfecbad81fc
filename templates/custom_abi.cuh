#pragma once

// What the host and the kernels with a user's code both read.

#include "abi.cuh"

namespace jitccl {

/// An argument of a user's code: a tensor and its length, or a number's bits.
struct Slot {
  const void* data;
  u64 value;
};
inline constexpr int kMaxSlots = 12;
struct Slots {
  Slot of[kMaxSlots];
};

/// A reduction that ends in a user's epilogue.
struct EpilogueArgs : CollectiveArgs {
  u64 first;  ///< Where this launch starts in the call's output, in elements.
  Slots arguments;
};

inline constexpr int kMaxPeerBuffers = 4;
inline constexpr u32 kCountersPerBlock = 2 * kMaxRanks;

/// A user's kernel.
struct KernelArgs {
  TeamArgs team;
  Window counters;  ///< [block][signals or barriers][sender]
  Window scratch;
  u64 scratch_bytes;
  Window peers[kMaxPeerBuffers];
  Slots arguments;
  Poison poison[kMaxSlots];
};

/// Tensors that must be the same on every rank. Here a slot's value is its size in bytes.
struct CompareArgs {
  CollectiveArgs call;
  Slot tensors[kMaxSlots + 1];
  u64* total;  ///< If not null, the tensors' hash is added to it.
};

}  // namespace jitccl
