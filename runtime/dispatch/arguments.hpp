#pragma once

// Checks of a caller's arguments. Each throws Error{invalid_argument}, before anything is enqueued.

#include <jitccl/communicator.hpp>

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

inline constexpr std::size_t kMaxCount = std::size_t{1} << 40;

/// What errors name a call. Some calls are made of other operations, and have only a name.
struct OpName {
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr OpName(const Operation& op) : name(op.name) {}
  constexpr OpName(const char* text) : name(text) {}
  // NOLINTEND(google-explicit-constructor)

  std::string_view name;
};

[[noreturn]] void refuse(OpName op, std::string_view problem);

/// One rank's part of a tensor: `count` runs of `bytes`, between which lie the other ranks'.
struct Rows {
  std::size_t count;
  std::size_t bytes;
  [[nodiscard]] std::size_t total() const { return count * bytes; }
};
/// The part that results from cutting dimension `dim` of `shape` into `parts`.
Rows part_of(OpName op, const Shape& shape, int dim, int parts, DType dtype);

/// Which buffers of a call have a part for each rank.
struct Split {
  bool input = false;
  bool output = false;
};

/// Checks a collective's two buffers, and returns whether the call is in place.
bool check_buffers(OpName op, const void* input, const void* output, DType dtype, Rows part,
                   Split split, int rank, int world);

void check_factor(OpName op, const ReduceOptions& options);
void check_rank(OpName op, std::string_view role, int rank, int world);
/// The receiver and the sender of a send_recv.
void check_peers(OpName op, int to, int from, int rank, int world);
std::size_t byte_count(OpName op, std::size_t count, DType dtype);
void check_buffer(OpName op, std::string_view role, const void* data, std::size_t bytes,
                  DType dtype);
/// One of the buffers of a call that has many.
struct NamedBuffer {
  std::string_view role;
  const void* data;
  std::size_t bytes;
  DType dtype;
  std::size_t in_place_with = 0;  ///< It may be the very same as any of the first so many.
};
/// Checks each of them. The first `written` must overlap no other.
void check_apart(OpName op, std::span<const NamedBuffer> all, std::size_t written);
bool overlap(const void* one, std::size_t one_bytes, const void* other, std::size_t other_bytes);
void check_disjoint(OpName op, const void* input, std::size_t input_bytes, const void* output,
                    std::size_t output_bytes);

}  // namespace jitccl
