#pragma once

// What the host and the kernels for mixtures of experts both read.

#include "norm_abi.cuh"

namespace jitccl {

/// A token travels in tiles. kTileLanes threads take one, each with kTileDepth packs in flight.
inline constexpr u32 kTileLanes = 32;
inline constexpr u32 kTileDepth = 4;
inline constexpr u32 kTilePacks = kTileLanes * kTileDepth;

/// A token's routing is one tile, in which each lane has one of its experts.
inline constexpr u32 kMaxTopK = kTileLanes;
inline constexpr u32 kMaxLocalExperts = 1024;
/// The most tokens that a block's share can touch, where tokens are not cut into tiles.
inline constexpr u32 kMaxShareTokens = 8192;

/// What dispatch and combine have in common. Every rank has `capacity` slots for each source rank,
/// and slot t is for that rank's token t.
struct TileArgs {
  TeamArgs team;
  Window data;   ///< Staging memory, or else a dispatch's outputs or a combine's inputs.
  Window flags;  ///< Staging memory for a word for each tile, or for a direct dispatch's routing.
  Window mailbox;
  u32 tokens;  ///< This rank's.
  u32 capacity;
  u32 top_k;
  u32 token_tiles;
  u32 piece_tiles;  ///< Those that a block takes in one step.
  u32 token_packs;  ///< This and the rest are for kernels that take no tiles.
  u32 flag_rows;    ///< The mailbox's first, which hold no packs.
  u32 share_packs;  ///< Those of a block, in whole groups of rows.
};

/// Opaque rows that a dispatch moves. Either output may be null.
struct Payload {
  const void* input;
  void* by_source;
  void* grouped;
  u32 row_bytes;
  u32 tiles;  ///< Of a row; zero if this launch leaves the payload out.
};

struct DispatchArgs : TileArgs {
  Payload payloads[2];
  Window scale_outputs;  ///< It goes with `data`, where that is not staged.
  const void* ids;
  const float* weights;
  int* received_ids;
  float* received_weights;  ///< It is null if there are no weights.
  int* rows;                ///< It is null unless tokens are grouped by expert.
  int* expert_counts;
  u32 first_experts[kMaxRanks + 1];  ///< Of each rank, and then the number of experts.
  u32 grouped_rows;
  u32 alignment;
  bool has_wide_ids;   ///< They have 64 bits.
  bool sends_routing;  ///< A token's first tile is its routing. Otherwise `rows` are known.
  Poison poison[8];
};

/// The weighted sums of rows of experts' results. Sum n has the terms n * top_k + k.
struct ExpertSumArgs {
  const void* results;
  const int* rows;       ///< Of each term, or -1 to skip it. If it is null, term i is row i.
  const float* weights;  ///< If it is null, all are 1.
  u32 row_count;
  u32 row_bytes;
  u32 top_k;
};

struct CombineArgs : TileArgs {
  /// Without `rows`, the results are by source rank, and are the sums already.
  ExpertSumArgs experts;
  const int* routing;  ///< A slot has a result if any of its top_k entries here is not -1.
  void* output;
  Poison poison[1];
};

/// The fused norm, where each rank's input is the weighted sum of its experts' results.
struct MoeNormArgs : NormArgs {
  ExpertSumArgs experts;
  u32 first_token;  ///< Of this launch.
};

}  // namespace jitccl
