#pragma once

// What the host and the fused norm's kernels both read.

#include "abi.cuh"

namespace jitccl {

/// The packs of a row whose statistics are reduced first.
inline constexpr u32 kNormGroup = 32;
inline constexpr u32 kMaxHidden = 32768;
/// The packs that a thread keeps in registers, where each sum takes one load.
inline constexpr int kNormBatch = 2;

/// All-reduce, residual and RMSNorm over `tokens` rows. `sum.output` takes the result, if not null.
struct NormArgs {
  CollectiveArgs sum;
  const void* residual;  ///< May be null.
  void* residual_out;
  const void* weight;
  void* fp8_output;           ///< May be null; otherwise one of the next three is not.
  const float* static_scale;  ///< One for all rows.
  float* token_scales;        ///< Written, one a row.
  float* block_scales;        ///< Written, one for each kScaleBlock of a row.
  u64* statistics;            ///< Two arrays of `statistic_slots`, of this rank alone.
  u32 statistic_slots;        ///< A power of two.
  u32 tokens;
  u32 block_rows;  ///< The rows that a block takes at once, where it has whole ones.
  /// Those of them that give each thread 1, 2, ... packs, or else one row.
  u32 tile_rows[kNormBatch];
  u32 row_packs;
  u32 row_groups;      ///< Of a row padded to whole waves.
  u32 row_reciprocal;  ///< 2^31 / row_groups, rounded up, which spares the kernel its divisions.
  u32 aligned_packs;   ///< All of them if every buffer is aligned to a pack, else none.
  float inverse_hidden;
  float epsilon;
  bool one_plus_weight;
  /// All buffers are aligned and have the dtype, which takes fewer instructions and registers.
  bool is_usual;
  // These are in fp32, though the dtype is narrower. The residual is both the old and the new one.
  bool has_wide_weight;
  bool has_wide_residual;
  Poison poison[4];
};

}  // namespace jitccl
