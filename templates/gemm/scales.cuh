#pragma once

// The factors of an fp8 product. Rows and columns count from a tile's corner, and those outside the
// product get some other element's factor.

#include "gemm/tiles.cuh"

namespace jitccl::gemm {

JITCCL_DEVICE u32 input_row(const GemmArgs& args, const Tile& tile, u32 row) {
  return lesser(tile.shard * args.shard_rows + tile.row + row, args.m - 1);
}
JITCCL_DEVICE u32 weight_row(const GemmArgs& args, const Tile& tile, u32 column) {
  return lesser(tile.weight_column + column, args.weight_columns - 1);
}

JITCCL_DEVICE float scale_at(const ScaleArgs& scale, u32 index) {
  return scale.data != nullptr ? load(scale.data + index * scale.step) : 1;
}
JITCCL_DEVICE float row_scale(const GemmArgs& args, const Tile& tile, u32 row) {
  return scale_at(args.input_scale, input_row(args, tile, row));
}
JITCCL_DEVICE float column_scale(const GemmArgs& args, const Tile& tile, u32 column) {
  return scale_at(args.weight_scale, weight_row(args, tile, column));
}

JITCCL_DEVICE bool has_block_scales(const GemmArgs& args) {
  return args.input_scale.blocks != nullptr || args.weight_scale.blocks != nullptr;
}

JITCCL_DEVICE u32 depth_blocks(const GemmArgs& args) { return ceil_div(args.k, kScaleBlock); }

/// One row of a matrix of block scales.
struct BlockScales {
  JITCCL_DEVICE float operator[](u32 block) const { return exists ? load(first + block) : 1; }

  const float* first;
  bool exists;
};
JITCCL_DEVICE BlockScales blocks_of(const GemmArgs& args, const ScaleArgs& scale, u32 row) {
  return {scale.blocks + u64{row} * depth_blocks(args), scale.blocks != nullptr};
}
JITCCL_DEVICE BlockScales row_blocks(const GemmArgs& args, const Tile& tile, u32 row) {
  return blocks_of(args, args.input_scale, input_row(args, tile, row));
}
JITCCL_DEVICE BlockScales column_blocks(const GemmArgs& args, const Tile& tile, u32 column) {
  return blocks_of(args, args.weight_scale, weight_row(args, tile, column) / kScaleBlock);
}

}  // namespace jitccl::gemm
