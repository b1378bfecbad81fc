#pragma once

// Checks of a caller's arguments. Each throws Error{invalid_argument}, before anything is enqueued.

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

inline constexpr std::size_t kMaxCount = std::size_t{1} << 40;

[[noreturn]] void refuse(const Operation& op, std::string_view problem);

/// One rank's part of a tensor: `count` runs of `bytes`, between which lie the other ranks'.
struct Rows {
  std::size_t count;
  std::size_t bytes;
  [[nodiscard]] std::size_t total() const { return count * bytes; }
};
/// The part that results from cutting dimension `dim` of `shape` into `parts`.
Rows part_of(const Operation& op, const Shape& shape, int dim, int parts, DType dtype);

/// Which buffers of a call have a part for each rank.
struct Split {
  bool input = false;
  bool output = false;
};

/// Checks a collective's two buffers, and returns whether the call is in place.
bool check_buffers(const Operation& op, const void* input, const void* output, DType dtype,
                   Rows part, Split split, int rank, int world);

void check_rank(const Operation& op, std::string_view role, int rank, int world);
/// The receiver and the sender of a send_recv.
void check_peers(const Operation& op, int to, int from, int rank, int world);
std::size_t byte_count(const Operation& op, std::size_t count, DType dtype);
void check_buffer(const Operation& op, std::string_view role, const void* data, std::size_t bytes,
                  DType dtype);
bool overlap(const void* one, std::size_t one_bytes, const void* other, std::size_t other_bytes);
void check_disjoint(const Operation& op, const void* input, std::size_t input_bytes,
                    const void* output, std::size_t output_bytes);

}  // namespace jitccl
