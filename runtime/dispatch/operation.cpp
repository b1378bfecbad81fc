#include "runtime/dispatch/operation.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <jitccl/error.hpp>
#include <vector>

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
  std::vector<std::string_view> names(valid.size());
  std::ranges::transform(valid, names.begin(), name_of);
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}. Valid values: {}", problem, fmt::join(names, ", ")));
}

template <class Enum>
void require_among(const Operation& op, Enum value, std::span<const Enum> valid) {
  if (valid.empty() || std::ranges::find(valid, value) != valid.end()) return;
  refuse(fmt::format("{} does not take {}", op.name, name(value)), valid,
         [](Enum other) { return name(other); });
}

std::vector<const Operation*> those_that(bool multiply) {
  std::vector<const Operation*> chosen(kOperations.begin(), kOperations.end());
  std::erase_if(chosen, [&](const Operation* op) { return (op->fusion != nullptr) != multiply; });
  return chosen;
}

}  // namespace

const AlgorithmRow& Operation::method(Algorithm algorithm) const {
  const auto found = std::ranges::find(algorithms, algorithm, &AlgorithmRow::algorithm);
  if (found != algorithms.end()) return *found;
  refuse(fmt::format("{} has no algorithm {}", name, jitccl::name(algorithm)), algorithms,
         [](const AlgorithmRow& other) { return jitccl::name(other.algorithm); });
}

std::span<const Operation* const> operations() { return kOperations; }

std::span<const Operation* const> collectives() {
  static const auto kChosen = those_that(false);
  return kChosen;
}

std::span<const Operation* const> gemms() {
  static const auto kChosen = those_that(true);
  return kChosen;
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
  return operation(specialization.op).dispatcher->canonical(specialization);
}

DType result_dtype(const Specialization& specialization) {
  return operation(specialization.op).dispatcher->result_dtype(specialization);
}

jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization) {
  return operation(specialization.op).dispatcher->kernel_spec(target, specialization);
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
  op.dispatcher->validate(specialization);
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
  return line + op.dispatcher->warm_options(specialization);
}

}  // namespace jitccl
