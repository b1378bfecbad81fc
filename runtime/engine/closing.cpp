// How a rank ends its part in a communicator. Ranks may close at any time, so they follow each
// other on the status board, where no message can be mistaken for a step of a peer that goes on.

#include <fmt/core.h>

#include <thread>

#include "runtime/base/log.hpp"
#include "runtime/engine/engine.hpp"

namespace jitccl {
namespace {

using bootstrap::StatusBoard;
using std::chrono::milliseconds;

/// How long a rank that is done waits for the others, so that all can free in the proper order.
constexpr milliseconds kFarewell{1000};
/// Once they have all come, how long each waits for the others to unmap, and then to free.
constexpr milliseconds kFreeingTime{10'000};
/// On top of the deadline, for a late peer whose kernels may still write to this rank.
constexpr std::chrono::minutes kStragglerAllowance{10};

/// Returns false if the time runs out or the wait is interrupted.
bool await_peers(const StatusBoard& board, std::uint32_t flags, milliseconds patience,
                 const std::atomic<bool>& is_abandoned = false) {
  const Deadline deadline(patience);
  for (std::chrono::microseconds pause{50}; !board.have_peers_reached(flags);
       pause = std::min<std::chrono::microseconds>(2 * pause, milliseconds(5))) {
    if (deadline.passed() || deadline.is_interrupted() || is_abandoned) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

/// Holds `memory` on a thread of its own, until the peers have unmapped it or have ended.
void free_later(const StatusBoard& board, std::shared_ptr<Device> device,
                std::vector<Memory> memory) {
  std::thread([board, device = std::move(device), memory = std::move(memory)]() mutable {
    while (!board.have_peers_reached(StatusBoard::unmapped))
      std::this_thread::sleep_for(kPollInterval);
    std::shared_ptr<void> relaxed;
    attempt([&] { relaxed = device->ignore_captures(); });
    memory.clear();
  }).detach();
}

}  // namespace

Engine::~Engine() { close(false); }

std::optional<Error> Engine::close(bool collects) noexcept {
  if (is_closed_.exchange(true)) return {};
  group.start_closing();
  attempt([&] { multinode.reset(); });
  // The wait for the device takes in the kernels of peers that share it, which may be waiting for a
  // call that this rank will never make. So they are told first.
  const auto blocks = sequencer.launched_blocks();
  if (!blocks || !topology.shares_context() || !watchdog_.await_blocks(*blocks, kFarewell)) {
    attempt([&] { device->synchronize_all(); });
  }
  group.board().raise(StatusBoard::quiet);

  std::optional<Error> uncollected;
  attempt([&] {
    if (!collects) {
      watchdog_.report();
      return;
    }
    trade_failures(*sequencer.team().host, group);
    if (group.failure() != nullptr && !group.is_collected()) uncollected = *group.failure();
  });
  group.collect();  // What goes wrong from here on spoils no result.
  watchdog_.detach();
  attempt([&] { free_all(); });
  return uncollected;
}

void Engine::free_all() {
  const StatusBoard& board = group.board();
  const bool has_failed = group.failure() != nullptr;
  // A peer that was left in the midst of a call goes on writing once it runs again.
  const bool is_safe =
      !has_failed ||
      await_peers(board, StatusBoard::quiet, group.timeout() + kStragglerAllowance, is_abandoned_);
  if (!is_safe) {
    log(LogLevel::warning,
        "closing before a late peer has ended its kernels; they may still write "
        "to this rank's registered buffers");
  }
  // Freeing waits for running kernels, so ranks that close together keep in step.
  const bool is_together = await_peers(board, StatusBoard::closing | StatusBoard::quiet,
                                       std::min(kFarewell, group.timeout()));
  attempt([&] { device->synchronize_all(); });
  const milliseconds patience = is_together ? kFreeingTime : milliseconds(0);
  buffers.unmap_peers();
  graph_buffers.clear();
  workspace.region.unmap_peers(group.rank());
  board.raise(StatusBoard::unmapped);

  // Threads and VMM mappings share ownership, but freeing what another process has open by IPC
  // handle is undefined.
  const bool is_exported =
      workspace.transport == Transport::ipc && topology.ranks_in_process < topology.world;
  if (!await_peers(board, StatusBoard::unmapped, patience) && (is_exported || !is_safe)) {
    std::vector<Memory> memory = buffers.own_memory();
    memory.push_back(workspace.region.on[group.rank()]);
    free_later(board, device, std::move(memory));
  }
  scratch = {};
  timeline.reset();
  buffers.clear();
  kernels.clear();
  sequencer.release();
  workspace = {};
  board.raise(StatusBoard::freed);
  if (await_peers(board, StatusBoard::freed, patience) && heap_ && !has_failed) {
    group.together("close", [] {}, kFarewell);  // A peer that closed alone has ended by now.
    heap_->leave();
  }
}

}  // namespace jitccl
