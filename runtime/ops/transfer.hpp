#pragma once

#include <algorithm>

#include "runtime/custom/binding.hpp"
#include "runtime/engine.hpp"
#include "runtime/ops/arguments.hpp"

namespace jitccl {

inline constexpr std::size_t kUnlimited = kMaxLaunchBytes / kPackBytes;

/// What all collectives do on the host: check the buffers, ask the dispatcher, and cut the call
/// into launches that fit the workspace.
class Transfer {
 public:
  Transfer(Engine& engine, const Operation& op, const void* input, void* output, DType dtype,
           Rows part, Split split = {});

  /// Makes a plain input with a registered output look to peers like a call in place. The kernel
  /// must then copy the input there.
  void pass_input_through_output() {
    if (registered_input_ || !registered_output_) return;
    registered_input_ = registered_output_;
    in_place_ = true;
  }

  /// Plans the call and gets its kernel.
  Algorithm choose(Algorithm wanted, ReduceOp reduce = ReduceOp::sum,
                   const custom::CodeRef& code = {});
  /// The same for a reduction, which may have an epilogue.
  Algorithm choose(const ReduceOptions& options);

  // Has peers reach a buffer directly, if it is registered and aligned.
  void share_input() { source_ = registered_input_; }
  void share_output() { sink_ = registered_output_; }
  [[nodiscard]] bool shares_input() const { return static_cast<bool>(source_); }
  [[nodiscard]] bool shares_output() const { return static_cast<bool>(sink_); }

  /// Launches pieces of at most `capacity` packs of a part.
  void launch(std::size_t capacity, Stream stream, int root = 0);

 private:
  Engine& engine_;
  const Operation& op_;
  const std::byte* input_;
  std::byte* output_;
  DType dtype_;
  Rows part_;
  Split split_;
  std::array<Extent, 2> extents_;
  bool in_place_ = false;
  Place registered_input_;
  Place registered_output_;
  Place source_;
  Place sink_;
  Plan plan_;
  const Kernel* kernel_ = nullptr;
  std::optional<custom::Binding> epilogue_;
};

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
