#include "runtime/engine.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "jit/text.hpp"
#include "runtime/deadline.hpp"
#include "runtime/gemm/tilings.hpp"
#include "runtime/log.hpp"
#include "runtime/ops/names.hpp"
#include "runtime/tuning/agreement.hpp"

namespace jitccl {
namespace {

/// How long a rank that is done waits for the others, so that all can free in the proper order.
constexpr std::chrono::milliseconds kFarewell{1000};

struct Introduction {
  jit::Family family;
  std::array<char, 16> uuid;
  int multiprocessors;
  int usable_multiprocessors;
  int max_blocks;
  Transport transport;
  std::size_t workspace_bytes;
  pid_t process;
  std::size_t shared_bytes;
  bool trace;
};

/// Runs `make` on every rank, and throws on all if it fails on one.
template <class Make>
auto made_together(bootstrap::Group& group, std::string_view step, Make make) {
  decltype(make()) made;
  group.together(step, [&] { made = make(); }, group.timeout() + kSlowStart);
  return made;
}

void check_alike(const Introduction& mine, const Introduction& theirs, int rank, int peer) {
  const auto require_same = [&](std::string_view what, auto own, auto other) {
    if (own == other) return;
    throw Error(ErrorCode::mismatch,
                fmt::format("the ranks need the same {}, but rank {} has {} and rank {} has {}",
                            what, rank, own, peer, other),
                peer);
  };
  require_same("GPU family", name(mine.family), name(theirs.family));
  require_same("transport", name(mine.transport), name(theirs.transport));
  require_same("trace option", mine.trace, theirs.trace);
  require_same("workspace size", mine.workspace_bytes, theirs.workspace_bytes);
}

Topology agree_on_topology(bootstrap::Group& group, const DeviceInfo& device,
                           const Settings& settings) {
  const Introduction mine{device.target.family,
                          device.uuid,
                          device.multiprocessors,
                          device.usable_multiprocessors,
                          settings.max_blocks,
                          settings.transport,
                          settings.workspace_bytes,
                          ::getpid(),
                          gemm::shared_limit(device.target),
                          settings.trace};
  std::vector<Introduction> all;
  for (const auto& message : group.gather("set-up", [&] { return bootstrap::encode(mine); })) {
    all.push_back(bootstrap::decode<Introduction>(message));
  }

  Topology topology{.family = mine.family, .world = group.world(), .max_blocks = kMaxBlocks};
  topology.shared_bytes = std::ranges::min(all, {}, &Introduction::shared_bytes).shared_bytes;
  topology.ranks_in_process =
      static_cast<int>(std::ranges::count(all, mine.process, &Introduction::process));
  for (int peer = 0; peer < group.world(); ++peer) {
    const Introduction& theirs = all[peer];
    check_alike(mine, theirs, group.name_of(group.rank()), group.name_of(peer));
    // Blocks that wait for each other must all be resident, whatever the other ranks launch.
    const auto sharers =
        static_cast<int>(std::ranges::count(all, theirs.uuid, &Introduction::uuid));
    const int share = std::max(theirs.multiprocessors / sharers, 1);
    topology.max_blocks =
        std::min({topology.max_blocks, share, theirs.usable_multiprocessors, theirs.max_blocks});
    if (sharers > 1) topology.placement = Placement::shared;
    if (theirs.usable_multiprocessors > share) topology.contended = true;
  }
  tuning::agree_on_rules(group, settings.tuning, device.name, topology);
  return topology;
}

/// Threads share plain allocations. Between processes the back end knows which is better.
std::vector<Transport> transports_to_try(const Settings& settings, const Topology& topology,
                                         const DeviceInfo& device) {
  if (settings.transport != Transport::automatic) return {settings.transport};
  if (device.prefers_vmm && topology.ranks_in_process < topology.world) {
    return {Transport::vmm, Transport::ipc};
  }
  return {Transport::ipc, Transport::vmm};
}

}  // namespace

Settings settings_for(const Options& options) {
  Settings settings = read_settings();
  settings.device = options.device.value_or(settings.device);
  settings.transport = options.transport.value_or(settings.transport);
  settings.workspace_bytes = options.workspace_bytes.value_or(settings.workspace_bytes);
  settings.timeout = options.timeout.value_or(settings.timeout);
  settings.max_blocks = options.max_blocks.value_or(settings.max_blocks);
  settings.node = options.node.value_or(settings.node);
  settings.trace = options.trace;
  if (options.tuning_file) settings.tuning = parse_tuning_file(*options.tuning_file, "tuning_file");
  check_settings(settings);
  if (settings.log_level) log_to_stderr_unless_handled(*settings.log_level);
  return settings;
}

void count_refused_call(Communicator& comm, Op op, int to, int from) {
  if (op == Op::send_recv) {
    try {
      comm.send_recv(nullptr, to, nullptr, from, 1, DType::u8, nullptr);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it was made to be refused.
    }
  } else if (op != Op::gemm) {
    static_cast<void>(EngineAccess::of(comm).begin_collective());
  }
}

Engine::Engine(const bootstrap::Membership& membership, const Settings& settings,
               const OpenDevice& open)
    : group(membership, settings.timeout),
      device(made_together(group, "open the device", open)),
      topology(agree_on_topology(group, device->info(), settings)),
      heap(settings.transport == Transport::nvshmem
               ? std::make_unique<SymmetricHeap>(group, device, settings, topology.ranks_in_process)
               : nullptr),
      workspace(make_workspace({group, device, {}, heap.get()}, settings.workspace_bytes,
                               topology.max_blocks,
                               transports_to_try(settings, topology, device->info()))),
      buffers({group, device, workspace.transport, heap.get()}),
      timeline(settings.trace ? std::make_unique<Timeline>(group, *device, buffers) : nullptr),
      kernels(group, *device, settings, timeline.get()),
      sequencer(group, *device, workspace,
                made_together(group, "set-up", [&] { return device->allocate_host(sizeof(u64)); }),
                topology, timeline ? timeline->memory(group.rank()) : nullptr) {
  log(LogLevel::info,
      fmt::format("rank {} of {} is on {} ({}), over {}", group.rank(), group.world(),
                  device->info().name, device->info().target.name(), name(workspace.transport)));
}

Engine::~Engine() {
  route.reset();
  const auto unmap = [&] {
    device->synchronize_all();
    buffers.unmap_peers();
    workspace.region.unmap_peers(group.rank());
  };
  const auto release = [&] {
    scratch = {};
    timeline.reset();
    buffers.clear();
    kernels.clear();
    sequencer.release();
    workspace = {};
  };
  try {
    group.together("destroy", [] {}, std::min(kFarewell, group.timeout()));
    group.together("unmap", unmap);
    group.together("free", release);
    if (heap) heap->leave();
  } catch (const std::exception&) {
    try {
      unmap();
      abandon_exports();
    } catch (const std::exception& error) {
      log(LogLevel::info, error.what());
    }
  }
}

void Engine::refuse_call_from_callback() {
  throw Error(ErrorCode::invalid_argument,
              "of its own communicator, an overlap's callback may call only gemm, copy and check");
}

void Engine::abandon_exports() {
  // Threads and VMM mappings share ownership, but freeing what another process has open by IPC
  // handle is undefined. So that memory stays until this process ends.
  if (workspace.transport != Transport::ipc || topology.ranks_in_process == topology.world) return;
  // A rank leaves only once it has unmapped.
  if (group.leave(kFarewell)) return;

  log(LogLevel::info, "a peer may still map this rank's memory, so it is not freed");
  std::vector<Memory> memory = buffers.own_memory();
  memory.push_back(workspace.region.on[group.rank()]);
  static std::mutex mutex;
  static auto& abandoned = *new std::vector<std::vector<Memory>>;
  const std::scoped_lock lock(mutex);
  abandoned.push_back(std::move(memory));
}

Counters Engine::counters() {
  const std::scoped_lock lock(mutex_);
  return route->counters();
}

}  // namespace jitccl
