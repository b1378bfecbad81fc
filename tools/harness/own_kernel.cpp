#include "tools/harness/own_kernel.hpp"

namespace jitccl::harness {
namespace {

constexpr std::string_view kBetween = R"(
#include "arch/types.cuh"
namespace jitccl {
JITCCL_DEVICE void between(const CollectiveArgs& args) {
  Pack* const input = static_cast<Pack*>(const_cast<void*>(args.input));
  for (u32 i = block_index() * thread_count() + thread_index(); i < args.bytes / kPackBytes;
       i += block_count() * thread_count()) {
    Pack pack = load(input + i);
    pack.word[0] |= load(static_cast<const Pack*>(args.output) + i).word[0] & args.root;
    store(input + i, pack);
  }
}
})";
constexpr int kBetweenThreads = 256;

}  // namespace

Function load_own_kernel(Rank& rank, std::string_view source, const std::string& name,
                         const std::string& args_type, int max_threads) {
  jit::Config config = rank.engine.settings.jit;
  config.cuda_version = rank.engine.device->info().cuda_version;
  config.templates[name + ".cuh"] = source;
  const jit::KernelSpec spec{.target = rank.engine.device->info().target,
                             .name = name + "_kernel",
                             .header = name + ".cuh",
                             .function = "jitccl::" + name,
                             .args_type = "jitccl::" + args_type,
                             .max_threads = max_threads};
  Function function;
  rank.engine.group.while_idle("load " + name, [&] {
    function = rank.engine.device->load(jit::Jit(config).get(spec).image, {&spec.name, 1}).front();
  });
  return function;
}

KernelBetween::KernelBetween(Rank& rank)
    : rank_(rank),
      kernel_(load_own_kernel(rank, kBetween, "between", "CollectiveArgs", kBetweenThreads)) {}

void KernelBetween::enqueue(const Batch& batch, std::size_t call) const {
  const Workload& work = batch.work(call);
  CollectiveArgs args{};
  if (!work.inputs.empty() && !work.outputs.empty()) {
    args.input = batch.inputs(call)[0];
    args.output = batch.outputs(call)[0];
    args.bytes = static_cast<u32>(
        std::min<std::size_t>({work.inputs[0].bytes, work.outputs[0].bytes, kMaxLaunchBytes}));
  }
  const int wanted = static_cast<int>(args.bytes / kPackBytes / kBetweenThreads);
  const int most = 4 * rank_.engine.device->info().usable_multiprocessors;
  rank_.engine.device->launch({.function = kernel_.get(),
                               .blocks = std::clamp(wanted, 1, most),
                               .threads = kBetweenThreads,
                               .args = std::as_bytes(std::span(&args, 1)),
                               .stream = rank_.stream,
                               .may_start_early = false});
}

}  // namespace jitccl::harness
