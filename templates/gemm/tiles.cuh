#pragma once

#include "collectives/span.cuh"
#include "gemm_abi.cuh"

namespace jitccl::gemm {

enum class Layout { nk, kn };  ///< How the weight is stored.

/// A block computes tiles of at most M x N, K elements deep at a time, with `Stages` such steps in
/// shared memory. The blocks of a cluster have tiles below one another.
template <u32 M, u32 N, u32 K, u32 Stages, u32 Cluster>
struct Tiling {
  static constexpr u32 kM = M;
  static constexpr u32 kN = N;
  static constexpr u32 kK = K;
  static constexpr u32 kStages = Stages;
  static constexpr u32 kCluster = Cluster;
};

/// Stands for the shard of what follows a block's last tile.
inline constexpr u32 kNoShard = kMaxRanks;

struct Tile {
  u32 shard;
  u32 row;  ///< In the shard.
  u32 column;
  // How many of its rows and columns exist, which may be none.
  u32 rows;
  u32 columns;
  /// In a gated product a block computes each tile twice, the second time with the weight's second
  /// half. Then this differs from `column`.
  u32 weight_column;
};

JITCCL_DEVICE u32 lesser(u32 a, u32 b) { return a < b ? a : b; }
/// How much of `size` from `start` on lies below `end`.
JITCCL_DEVICE u32 clipped(u32 start, u32 size, u32 end) {
  return start < end ? lesser(end - start, size) : 0;
}
JITCCL_DEVICE u32 rows_of_shard(const GemmArgs& args, u32 shard) {
  return clipped(shard * args.shard_rows, args.shard_rows, args.m);
}

/// Where a tile's rows of the input are.
struct Source {
  const u8* data;
  const TensorMap* map;
  u32 row;
};

/// A block's tiles. It has the same ones on every rank, and begins with those of `first_shard`.
/// If it `spreads`, it still ends with those of the shard before, but each block begins elsewhere
/// among the others.
template <class Shape, int Shards>
class TileOrder {
 public:
  JITCCL_DEVICE TileOrder(const GemmArgs& args, u32 first_shard, bool spreads) : args_(args) {
    const auto steps_below = [](u32 end) { return (end + slots() - 1 - slot()) / slots(); };
    count_ = steps_below(Shards * down() * across());
    skipped_ = steps_below(first_shard * down() * across());
    if (!spreads) return;
    const u32 last = (first_shard + Shards - 1) % Shards;
    spread_ = count_ -
              (steps_below((last + 1) * down() * across()) - steps_below(last * down() * across()));
  }

  [[nodiscard]] JITCCL_DEVICE u32 count() const { return count_ * passes(); }

  [[nodiscard]] JITCCL_DEVICE Tile at(u32 step) const {
    const u32 half = step & (passes() - 1);
    step >>= passes() - 1;
    if (step < spread_) step = (step + spread_ * slot() / slots()) % spread_;
    step += skipped_;
    u32 number = slot() + (step < count_ ? step : step - count_) * slots();
    const u32 shard = Shards == 1 ? 0 : number / (down() * across());
    number -= shard * down() * across();
    const u32 band = number / (args_.band * across());
    number -= band * args_.band * across();
    const u32 top = band * args_.band;
    const u32 height = down() - top < args_.band ? down() - top : args_.band;
    // Bands run to and fro, so that each starts with weights that are still in the cache.
    const u32 column =
        (band % 2 == 0 ? number / height : across() - 1 - number / height) * args_.tile_columns;
    const u32 row = ((top + number % height) * Shape::kCluster + block_index() % Shape::kCluster) *
                    args_.tile_rows;
    return {shard,
            row,
            column,
            clipped(row, args_.tile_rows, Shards == 1 ? args_.m : rows_of_shard(args_, shard)),
            lesser(args_.n - column, args_.tile_columns),
            column + half * args_.n};
  }

 private:
  static JITCCL_DEVICE u32 slot() { return block_index() / Shape::kCluster; }
  static JITCCL_DEVICE u32 slots() { return block_count() / Shape::kCluster; }
  [[nodiscard]] JITCCL_DEVICE u32 passes() const { return args_.weight_columns != args_.n ? 2 : 1; }
  [[nodiscard]] JITCCL_DEVICE u32 down() const {
    return ceil_div(Shards == 1 ? args_.m : args_.shard_rows, args_.tile_rows * Shape::kCluster);
  }
  [[nodiscard]] JITCCL_DEVICE u32 across() const { return ceil_div(args_.n, args_.tile_columns); }

  const GemmArgs& args_;
  u32 count_;
  u32 skipped_;
  u32 spread_ = 0;  ///< How many of the first steps are rotated.
};

/// Where a pack of a matrix lies in shared memory. Eight neighbouring rows have any one column's
/// packs in different banks. For rows of 128 bytes this is the layout of TMA.
template <u32 RowBytes>
JITCCL_DEVICE u32 swizzled(u32 row, u32 pack) {
  static_assert(RowBytes == 64 || RowBytes % 128 == 0);
  return row * RowBytes + (pack ^ (RowBytes == 64 ? row / 2 % 4 : row % 8)) * kPackBytes;
}

}  // namespace jitccl::gemm
