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

}  // namespace jitccl
