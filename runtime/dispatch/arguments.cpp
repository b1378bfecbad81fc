#include "runtime/dispatch/arguments.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <jitccl/error.hpp>

#include "runtime/base/names.hpp"

namespace jitccl {
namespace {

std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

}  // namespace

void refuse(OpName op, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument, fmt::format("{}: {}", op.name, problem));
}

Rows part_of(OpName op, const Shape& shape, int dim, int parts, DType dtype) {
  const auto extents = shape.extents();
  const auto dims = static_cast<int>(extents.size());
  if (dim < -dims || dim >= dims) {
    refuse(op,
           fmt::format("there is no dimension {}. Valid values: {} to {}", dim, -dims, dims - 1));
  }
  const int cut = dim < 0 ? dim + dims : dim;
  if (extents[cut] % parts != 0) {
    refuse(op, fmt::format("dimension {} has {} elements, which {} ranks cannot share evenly", dim,
                           extents[cut], parts));
  }
  if (std::ranges::count(extents, 0U) != 0) return {1, byte_count(op, 0, dtype)};
  std::size_t outer = 1;
  std::size_t all = 1;
  for (int k = 0; k < dims; ++k) {
    if (extents[k] > kMaxCount / all) refuse(op, "the shape is above the limit of 2^40 elements");
    all *= extents[k];
    if (k < cut) outer = all;
  }
  return {outer, byte_count(op, all / outer / parts, dtype)};
}

bool check_buffers(OpName op, const void* input, const void* output, DType dtype, Rows part,
                   Split split, int rank, int world) {
  const std::size_t input_bytes = part.total() * (split.input ? world : 1);
  const std::size_t output_bytes = part.total() * (split.output ? world : 1);
  check_buffer(op, "input", input, input_bytes, dtype);
  check_buffer(op, "output", output, output_bytes, dtype);
  const std::size_t own_part = split.input == split.output ? 0 : rank * part.total();
  const bool in_place = (split.input == split.output || part.count == 1 || world == 1) &&
                        address(input) + (split.input ? own_part : 0) ==
                            address(output) + (split.output ? own_part : 0);
  if (!in_place) check_disjoint(op, input, input_bytes, output, output_bytes);
  return in_place;
}

void check_factor(OpName op, const ReduceOptions& options) {
  if (options.factor == 1 || options.reduce == ReduceOp::premul_sum) return;
  refuse(op, fmt::format("a factor needs premul_sum, not {}", name(options.reduce)));
}

void check_rank(OpName op, std::string_view role, int rank, int world) {
  if (rank >= 0 && rank < world) return;
  refuse(op, fmt::format("the {} is rank {}. Valid values: 0 to {}", role, rank, world - 1));
}

void check_peers(OpName op, int to, int from, int rank, int world) {
  if (to != kNoRank) check_rank(op, "receiver", to, world);
  if (from != kNoRank) check_rank(op, "sender", from, world);
  if ((to == rank) != (from == rank)) {
    refuse(op, "a rank that sends to itself must receive from itself in the same call");
  }
}

std::size_t byte_count(OpName op, std::size_t count, DType dtype) {
  if (count > kMaxCount) refuse(op, fmt::format("a count of {} is above the limit of 2^40", count));
  return count * size_of(dtype);
}

void check_buffer(OpName op, std::string_view role, const void* data, std::size_t bytes,
                  DType dtype) {
  if (bytes == 0) return;
  if (data == nullptr) refuse(op, fmt::format("the {} is a null pointer", role));
  if (address(data) % size_of(dtype) != 0) {
    refuse(op,
           fmt::format("the {} ({}) is not aligned to an element of {}", role, data, name(dtype)));
  }
}

bool overlap(const void* one, std::size_t one_bytes, const void* other, std::size_t other_bytes) {
  return address(one) < address(other) + other_bytes && address(other) < address(one) + one_bytes;
}

void check_apart(OpName op, std::span<const NamedBuffer> all, std::size_t written) {
  for (std::size_t i = 0; i < all.size(); ++i) {
    const NamedBuffer& one = all[i];
    if (one.bytes == 0) continue;
    check_buffer(op, one.role, one.data, one.bytes, one.dtype);
    for (std::size_t k = 0; k < std::min(i, written); ++k) {
      const NamedBuffer& output = all[k];
      if (k < one.in_place_with && one.data == output.data && one.bytes == output.bytes) continue;
      if (output.bytes == 0 || !overlap(one.data, one.bytes, output.data, output.bytes)) continue;
      refuse(op, fmt::format("the {} and the {} overlap", output.role, one.role));
    }
  }
}

void check_disjoint(OpName op, const void* input, std::size_t input_bytes, const void* output,
                    std::size_t output_bytes) {
  if (overlap(input, input_bytes, output, output_bytes)) {
    refuse(op, "the input and the output overlap, but not as an in-place call would have them");
  }
}

}  // namespace jitccl
