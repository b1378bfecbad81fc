#pragma once

#include <cstddef>
#include <cstdint>
#include <jitccl/types.hpp>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "jit/kernel_spec.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// What a kernel spreads over its threads, which decides how many blocks it can use.
enum class Work { message, slice, copy_per_rank };

/// How a kernel's input gets to the peers, or its result to them.
enum class Path {
  none,  ///< Only its own rank touches that buffer.
  mailbox,
  staging,
  direct,                  ///< Peers reach a registered buffer itself, and any other by staging.
  direct_unless_in_place,  ///< In place, the kernel would overwrite what peers have yet to read.
};

/// The most packs that one launch can take.
inline constexpr std::size_t kUnlimited = kMaxLaunchBytes / kPackBytes;

/// The room that a launch has in the workspace, in packs.
struct Room {
  std::size_t world;
  std::size_t mailbox_rows;
  std::size_t staging;
  bool is_direct;  ///< Nothing is staged.
};

// Each of these gives the most packs of a rank's part that one launch can take.
inline std::size_t a_row_each(const Room& room) { return room.mailbox_rows; }
inline std::size_t whole_slices(const Room& room) {
  return room.is_direct ? kUnlimited : room.staging / room.world * room.world;
}
inline std::size_t a_part_for_each_rank(const Room& room) {
  return (room.is_direct ? kUnlimited : room.staging) / room.world;
}

/// One algorithm of an operation, and the template that implements it.
struct AlgorithmRow {
  Algorithm algorithm;
  int stages;
  std::string_view function;  ///< Defined in collectives/<function>.cuh.
  Work work = Work::message;
  Path input = Path::mailbox;
  Path output = Path::none;
  std::size_t (*capacity)(const Room& room) = a_row_each;
};

/// Whether all ranks have a GPU of their own.
enum class Placement { separate, shared };

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kAnySize = std::numeric_limits<std::size_t>::max();

/// How far peers can reach into a call's buffers. Each level allows all that those before it do.
enum class BufferKind {
  plain,
  registered_in_place,
  registered,  ///< The buffers are registered, and the output is apart from the input.
};

/// One row of a dispatch table. The first row that admits a call decides it.
struct Rule {
  int max_world;
  std::size_t max_bytes;
  Algorithm algorithm;
  int threads;
  int max_blocks;
  BufferKind needs = BufferKind::plain;
};

struct RuleTable {
  std::span<const Rule> rules;
  std::string_view origin;  ///< Where the thresholds come from.
};

/// How an operation's templates are instantiated. Parameters that it leaves out do not matter to
/// the kernel, so one kernel serves all their values.
struct Signature {
  std::string_view args_type = "CollectiveArgs";
  std::string_view pattern;  ///< A first template argument, if any.
  bool has_dtype = false;
  bool has_reduction = false;
  bool has_world = true;
};
inline constexpr Signature kReducing{.has_dtype = true, .has_reduction = true};

/// What a GEMM operation is made of.
struct Fusion {
  std::string_view prologue;
  std::string_view epilogue;
  Op collective;  ///< The collective that the unfused pair has.
};

struct Operation;
struct Plan;
struct Request;
struct Specialization;
struct Topology;

/// How one kind of operation is planned and compiled. The functions of the same names, in this file
/// and in plan.hpp, go through it.
struct Dispatcher {
  Plan (*plan)(const Operation& op, const Topology& topology, const Request& request);
  std::string (*explain)(const Operation& op, const Topology& topology, const Request& request);
  Specialization (*canonical)(Specialization specialization);
  DType (*result_dtype)(const Specialization& specialization);
  /// Checks what `validate` does not check for all kinds.
  void (*validate)(const Specialization& specialization);
  jit::KernelSpec (*kernel_spec)(const jit::Target& target, const Specialization& specialization);
  /// The options of `jitccl warm` that only this kind has.
  std::string (*warm_options)(const Specialization& specialization);
};

/// For collectives, which go by tables of rules.
extern const Dispatcher kByRules;

/// All that the tools and the runtime know about an operation.
struct Operation {
  Op id;
  std::string_view name;
  std::span<const DType> dtypes;
  std::span<const ReduceOp> reductions;
  /// For each stage count, the first method is the one that the stage count alone stands for.
  std::span<const AlgorithmRow> algorithms;
  RuleTable (*rules)(jit::Family family, Placement placement);
  Signature signature;
  const Fusion* fusion = nullptr;  ///< Only GEMMs have one, and they have no rules.
  const Dispatcher* dispatcher = &kByRules;

  /// Throws, with the valid values, if the operation has no such algorithm.
  [[nodiscard]] const AlgorithmRow& method(Algorithm algorithm) const;
};

std::span<const Operation* const> operations();
/// Those that are no GEMM, and the others.
std::span<const Operation* const> collectives();
std::span<const Operation* const> gemms();
const Operation& operation(Op id);
/// Accepts the usual spellings; throws with the valid values.
const Operation& parse_operation(std::string_view text);

struct GemmForm {
  WeightLayout layout = WeightLayout::nk;
  DType output = DType::bf16;
  Tiling tiling{};

  bool operator==(const GemmForm&) const = default;
};

/// What a kernel is compiled for, apart from its target.
struct Specialization {
  Op op = Op::all_reduce;
  Algorithm algorithm = Algorithm::two_stage;
  DType dtype = DType::bf16;
  ReduceOp reduce = ReduceOp::sum;
  int world = 1;
  GemmForm gemm{};

  bool operator==(const Specialization&) const = default;
};

/// The one specialisation that stands for all that share its kernel.
Specialization canonical(Specialization specialization);
/// That of its output.
DType result_dtype(const Specialization& specialization);
/// Throws Error{invalid_argument}, with the valid values, unless the operation has this kernel.
void validate(const Specialization& specialization);
jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization);
/// The `jitccl warm` command line that compiles just this kernel.
std::string warm_command(const jit::Target& target, const Specialization& specialization);

}  // namespace jitccl
