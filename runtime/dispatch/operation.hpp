#pragma once

#include <cstddef>
#include <cstdint>
#include <jitccl/gemm.hpp>
#include <jitccl/types.hpp>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/kernel_spec.hpp"
#include "runtime/dispatch/custom/code.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// What a kernel spreads over its threads, which decides how many blocks it can use.
enum class Work { message, slice, slice_of_a_peer, copy_per_rank };

/// How a kernel's input gets to the peers, or its result to them.
enum class Path {
  none,  ///< Only its own rank touches that buffer.
  mailbox,
  outbox,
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
  std::size_t outbox_rows;  ///< Those of all the launch's blocks.
  std::size_t staging;      ///< It is unlimited if nothing is staged.
};

// Each of these gives the most packs of a rank's part that one launch can take.
inline std::size_t a_row_each(const Room& room) { return room.mailbox_rows; }
inline std::size_t any_length(const Room& /*room*/) { return kUnlimited; }
inline std::size_t any_length_for_each_rank(const Room& room) { return kUnlimited / room.world; }

/// One algorithm of an operation, and the template that implements it.
struct AlgorithmRow {
  Algorithm algorithm;
  int stages;
  std::string_view function;  ///< Defined in collectives/<function>.cuh.
  Work work = Work::message;
  Path input = Path::mailbox;
  Path output = Path::none;
  std::size_t (*capacity)(const Room& room) = a_row_each;
  int max_blocks = kMaxBlocks;
  bool has_batch = false;  ///< Its module also holds the kernel for batches of sends and receives.
  bool has_long_pieces =
      false;  ///< Its pipeline is faster with fewer barriers than with less memory.
  Algorithm stand_in = algorithm;  ///< It takes the calls that do not fit this one's memory.
  bool has_short_form = false;     ///< Its module also holds the kernel <function>_short.

  [[nodiscard]] constexpr AlgorithmRow or_else(Algorithm other) const {
    AlgorithmRow row = *this;
    row.stand_in = other;
    return row;
  }
  [[nodiscard]] constexpr AlgorithmRow with_short_form() const {
    AlgorithmRow row = *this;
    row.has_short_form = true;
    return row;
  }

  /// The ranks among which it divides a message.
  [[nodiscard]] int owners(int world) const {
    return work == Work::slice_of_a_peer && world > 1 ? world - 1 : world;
  }
  [[nodiscard]] bool can_be_direct() const {
    return input >= Path::direct || output >= Path::direct;
  }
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
  /// One rank may apply the bias and the epilogue to what all ranks get.
  bool finishes_for_peers = false;
  /// Its module also holds the small kernels that serve other operations.
  bool has_helpers = false;
};

/// How files and commands describe a call: by its bytes and a grid, or by a product and a tiling.
enum class Kind { collective, gemm };
template <class Row>
using ByKind = EnumTable<Kind, 2, Row>;

struct Choice;
struct Operation;
struct Plan;
struct Request;
struct Specialization;
struct Topology;

/// How some operations are planned and compiled. The functions of the same names, in this file and
/// in plan.hpp, go through it.
struct Dispatcher {
  Kind kind;
  Plan (*plan)(const Operation& op, const Topology& topology, const Request& request);
  std::string (*explain)(const Operation& op, const Topology& topology, const Request& request);
  std::vector<Choice> (*candidates)(const Operation& op, const Topology& topology, bool fp8);
  Specialization (*canonical)(Specialization kernel);
  /// Checks what `validate` does not check for all operations.
  void (*validate)(const Specialization& kernel);
  jit::KernelSpec (*kernel_spec)(const jit::Target& target, const Specialization& kernel);
  /// The options of `jitccl warm` that pick the kernel.
  std::string (*warm_options)(const Specialization& kernel);
  /// A built-in activation, as the epilogue that its kernels take.
  const Epilogue& (*activation)(Activation activation);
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
  RuleTable (*rules)(const Topology& topology);
  Signature signature;
  const Dispatcher* dispatcher = &kByRules;

  [[nodiscard]] Kind kind() const { return dispatcher->kind; }
  [[nodiscard]] bool has(Algorithm algorithm) const;
  [[nodiscard]] std::vector<ReduceOp> reductions_of(DType dtype) const;
  /// Throws, with the valid values, if the operation has no such algorithm.
  [[nodiscard]] const AlgorithmRow& method(Algorithm algorithm) const;
};

/// The built-in operations, which leaves out Op::custom.
std::span<const Operation* const> operations();
std::vector<const Operation*> operations(Kind kind);
const Operation& operation(Op id);
/// Accepts the usual spellings of a built-in operation; throws with the valid values.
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
  custom::CodeRef code{};  ///< An epilogue, or for Op::custom the kernel's own text.

  bool operator==(const Specialization&) const = default;
};

inline Specialization barrier_specialization() { return {Op::barrier, Algorithm::push}; }

/// The one specialisation that stands for all that share its kernel.
Specialization canonical(Specialization kernel);
/// Throws Error{invalid_argument}, with the valid values, unless the operation has this kernel.
void validate(const Specialization& kernel);
jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& kernel);
/// The `jitccl warm` command line that compiles just this kernel.
std::string warm_command(const jit::Target& target, const Specialization& kernel);
/// The options of that command that all built-in operations have.
std::string warm_selectors(const Specialization& kernel);

}  // namespace jitccl
