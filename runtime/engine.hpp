#pragma once

#include <jitccl/communicator.hpp>
#include <mutex>

#include "runtime/memory/scratch.hpp"
#include "runtime/route.hpp"
#include "runtime/sequencer.hpp"

namespace jitccl {

/// The environment's settings, overridden by what `options` sets.
Settings settings_for(const Options& options);

/// All that one rank of a communicator owns. Operations are functions over it.
class Engine {
 public:
  using OpenDevice = std::function<std::shared_ptr<Device>()>;

  /// Collective. `open` runs once the ranks have met, so that all learn if it fails on one.
  Engine(const bootstrap::Membership& membership, const Settings& settings, const OpenDevice& open);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  using Lock = std::unique_lock<std::recursive_mutex>;
  /// Starts a call that an overlap's callback may make: keeps other threads out, and throws if the
  /// communicator has failed.
  [[nodiscard]] Lock begin_local() {
    Lock lock(mutex_);
    route->check();
    return lock;
  }
  /// Starts any other call.
  [[nodiscard]] Lock begin() {
    Lock lock = begin_local();
    if (is_in_callback) refuse_call_from_callback();
    return lock;
  }
  [[nodiscard]] Lock begin_collective() {
    Lock lock = begin();
    // Even a call that will be refused counts. Otherwise this rank's next call could pass for the
    // one that its peers did make.
    ++workspace.all.position;
    ++collective_calls;
    return lock;
  }

  /// For communication that runs beside the caller's stream.
  Queue& side_queue() {
    if (!side_queue_) side_queue_ = device->make_urgent_queue();
    return *side_queue_;
  }
  /// Collective: its stream, once the device is idle. Nothing else orders it after a graph's
  /// replay.
  Stream stream_after_all() {
    group.while_idle("prepare", [&] { device->synchronize_all(); });
    return side_queue().stream();
  }

  [[nodiscard]] Counters counters();

  bootstrap::Group group;
  std::shared_ptr<Device> device;
  Topology topology;
  std::unique_ptr<SymmetricHeap> heap;  ///< For Transport::nvshmem.
  Workspace workspace;
  BufferTable buffers;
  Scratch scratch;
  std::unique_ptr<Timeline> timeline;  ///< Null unless the communicator traces.
  KernelTable kernels;
  Sequencer sequencer;
  std::unique_ptr<Route> route = std::make_unique<Route>(*this);
  u64 collective_calls = 0;
  int block_budget = kMaxBlocks;  ///< Of a collective; lower while it runs beside other work.
  bool is_in_callback = false;

 private:
  [[noreturn]] static void refuse_call_from_callback();
  /// For when the others do not come to free the shared memory together.
  void abandon_exports();

  std::unique_ptr<Queue> side_queue_;
  std::recursive_mutex mutex_;
};

/// The way between a communicator and its engine, for the library's own parts.
struct EngineAccess {
  static Communicator wrap(std::shared_ptr<Engine> engine) {
    return Communicator(std::move(engine));
  }
  static Engine& of(const Communicator& comm) { return comm.engine(); }
};

/// For a call that C or Python refuses before the communicator sees it, so that it counts as one
/// refused in C++ does. `to` and `from` are those of a send and a receive.
void count_refused_call(Communicator& comm, Op op, int to = kNoRank, int from = kNoRank);

}  // namespace jitccl
