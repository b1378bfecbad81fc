#include "runtime/kernel_table.hpp"

#include <fmt/core.h>

#include "runtime/log.hpp"
#include "runtime/ops/warm_list.hpp"

namespace jitccl {
namespace {

/// A rank that has said it is compiling gets this long, on top of the usual deadline.
constexpr std::chrono::minutes kCompileAllowance{15};

}  // namespace

const Kernel& KernelTable::load(const Specialization& specialization) {
  validate(specialization);
  const jit::KernelSpec spec = kernel_spec(device_.info().target, specialization);
  // Loading waits for running kernels. Once all ranks are here, those can all end; and none starts
  // another before the step below is over.
  agree_on(spec);
  Kernel kernel{.specialization = specialization, .id = cache::digest({spec.name}).low};
  const auto compile_and_load = [&] {
    const std::array<std::string, 2> entry_points{spec.name, "jitccl_gate"};
    const auto functions = device_.load(fetch(spec, specialization).image, entry_points);
    kernel.entry = functions[0];
    kernel.gate = functions[1];
  };
  group_.together("load " + spec.name, compile_and_load, group_.timeout() + kCompileAllowance);
  return kernels_.emplace_back(std::move(kernel));
}

void KernelTable::agree_on(const jit::KernelSpec& spec) {
  const auto wishes =
      group_.gather("first use of a kernel", [&] { return bootstrap::Message{spec.name}; });
  for (int peer = 0; peer < group_.world(); ++peer) {
    if (wishes[peer].bytes == spec.name) continue;
    group_.fail({ErrorCode::mismatch,
                 fmt::format("{}: rank {} needs {}, but rank {} needs {}. Check that every rank "
                             "makes the same calls in the same order.",
                             spec.op, group_.rank(), spec.name, peer, wishes[peer].bytes),
                 peer});
  }
}

jit::Binary KernelTable::fetch(const jit::KernelSpec& spec, const Specialization& specialization) {
  if (record_) append_to_warm_list(*record_, {spec.target, specialization});
  try {
    jit::Binary binary = jit_.get(spec);
    log(LogLevel::info, fmt::format("{} {} for {}", binary.compiled ? "compiled" : "found",
                                    spec.name, spec.target.name()));
    return binary;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cache_miss) throw;
    throw Error(error.code(), fmt::format("{}\nFill the cache with: {}", error.what(),
                                          warm_command(spec.target, specialization)));
  }
}

Counters KernelTable::counters() {
  const cache::Counters store = jit_.store().counters();
  return {jit_.compiles(), store.hits, store.damaged, store.failed_stores};
}

}  // namespace jitccl
