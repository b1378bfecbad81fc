#pragma once

// What the host and the GEMM kernels both read.

#include "custom_abi.cuh"

namespace jitccl {

/// How TMA finds a matrix. The driver fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// The shared memory that sm90 has for its stages and a finished tile, beside their barriers.
inline constexpr u32 kSm90RoomBytes = 226 << 10;

/// The factors of one operand of an fp8 product. Those that it lacks are 1.
struct ScaleArgs {
  const float* data;  ///< The factor of row i is `data[i * step]`.
  u32 step;
  const float* blocks;  ///< These apply to each kScaleBlock of the depth.
};

/// The product has `m` rows, in a shard for each rank. No tile lies in two shards.
struct GemmArgs {
  TensorMap input_map;
  TensorMap gathered_map;
  TensorMap weight_map;
  TeamArgs team;
  const u8* input;
  const u8* weight;
  Pack* output;
  const Pack* bias;  ///< May be null.
  ScaleArgs input_scale;
  ScaleArgs weight_scale;
  u32 m;
  u32 n;               ///< The output's columns.
  u32 weight_columns;  ///< A gated product has twice as many.
  u32 k;
  u32 shard_rows;  ///< The last shards may have fewer.
  u32 band;        ///< Tiles are taken column by column, in bands of this many clusters' rows.
  // A tile has this size, which is a multiple of 8 and at most the tiling's.
  u32 tile_rows;
  u32 tile_columns;
  // The next four are for sm90, whose loops have no time to work them out.
  u32 stage_bytes;
  u32 depth;              ///< In stages.
  u32 prefetched_stages;  ///< Of the weight, into L2, while the kernel before this one runs.
  bool has_deep_boxes;    ///< TMA copies a whole stage of an operand at once.
  bool spreads;           ///< The GPUs form a mesh, so a rank sends to all its peers at once.
  Window inboxes;  ///< Where peers put their shards or their partial products; or the mailbox.
  Window outputs;  ///< Where results go: the outputs, or for peers their workspace.
  /// Where this rank finds what peers have put there, if that is not the output itself.
  const Pack* staged_output;
  Pack* gathered;   ///< Takes the gathered input, if not null.
  Window arrivals;  ///< [sender][slice]: the last call in which that slice of a shard was sent.
  Slots arguments;  ///< The user's epilogue takes these.
  Poison poison[2];
};

}  // namespace jitccl
