#pragma once

#include <algorithm>

#include "runtime/dispatch/arguments.hpp"

namespace jitccl {

/// Some whole rows of a part, or a stretch of one row.
struct Piece {
  std::size_t row;
  std::size_t column;  ///< In bytes.
  std::size_t bytes;
  bool is_ragged_end;  ///< Less than a pack, which peers cannot reach directly.
  bool is_last;
};

/// Calls `launch(piece)` until the part is done, and once for an empty one, so that a rank that
/// passes another count is noticed. With `whole_packs`, a ragged end is a piece of its own.
template <class Launch>
void for_each_piece(Rows part, std::size_t capacity, bool whole_packs, Launch launch) {
  const std::size_t room = std::min(capacity, kUnlimited) * kPackBytes;
  for (std::size_t row = 0, column = 0; row < part.count;) {
    std::size_t bytes = std::min(part.bytes - column, room);
    if (whole_packs && bytes >= kPackBytes) bytes -= bytes % kPackBytes;
    const bool whole_row = bytes == part.bytes && bytes != 0;
    const std::size_t rows = whole_row ? std::min(room / bytes, part.count - row) : 1;
    const bool is_last = column + bytes == part.bytes && row + rows == part.count;
    launch(Piece{row, column, rows * bytes, bytes < kPackBytes, is_last});
    column += bytes;
    if (column == part.bytes) {
      row += rows;
      column = 0;
    }
  }
}

/// `count` over `parts`, rounded up to whole `units`, and at least one.
inline std::size_t share_of(std::size_t count, std::size_t parts, std::size_t unit) {
  return std::max<std::size_t>((count + parts * unit - 1) / (parts * unit), 1) * unit;
}

/// How a launch passes its rows through a bank of staging memory; see templates/sync/pipeline.cuh.
struct Steps {
  /// A piece has whole `units` of rows, and at least one. It may use fewer than `most_blocks`.
  Steps(const AlgorithmRow& method, std::size_t all_rows, std::size_t unit, int most_blocks,
        std::size_t world, std::size_t bank_packs) {
    // These follow timings on an H100. Longer pieces have fewer barriers, but leave L2 sooner.
    constexpr std::size_t kPiecePacks = 2400;
    constexpr std::size_t kLongPieceRows = 600;
    constexpr std::size_t kFewPieces = 4;
    const std::size_t fit = bank_packs / (kPipelineSlots * std::max<std::size_t>(world - 1, 1));
    blocks = static_cast<int>(std::clamp<std::size_t>(fit / unit, 1, most_blocks));
    const std::size_t of_block = share_of(all_rows, blocks, unit);
    std::size_t wanted = method.has_long_pieces ? kLongPieceRows * world : kPiecePacks / world;
    if (of_block <= kFewPieces * wanted) wanted *= 2;
    rows = std::min(of_block, std::max(std::min(wanted, fit / blocks) / unit * unit, unit));
  }

  int blocks;
  std::size_t rows;  ///< Those of a piece.
};

}  // namespace jitccl
