#include "runtime/dispatch/operation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <functional>
#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/registry.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

constexpr std::array kOperations{
    &kAllReduce,         &kAllGather,    &kReduceScatter,    &kAllToAll, &kBroadcast,
    &kSendRecv,          &kBarrier,      &kAllReduceRmsNorm, &kGemm,     &kAllGatherGemm,
    &kGemmReduceScatter, &kGemmAllToAll, &kGemmAllReduce};

template <class Range, class Name>
[[noreturn]] void refuse(const std::string& problem, const Range& valid, Name name_of) {
  std::string names;
  for (const auto& value : valid) {
    names += fmt::format("{}{}", names.empty() ? "" : ", ", name_of(value));
  }
  throw Error(ErrorCode::invalid_argument, fmt::format("{}. Valid values: {}", problem, names));
}

template <class Enum>
void require_among(const Operation& op, Enum value, std::span<const Enum> valid) {
  if (valid.empty() || std::ranges::find(valid, value) != valid.end()) return;
  refuse(fmt::format("{} does not take {}", op.name, name(value)), valid,
         [](Enum other) { return name(other); });
}

std::string capitalized(std::string_view word) {
  return fmt::format("{:c}{}", std::toupper(word.front()), word.substr(1));
}

}  // namespace

const Method& Operation::method(Algorithm algorithm) const {
  const auto found = std::ranges::find(methods, algorithm, &Method::algorithm);
  if (found != methods.end()) return *found;
  refuse(fmt::format("{} has no algorithm {}", name, jitccl::name(algorithm)), methods,
         [](const Method& other) { return jitccl::name(other.algorithm); });
}

std::span<const Operation* const> operations() { return kOperations; }

std::span<const Operation* const> collectives() {
  return operations().first(static_cast<std::size_t>(Op::gemm));
}

const Operation& operation(Op id) {
  const auto* const found = std::ranges::find(kOperations, id, &Operation::id);
  if (found != kOperations.end()) return **found;
  refuse(fmt::format("{} is no operation", static_cast<int>(id)), kOperations,
         std::mem_fn(&Operation::name));
}

const Operation& parse_operation(std::string_view text) {
  for (const Operation* op : kOperations) {
    if (text::fold(op->name) == text::fold(text)) return *op;
  }
  refuse(fmt::format("unknown operation '{:.80}'", text), kOperations,
         std::mem_fn(&Operation::name));
}

Specialization canonical(Specialization specialization) {
  constexpr Specialization kUsual;
  const Operation& op = operation(specialization.op);
  if (op.fusion != nullptr) return gemm::canonical(specialization);
  if (!op.signature.has_dtype) specialization.dtype = kUsual.dtype;
  if (op.reductions.empty()) specialization.reduce = kUsual.reduce;
  if (!op.signature.has_world) specialization.world = 2;
  return specialization;
}

DType result_dtype(const Specialization& specialization) {
  return operation(specialization.op).fusion != nullptr
             ? gemm::canonical(specialization).gemm.output
             : specialization.dtype;
}

void validate(const Specialization& specialization) {
  const Operation& op = operation(specialization.op);
  static_cast<void>(op.method(specialization.algorithm));
  require_among(op, specialization.dtype, op.dtypes);
  require_among(op, specialization.reduce, op.reductions);
  if (specialization.world < 1 || specialization.world > kMaxRanks) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} does not take {} ranks. Valid values: 1 to {}", op.name,
                            specialization.world, kMaxRanks));
  }
  if (op.fusion != nullptr) gemm::validate(specialization);
}

jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization) {
  const auto& [id, algorithm, dtype, reduce, world, form] = specialization;
  const Operation& op = operation(id);
  if (op.fusion != nullptr) return gemm::kernel_spec(target, specialization);
  const Method& method = op.method(algorithm);
  const Signature& signature = op.signature;
  jit::KernelSpec spec{
      .target = target,
      .op = std::string(op.name),
      .title = fmt::format("{}, {} ({}-stage)", op.name, name(algorithm), method.stages),
      .name = fmt::format("{}_{}", op.name, name(algorithm)),
      .header = fmt::format("collectives/{}.cuh", method.function),
      .function = fmt::format("jitccl::{}", method.function),
      .args_type = fmt::format("jitccl::{}", signature.args_type),
      .max_threads = kMaxThreads,
      // Half a multiprocessor a block leaves room for a second communicator, or the next call.
      .min_blocks = 2,
  };
  const auto add = [&](std::string_view title, std::string_view suffix,
                       const std::string& argument) {
    spec.title += title;
    spec.name += suffix;
    spec.template_arguments.push_back(argument);
  };
  if (!signature.pattern.empty()) add("", "", fmt::format("jitccl::{}", signature.pattern));
  if (signature.has_dtype) {
    add(fmt::format(": {}", name(dtype)), fmt::format("_{}", name(dtype)),
        fmt::format("jitccl::{}", name(dtype)));
  }
  if (signature.has_reduction) {
    add(fmt::format(" {}", name(reduce)), fmt::format("_{}", name(reduce)),
        "jitccl::" + capitalized(name(reduce)));
  }
  if (signature.has_world) {
    add(fmt::format(", {} rank{}", world, world == 1 ? "" : "s"), fmt::format("_w{}", world),
        fmt::format("/*World=*/{}", world));
  }
  return spec;
}

std::string warm_command(const jit::Target& target, const Specialization& specialization) {
  const auto& [id, algorithm, dtype, reduce, world, form] = specialization;
  const Operation& op = operation(id);
  std::string line = fmt::format("jitccl warm --arch {} --op {}", target.name(), op.name);
  // A rank loads all the kernels that send at once.
  if (id != Op::send_recv) line += fmt::format(" --algo {}", name(algorithm));
  if (op.signature.has_dtype) line += fmt::format(" --dtype {}", name(dtype));
  if (op.signature.has_reduction) line += fmt::format(" --reduce {}", name(reduce));
  if (op.signature.has_world) line += fmt::format(" --world {}", world);
  return op.fusion != nullptr ? line + gemm::warm_options(specialization) : line;
}

}  // namespace jitccl
