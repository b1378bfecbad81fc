// How a communicator gives its device memory back for a while. Graphs hold its addresses, so those
// stay reserved, and new memory is mapped behind them later.

#include <fmt/core.h>

#include "runtime/base/names.hpp"
#include "runtime/engine/engine.hpp"

namespace jitccl {

void Engine::refuse_call_while_suspended(bool has_peers) {
  if (has_peers) ++refused_while_suspended_;
  throw Error(ErrorCode::invalid_argument, "the communicator is suspended; call resume first");
}

Engine::Lock Engine::begin_change(std::string_view step) {
  check();
  Lock lock(mutex_);
  if (is_in_callback_) refuse_call_from_callback();
  group.while_idle(step, [&] { device->synchronize_all(); });
  check();
  return lock;
}

void Engine::unmap_own_memory() {
  sharing().unmap(workspace.region);
  for (const Region* region : scratch.regions(buffers)) sharing().unmap(*region);
}

void Engine::suspend() {
  if (multinode) throw Error(ErrorCode::unsupported, "suspend: the communicator spans nodes");
  if (workspace.transport != Transport::vmm) {
    throw Error(ErrorCode::unsupported,
                fmt::format("suspend: only the transport vmm can give memory back and keep its "
                            "addresses, but this communicator has {}. JITCCL_TRANSPORT sets it",
                            name(workspace.transport)));
  }
  const Lock lock = begin_change("suspend");
  watchdog_.suspend();
  sequencer.forget_blocks();
  is_suspended_ = true;
  group.together("give memory back", [&] { unmap_own_memory(); });
}

void Engine::resume() {
  const Lock lock = begin_change("resume");
  if (!is_suspended_) return;
  // A rank's next call must not pass for the one that it made too early, and its peers make now.
  const u64 refused = std::exchange(refused_while_suspended_, 0);
  for (const auto& answer : group.gather("resume", [&] { return bootstrap::encode(refused); })) {
    if (bootstrap::decode<u64>(answer) == refused) continue;
    group.fail({ErrorCode::mismatch,
                "resume: the ranks disagree on the calls that they made while suspended"});
  }
  try {
    remap_workspace(sharing(), workspace);
    for (const Region* region : scratch.regions(buffers)) {
      sharing().remap("resume", *region, buffers.use());
    }
  } catch (const Error&) {
    // All ranks throw together, perhaps for lack of memory, and may try again.
    unmap_own_memory();
    throw;
  }
  is_suspended_ = false;
  watchdog_.attach(device, sequencer.team(), workspace);
}

}  // namespace jitccl
