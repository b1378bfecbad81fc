#include "runtime/dispatch/operation.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <jitccl/error.hpp>
#include <vector>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/registry.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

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

}  // namespace

bool Operation::has(Algorithm algorithm) const {
  return std::ranges::count(algorithms, algorithm, &AlgorithmRow::algorithm) != 0;
}

std::vector<ReduceOp> Operation::reductions_of(DType dtype) const {
  std::vector<ReduceOp> valid(reductions.begin(), reductions.end());
  std::erase_if(valid, [&](ReduceOp reduce) { return !is_defined(reduce, dtype); });
  return valid;
}

const AlgorithmRow& Operation::method(Algorithm algorithm) const {
  const auto found = std::ranges::find(algorithms, algorithm, &AlgorithmRow::algorithm);
  if (found != algorithms.end()) return *found;
  refuse(fmt::format("{} has no algorithm {}", name, jitccl::name(algorithm)), algorithms,
         [](const AlgorithmRow& other) { return jitccl::name(other.algorithm); });
}

std::span<const Operation* const> operations() { return kOperations; }

std::vector<const Operation*> operations(Kind kind) {
  std::vector<const Operation*> chosen(kOperations.begin(), kOperations.end());
  std::erase_if(chosen, [&](const Operation* op) { return op->kind() != kind; });
  return chosen;
}

const Operation& operation(Op id) {
  if (id == kUsersKernel.id) return kUsersKernel;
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

Specialization canonical(Specialization kernel) {
  const Dispatcher& dispatcher = *operation(kernel.op).dispatcher;
  return dispatcher.canonical(std::move(kernel));
}

jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& kernel) {
  return operation(kernel.op).dispatcher->kernel_spec(target, kernel);
}

void validate(const Specialization& kernel) {
  const Operation& op = operation(kernel.op);
  if (!op.algorithms.empty()) static_cast<void>(op.method(kernel.algorithm));
  require_among(op, kernel.dtype, op.dtypes);
  require_among(op, kernel.reduce, op.reductions);
  if (!op.reductions.empty() && !is_defined(kernel.reduce, kernel.dtype)) {
    refuse(
        fmt::format("{} of {} does not take {}", op.name, name(kernel.dtype), name(kernel.reduce)),
        op.reductions_of(kernel.dtype), [](ReduceOp other) { return name(other); });
  }
  if (kernel.world < 1 || kernel.world > kMaxRanks) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} does not take {} ranks. Valid values: 1 to {}", op.name,
                            kernel.world, kMaxRanks));
  }
  op.dispatcher->validate(kernel);
}

std::string warm_command(const jit::Target& target, const Specialization& kernel) {
  return fmt::format("jitccl warm --arch {}{}", target.name(),
                     operation(kernel.op).dispatcher->warm_options(kernel));
}

std::string warm_selectors(const Specialization& kernel) {
  const Operation& op = operation(kernel.op);
  std::string line = fmt::format(" --op {}", op.name);
  // A rank loads all the kernels that send at once.
  if (op.id != Op::send_recv) line += fmt::format(" --algo {}", name(kernel.algorithm));
  if (op.signature.has_dtype) line += fmt::format(" --dtype {}", name(kernel.dtype));
  if (op.signature.has_reduction) line += fmt::format(" --reduce {}", name(kernel.reduce));
  if (op.signature.has_world) line += fmt::format(" --world {}", kernel.world);
  return line;
}

}  // namespace jitccl
