#pragma once

// What the host and the kernels around NCCL's calls both read.

#include "batch_abi.cuh"

namespace jitccl {

inline constexpr int kMaxJobRanks = 256;
inline constexpr u16 kNobody = 0xFFFF;

/// What a rank tells its peers on other nodes, before each call that crosses the network.
struct CallHeader {
  static constexpr u64 kFailed = ~u64{0};

  u64 fingerprint;  ///< Of its call, or kFailed. Zero until it has come.
  u64 failure;      ///< What a peer that expects another fingerprint is to report.
};

/// One call that crosses the network. On a rail, the rank sends one header to all other nodes and
/// gets one from each. Otherwise each message has a header, and a row in the CheckedMessages.
struct CallCheck {
  u64 fingerprint;  ///< For a step on a rail.
  u16 sends;        ///< The number of headers that go out.
  u16 receives;
  u16 own;  ///< The rank's own node, or kNobody if the step is not on a rail.
  u16 local_rank;
  u32 partner;  ///< The rank to blame if all were heard and the call still fails, or kNobody.
  u32 is_patient;
};

struct CheckedMessages {
  u64 fingerprints[kMaxBatch];  ///< The receives come first.
  u16 senders[kMaxBatch];
};

/// Host memory, so that a thread can watch a call that does not end.
struct CallBoard {
  // Calls so far. A second opens before the first has closed only once a failure has let it by.
  u64 opened;
  u64 closed;
  u64 verdict;  ///< The Failure for which the host has aborted the network.
  u64 check[sizeof(CallCheck) / sizeof(u64)];
  CallHeader sent[kMaxBatch];
  CallHeader received[kMaxJobRanks];
  u64 expected[kMaxJobRanks];
  u64 senders[kMaxBatch];  ///< Unless the step is on a rail.
};

struct CallCheckArgs {
  enum Step : u32 { open, close };

  TeamArgs team;  ///< The node's.
  CallBoard* board;
  CallCheck check;
  u16 names[kMaxRanks];  ///< The node's ranks in the job.
  u32 node_size;
  Step step;
  CheckedMessages messages;
};

/// The reduction of `parts` equal parts, which lie side by side.
struct PartsArgs {
  enum How : u32 {
    bit_and,
    bit_or,
    bit_xor,
    sum_of_16_bits,
    product_of_16_bits,
    extremum_of_i16,
    extremum_of_u16,
    extremum_of_f16,
    extremum_of_bf16,
    extremum_of_f32,
    extremum_of_f64,
  };

  const Pack* input;
  Pack* output;
  u32 packs;  ///< Each part has this many.
  u32 parts;
  How how;
  bool is_min;
};

}  // namespace jitccl
