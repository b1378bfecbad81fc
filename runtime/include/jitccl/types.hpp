#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>

namespace jitccl {

// Enumerators keep their values; new ones are added at the end.

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"  // GCC takes a scoped enumerator to hide a type alias.
/// Reductions take all but fp8. A `boolean` is a byte that is 0 or 1.
enum class DType {
  f32,
  f16,
  bf16,
  i32,
  f8_e4m3,
  f8_e5m2,
  i8,
  u8,
  i16,
  i64,
  f64,
  u16,
  u32,
  u64,
  boolean
};
#pragma GCC diagnostic pop

enum class ReduceOp {
  /// Floats add in rank order in fp32, or fp64 for f64, and round once. Integers wrap. For booleans
  /// it is "or".
  sum,
  avg,  ///< The sum divided by the number of ranks. Integers do not wrap, and round towards zero.
  max,  ///< A NaN wins, and +0 is above -0.
  min,
  product,  ///< It rounds and wraps as the sum does. For booleans it is "and".
  // The next three take integers and booleans.
  bit_and,
  bit_or,
  bit_xor,
  premul_sum,  ///< The sum of floats that have each been multiplied by ReduceOptions::factor.
};

enum class Op {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  send_recv,
  barrier,
  all_reduce_rmsnorm,
  gemm,
  all_gather_gemm,
  gemm_reduce_scatter,
  gemm_all_to_all,
  gemm_all_reduce,
  custom,  ///< A kernel of the caller's own.
  moe_dispatch,
  moe_combine,
  moe_all_reduce_rmsnorm,
};

/// Every algorithm gives the same bits; they differ in speed alone.
enum class Algorithm {
  automatic,
  push,            ///< Low latency: send everything to every rank, with no barrier.
  push_two_stage,  ///< Low latency: send each slice to its owner, who sends back the result.
  one_stage,       ///< Every rank reads every input.
  two_stage,       ///< Every rank reads one slice of every input, and writes every output.
  write,           ///< Ranks write into each other, and never read from a peer.
  fused,           ///< One kernel multiplies and communicates.
  unfused,         ///< The plain GEMM, and the plain collective if there is one.
  read_push,  ///< Every rank reads one slice of every input, and sends the result with no barrier.
  pull_two_stage,  ///< Every rank reads one slice of every input, and then polls every rank's
                   ///< result.
};

/// How a GEMM's weight is stored: a row for each of the output's columns, or the transpose.
enum class WeightLayout { nk, kn };

/// How a GEMM kernel divides its work. The dispatcher picks what is left at zero.
struct Tiling {
  int m = 0;
  int n = 0;
  int k = 0;
  int stages = 0;   ///< The pipeline has this many, each `k` deep.
  int cluster = 0;  ///< Blocks that share their loads of the weight.

  bool operator==(const Tiling&) const = default;
};

/// How ranks map each other's memory.
enum class Transport {
  automatic,  ///< Whichever of the next two works on every rank.
  ipc,        ///< CUDA IPC or hipIpc handles.
  vmm,        ///< Virtual memory allocations, passed as file descriptors.
  nvshmem,    ///< NVSHMEM's symmetric heap. Each rank is a process.
};

/// The vendor's own handle: a cudaStream_t, CUstream or hipStream_t. Null is the default stream.
using Stream = void*;

/// The extents of a dense, row-major tensor, outermost first. A plain count is one dimension.
class Shape {
 public:
  static constexpr std::size_t kMaxDims = 16;

  Shape(std::size_t count) : extents_{count}, dims_(1) {}  // NOLINT(google-explicit-constructor)
  Shape(std::initializer_list<std::size_t> extents) : Shape(std::span(extents)) {}
  /// Throws unless there are 1 to kMaxDims.
  explicit Shape(std::span<const std::size_t> extents);

  [[nodiscard]] std::span<const std::size_t> extents() const { return {extents_.data(), dims_}; }

 private:
  std::array<std::size_t, kMaxDims> extents_{};
  std::size_t dims_ = 0;
};

/// The size of one element in bytes.
std::size_t size_of(DType dtype);

}  // namespace jitccl
