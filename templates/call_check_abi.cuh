#pragma once

// What the host and the kernels around NCCL's calls both read.

#include "abi.cuh"

namespace jitccl {

inline constexpr int kMaxJobRanks = 256;
inline constexpr u16 kNobody = 0xFFFF;

/// What a rank tells its peers on other nodes, before each call that crosses the network.
struct CallHeader {
  static constexpr u64 kFailed = ~u64{0};

  u64 fingerprint;  ///< Of its call, or kFailed. Zero until it has come.
  u64 failure;      ///< What a peer that expects another fingerprint is to report.
};

/// One call that crosses the network. The rank hears from those with `local_rank` on some nodes.
struct CallCheck {
  u64 sent;
  u64 expected;
  u16 first_node;
  u16 nodes;
  u16 own;  ///< The rank's own index among those nodes, or kNobody.
  u16 local_rank;
  u32 partner;  ///< The rank to blame if all were heard and the call still fails, or kNobody.
  u32 is_patient;
};

/// Host memory, so that a thread can watch a call that does not end.
struct CallBoard {
  // Calls so far. A second opens before the first has closed only once a failure has let it by.
  u64 opened;
  u64 closed;
  u64 verdict;  ///< The Failure for which the host has aborted the network.
  u64 check[sizeof(CallCheck) / sizeof(u64)];
  CallHeader sent;
  CallHeader received[kMaxJobRanks];
};

struct CallCheckArgs {
  enum Step : u32 { open, close };

  TeamArgs team;  ///< The node's.
  CallBoard* board;
  CallCheck check;
  u16 names[kMaxRanks];  ///< The node's ranks in the job.
  u32 node_size;
  Step step;
};

/// The largest or the smallest of `parts` equal parts, which lie side by side.
struct ExtremumArgs {
  enum Type : u32 { of_f32, of_f16, of_bf16 };

  const Pack* input;
  Pack* output;
  u32 packs;  ///< Each part has this many.
  u32 parts;
  Type type;
  bool is_min;
};

}  // namespace jitccl
