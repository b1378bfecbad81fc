#pragma once

#include <functional>
#include <jitccl/communicator.hpp>
#include <span>
#include <string>
#include <vector>

#include "tools/harness/elements.hpp"

namespace jitccl::harness {

enum class Buffers { plain, registered, registered_input, registered_output, plain_vmm };

/// One call of an operation, the same on every rank.
struct Call {
  Op op = Op::all_reduce;
  std::size_t count = 0;  ///< Elements of one rank's input.
  DType dtype = DType::bf16;
  ReduceOp reduce = ReduceOp::sum;
  Algorithm algorithm = Algorithm::automatic;
  Buffers buffers = Buffers::plain;
  bool in_place = false;
  /// Elements by which the buffers miss their alignment. Plain ones differ from rank to rank.
  std::size_t offset = 0;
  Data data = Data::ordinary;
};

std::string describe(const Call& call);

/// Writes the part of a buffer that starts `offset` bytes in.
using Content = std::function<void(std::size_t offset, std::span<std::byte> part)>;

/// A buffer that a call reads or writes, with what it must hold before or after.
struct Operand {
  std::size_t bytes = 0;
  DType dtype = DType::bf16;
  std::function<Content(std::uint64_t seed)> content;
  /// Whether a result that is not the expected bits will do all the same.
  std::function<bool(Bits got, Bits expected)> tolerates;
  /// For an output of an in-place call: the input that it shares memory with, and where it starts
  /// relative to that.
  std::optional<std::pair<std::size_t, std::ptrdiff_t>> overlays;
};

/// What a call means on one rank. Only the first input and output are ever registered.
struct Workload {
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::function<void(Communicator&, std::span<void* const> inputs, std::span<void* const> outputs,
                     Stream)>
      enqueue;
};

Workload workload(const Call& call, int rank, int world);

}  // namespace jitccl::harness
