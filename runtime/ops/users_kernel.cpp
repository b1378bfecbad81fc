#include "runtime/ops/users_kernel.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/dispatch/custom/binding.hpp"

namespace jitccl::custom {
namespace {

/// Blocks are whole waves on every family.
constexpr int kWidestWave = 64;
// Staging takes over a quarter of a workspace, in two windows of two banks.
static_assert(kMaxBlocks * kCountersPerBlock * sizeof(u64) <= kMinWorkspaceBytes / 16);

[[noreturn]] void refuse(const std::string& problem) {
  throw Error(ErrorCode::invalid_argument, "launch: " + problem);
}

CodeRef code_of(const CustomKernel& kernel) {
  CodeRef code = Access::code(kernel);
  if (!code) refuse("this kernel has no code");
  return code;
}

const Kernel& load(Engine& engine, const CodeRef& code, DType dtype) {
  if (engine.multinode) {
    throw Error(ErrorCode::unsupported,
                "launch: a kernel reaches only its own node; make a communicator for that");
  }
  return engine.kernels.get(
      {.op = Op::custom, .dtype = dtype, .world = engine.topology.world, .code = code});
}

Plan plan_launch(const Engine& engine, const Binding& binding, const LaunchOptions& options) {
  if (options.threads < 1 || options.threads > kMaxThreads || options.threads % kWidestWave != 0) {
    refuse(fmt::format("threads must be a multiple of {} up to {}, not {}", kWidestWave,
                       kMaxThreads, options.threads));
  }
  if (options.max_blocks.value_or(1) < 1) refuse("max_blocks must be at least 1");
  // Unless the caller says otherwise, a thread for each pack of the longest tensor.
  const std::size_t bytes = std::ranges::max(binding.extents, {}, &Extent::bytes).bytes;
  const std::size_t step = std::size_t{kPackBytes} * options.threads;
  const std::size_t wanted = options.max_blocks ? *options.max_blocks : (bytes + step - 1) / step;
  return {
      .threads = options.threads,
      .blocks = static_cast<int>(std::clamp<std::size_t>(wanted, 1, engine.topology.max_blocks))};
}

/// Fills in the windows of the Peers parameters, and returns a fingerprint of their places.
u64 find_peers(const Engine& engine, const Code& code, const Binding& binding, KernelArgs& args) {
  u64 places = 0;
  Window* next = args.peers;
  for (std::size_t index = 0; index < code.parameters.size(); ++index) {
    if (code.parameters[index].kind != Parameter::peers) continue;
    Window& window = *next++;
    const Extent& extent = binding.extents[index];
    if (extent.bytes == 0) continue;
    const RegisteredSlice place = engine.buffers.find(extent.data, extent.bytes);
    if (!place) {
      refuse_argument(code, index,
                      "must lie within a shared Buffer of this communicator, from allocate or "
                      "register_buffer, and start on a multiple of 16 bytes");
    }
    window = place.region->window(place.offset);
    places = fingerprint({places, place.buffer_id, place.offset});
  }
  return places;
}

Outputs written_by(jit::Family family, const Code& code, const Binding& binding, DType dtype) {
  Outputs all{};
  for (std::size_t index = 0; index < code.parameters.size(); ++index) {
    const auto kind = code.parameters[index].kind;
    if (kind != Parameter::output && kind != Parameter::peers) continue;
    const auto [data, bytes] = binding.extents.at(index);
    all.at(index) = poison_of(family, data, bytes, dtype);
  }
  return all;
}

/// What the kernel may write: its Output and Peers arguments.
Outputs outputs(const Engine& engine, const Call& call) {
  const CustomKernel& kernel = std::get<KernelArguments>(call.more).kernel;
  const CodeRef code = code_of(kernel);
  return written_by(engine.topology.family, *code,
                    Binding(*code, Access::arguments(kernel), call.dtype), call.dtype);
}

void enqueue_kernel(Engine& engine, const Call& call) {
  const auto& [kernel, options] = std::get<KernelArguments>(call.more);
  const DType dtype = call.dtype;
  Stream stream = call.stream;
  const CodeRef code = code_of(kernel);
  const Binding binding(*code, Access::arguments(kernel), dtype);
  const Plan plan = plan_launch(engine, binding, options);
  Channel& channel = engine.workspace.all;
  const std::size_t room = std::size_t{channel.sources.bank_packs} * kPackBytes;
  if (options.scratch_bytes > room) {
    refuse(
        fmt::format("scratch_bytes is {}, but the workspace has room for {}; "
                    "JITCCL_WORKSPACE_SIZE sets its size",
                    options.scratch_bytes, room));
  }
  KernelArgs args{.counters = channel.sinks,
                  .scratch = channel.sources,
                  .scratch_bytes = options.scratch_bytes,
                  .arguments = binding.slots};
  std::ranges::copy(written_by(engine.topology.family, *code, binding, dtype), args.poison);
  const u64 places = find_peers(engine, *code, binding, args);
  const Kernel& loaded = load(engine, code, dtype);
  engine.sequencer.fill_team_args(args.team, channel, loaded, plan,
                                  fingerprint({binding.shape, places, options.scratch_bytes}),
                                  stream);
  // PDL's occupancy is reckoned from the built-in kernels' small shared memory.
  args.team.uses_pdl = false;
  engine.sequencer.launch(loaded, plan.blocks, plan.threads, args, stream, binding.extents);
}

void refuse_without_code(Engine& /*engine*/, Op /*op*/, DType /*dtype*/,
                         const ReduceOptions& /*options*/) {
  refuse("to prepare a kernel of your own, pass its CustomKernel");
}

}  // namespace

void prepare_kernel(Engine& engine, const CustomKernel& kernel, DType dtype) {
  load(engine, code_of(kernel), dtype);
}

}  // namespace jitccl::custom

const jitccl::Implementation jitccl::ops::kUsersKernel{
    Implementation::all_ranks, no_facts,
    custom::outputs,           custom::enqueue_kernel,
    custom::enqueue_kernel,    custom::refuse_without_code};
