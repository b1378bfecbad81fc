#pragma once

#include <functional>
#include <jitccl/communicator.hpp>
#include <span>
#include <string>
#include <vector>

#include "runtime/dispatch/plan.hpp"
#include "tools/harness/content.hpp"

namespace jitccl::harness {

enum class Buffers { plain, registered, registered_input, registered_output, plain_vmm };

enum class Fp8 { none, static_scale, token_scales, block_scales };
/// What each of an fp8 GEMM's factors applies to.
enum class Scales { tensor, vector, block };
inline constexpr float kNormEpsilon = 1e-5F;

/// The norm's row, as far as it divides a message.
inline constexpr std::size_t kUsualHidden = 8192;

/// A careful timing has this many times the calls of a quick one.
inline constexpr int kCarefulFactor = 4;

/// Whether its input has a part for each rank.
inline bool splits_input(Op op) { return op == Op::reduce_scatter || op == Op::all_to_all; }

inline bool is_norm(Op op) {
  return op == Op::all_reduce_rmsnorm || op == Op::moe_all_reduce_rmsnorm;
}
inline bool is_moe(Op op) {
  return op == Op::moe_dispatch || op == Op::moe_combine || op == Op::moe_all_reduce_rmsnorm;
}
/// Whether its rows are tokens.
inline bool takes_tokens(Op op) { return is_norm(op) || is_moe(op); }

/// The routing in a mixture of experts. Each token picks its experts at random.
struct MoeCall {
  int top_k = 8;
  int experts = 256;
  bool is_skewed = false;   ///< Half of all picks go to the first quarter of the experts.
  bool is_ragged = false;   ///< Ranks have from no tokens to all, and some ids are -1.
  bool is_grouped = false;  ///< The experts' rows are by expert, and otherwise by source.
  std::size_t alignment = 1;
  bool has_scales = false;  ///< A dispatch also moves an f32 for each 128 values.
  bool ids_are_i64 = false;
};

struct GemmCall {
  GemmShape shape{};
  WeightLayout layout = WeightLayout::nk;
  bool has_bias = false;
  Activation activation = Activation::none;
  bool keeps_input = false;  ///< The gathered one, which is then the first output.
  Scales scales = Scales::tensor;
  DType fp8_output = DType::bf16;
  Tiling tiling{};
  bool is_gated = false;
  std::size_t shard_rows = 0;
};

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
  /// The input is `rows` x `count / rows`: tokens x hidden, or else the second is split.
  std::size_t rows = 1;
  int peer = 1;  ///< The root of a broadcast, or how far ahead a rank sends; modulo the world.
  /// With one row, it takes the form that has a count for each rank, or is a batch of messages.
  bool has_counts = false;
  bool has_residual = true;
  bool one_plus_weight = false;
  bool weight_is_f32 = false;
  bool residual_is_f32 = false;
  Fp8 fp8 = Fp8::none;
  GemmCall gemm{};  ///< In place of `count` and `rows`.
  MoeCall moe{};    ///< With it, `rows` is the capacity.

  /// A call with no tokens still has a hidden size.
  [[nodiscard]] std::size_t hidden() const { return rows == 0 ? 8 : count / rows; }
};

std::string describe(const Call& call);
/// "4096x6144x12288"
std::string describe(GemmShape shape);

/// A buffer that a call reads or writes, with what it must hold before or after.
struct Operand {
  std::size_t bytes = 0;
  DType dtype = DType::bf16;
  std::function<Content(std::uint64_t seed)> content;
  /// Whether a result that is not the expected bits will do all the same.
  std::function<bool(Bits got, Bits expected)> tolerates;
  std::size_t alignment = 1;  ///< If it needs more than its dtype's.
  /// For an output of an in-place call: the input that it shares memory with, and where it starts
  /// relative to that.
  std::optional<std::pair<std::size_t, std::ptrdiff_t>> overlays;
  /// What it takes on the rank that has most, so that registered buffers have the same offsets.
  std::size_t room = 0;
};

/// What a call means on one rank. Only the first input and output are ever registered.
struct Workload {
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::function<void(Communicator&, std::span<void* const> inputs, std::span<void* const> outputs,
                     Stream)>
      enqueue;
  double traffic = 0;            ///< Bytes that must be read plus written, a rank.
  bool needs_rehearsal = false;  ///< Its workspace grows at a call, which a capture forbids.
  int quick_repeats = 0;         ///< The calls in a graph for a rough timing.
};

Workload workload(const Call& call, int rank, const Topology& topology);
Workload norm_workload(const Call& call, int rank, const Topology& topology);
Workload dispatch_workload(const Call& call, int rank, const Topology& topology);
Workload combine_workload(const Call& call, int rank, const Topology& topology);
Workload gemm_workload(const Call& call, int rank, const Topology& topology);

/// Accepts any NaN for a NaN.
std::function<bool(Bits, Bits)> any_nan(DType dtype);

}  // namespace jitccl::harness
