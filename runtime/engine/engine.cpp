#include "runtime/engine/engine.hpp"

#include <fmt/core.h>

#include "runtime/base/deadline.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/names.hpp"
#include "runtime/engine/barrier.hpp"

namespace jitccl {
namespace {

/// Runs `make` on every rank, and throws on all if it fails on one.
template <class Make>
auto made_together(bootstrap::Group& group, std::string_view step, Make make) {
  decltype(make()) made;
  group.together(step, [&] { made = make(); }, group.timeout() + kSlowStart);
  return made;
}

/// Threads on one GPU share plain allocations. On separate GPUs that would need peer access for the
/// whole context, after which freeing memory waits for the peers' kernels too. So there, and
/// between processes, the back end knows which is better.
std::vector<Transport> transports_to_try(const Settings& settings, const Topology& topology,
                                         const DeviceInfo& device) {
  if (settings.transport != Transport::automatic) return {settings.transport};
  const bool is_apart = topology.ranks_in_process < topology.world ||
                        (topology.placement == Placement::separate && topology.world > 1);
  if (device.prefers_vmm && is_apart) {
    return {Transport::vmm, Transport::ipc};
  }
  return {Transport::ipc, Transport::vmm};
}

/// Collective: the kernel that proves the links between GPUs, if there are any and it can be had.
Function load_probe(bootstrap::Group& group, Device& device, const Settings& settings,
                    const Topology& topology) {
  if (!topology.has_links) return nullptr;
  KernelTable kernels(group, device, settings, nullptr);
  const Kernel* const barrier = kernels.get_if_available(barrier_specialization());
  return barrier != nullptr ? barrier->copy_words : nullptr;
}

}  // namespace

Engine::Engine(const bootstrap::Membership& membership, Settings chosen, const OpenDevice& open)
    : settings(std::move(chosen)),
      group(membership, settings.timeout),
      watchdog_(group),
      device(made_together(group, "open the device", open)),
      tenancy_(group, device->info()),
      topology(agree_on_topology(group, device->info(), settings, tenancy_)),
      heap_(
          settings.transport == Transport::nvshmem
              ? std::make_unique<SymmetricHeap>(group, device, settings, topology.ranks_in_process)
              : nullptr),
      workspace(make_workspace({group, device, {}, heap_.get()}, settings.workspace_bytes,
                               topology.max_blocks,
                               transports_to_try(settings, topology, device->info()),
                               load_probe(group, *device, settings, topology))),
      buffers(sharing(), settings.has_uncached_buffers ? MemoryUse::signals : MemoryUse::data),
      graph_buffers(sharing()),
      timeline(settings.trace ? std::make_unique<Timeline>(group, *device, buffers) : nullptr),
      kernels(group, *device, settings, timeline.get()),
      sequencer(group, *device, workspace,
                made_together(group, "set-up",
                              [&] { return device->allocate_host(sizeof(Sequencer::HostMemory)); }),
                topology, timeline ? timeline->memory(group.rank()) : nullptr) {
  topology.mailbox_rows = workspace.all.mailbox_rows();
  prepare_to_wait(*this);
  log(LogLevel::info,
      fmt::format("rank {} of {} is on {} ({}), over {}", group.rank(), group.world(),
                  device->info().name, device->info().target.name(), name(workspace.transport)));
  watchdog_.attach(device, sequencer.team(), workspace);
}

void Engine::call_back(const ChunkWork& work, const Chunk& chunk) {
  is_in_callback_ = true;
  try {
    work(chunk);
  } catch (...) {
    is_in_callback_ = false;
    throw;
  }
  is_in_callback_ = false;
}

void Engine::refuse_call_from_callback() {
  throw Error(ErrorCode::invalid_argument,
              "of its own communicator, an overlap's callback may call only gemm, copy and check");
}

void Engine::refuse_call_from_child() {
  throw Error(ErrorCode::invalid_argument,
              "the communicator belongs to the process that made it, not to a forked child");
}

void Engine::abort() {
  if (is_in_forked_child()) refuse_call_from_child();
  if (is_closed_) is_abandoned_ = true;
  if (group.failure() == nullptr) {
    group.collect();
    const int name = group.name_of(group.rank());
    group.record({ErrorCode::aborted, fmt::format("rank {} aborted the communicator", name), name});
  }
  watchdog_.stop_kernels();
}

}  // namespace jitccl
