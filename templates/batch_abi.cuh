#pragma once

// What the host and the kernel for batches of sends and receives both read.

#include "abi.cuh"

namespace jitccl {

/// The most messages of one launch. A kernel has 4 KiB of arguments.
inline constexpr int kMaxBatch = 48;

/// The messages to one peer, or from one. All links of a launch have the same number of blocks.
struct BatchLink {
  TeamArgs team;  ///< Rank 0 sends.
  Pack* staging;  ///< It is at the receiver, and has two banks.
  u32 bank_packs;
  u16 first_message;
  u16 messages;
};

struct BatchArgs {
  BatchLink links[2 * (kMaxRanks - 1)];
  Poison messages[kMaxBatch];  ///< Only those that are received get poisoned.
  u64 fingerprints[kMaxBatch];
};
static_assert(sizeof(BatchArgs) <= 4096);

}  // namespace jitccl
