#pragma once

#include <cstddef>

namespace jitccl {

// Enumerators keep their values; new ones are added at the end.

enum class DType { f32, f16, bf16, i32 };

enum class ReduceOp {
  sum,  ///< Floats add in rank order in fp32 and round once. Integers wrap.
  avg,  ///< The sum divided by the number of ranks. Integers do not wrap, and round towards zero.
  max,  ///< A NaN wins, and +0 is above -0.
  min,
};

enum class Op { all_reduce };

/// Every algorithm gives the same bits; they differ in speed alone.
enum class Algorithm {
  automatic,
  push,            ///< Low latency: send everything to every rank, with no barrier.
  push_two_stage,  ///< Low latency: send each slice to its owner, who sends back the result.
  one_stage,       ///< Every rank reads every input.
  two_stage,       ///< Every rank reads one slice of every input, and writes every output.
  write,           ///< Two stages that never read from a peer.
};

/// How ranks map each other's memory.
enum class Transport {
  automatic,  ///< The first of the others that works on every rank.
  ipc,        ///< CUDA IPC or hipIpc handles.
  vmm,        ///< Virtual memory allocations, passed as file descriptors.
};

/// The vendor's own handle: a cudaStream_t, CUstream or hipStream_t. Null is the default stream.
using Stream = void*;

/// The size of one element in bytes.
std::size_t size_of(DType dtype);

}  // namespace jitccl
