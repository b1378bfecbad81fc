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

/// Value i is `data[i * step]`, or 1 if there is no data.
struct ScaleArgs {
  const float* data;
  u32 step;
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
  u32 n;
  u32 k;
  u32 shard_rows;  ///< The last shards of an all-reduce may have fewer.
  u32 band;        ///< Tiles are taken column by column, in bands of this many clusters' rows.
  bool spreads;    ///< The GPUs form a mesh, so a rank sends to all its peers at once.
  Window inboxes;  ///< Where peers put their shards of the input, or their partial products.
  Window outputs;  ///< Where results go: the outputs, or for peers their workspace.
  /// Where this rank finds what peers have put there, if that is not the output itself.
  const Pack* staged_output;
  Pack* gathered;   ///< Takes the gathered input, if not null.
  Window arrivals;  ///< [sender][slice]: the last call in which that slice of a shard was sent.
  Slots arguments;  ///< The user's epilogue takes these.
  Poison poison[2];
};

}  // namespace jitccl
