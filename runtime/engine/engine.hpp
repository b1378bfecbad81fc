#pragma once

#include <jitccl/communicator.hpp>
#include <mutex>

#include "runtime/base/options.hpp"
#include "runtime/engine/scratch.hpp"
#include "runtime/engine/sequencer.hpp"
#include "runtime/engine/topology.hpp"
#include "runtime/engine/watchdog.hpp"
#include "runtime/memory/graph_buffers.hpp"

namespace jitccl {

namespace multinode {
class Multinode;
}

/// All that one rank of a communicator owns. Operations are functions over it.
class Engine {
 public:
  using OpenDevice = std::function<std::shared_ptr<Device>()>;

  /// Collective. `open` runs once the ranks have met, so that all learn if it fails on one.
  Engine(const bootstrap::Membership& membership, Settings chosen, const OpenDevice& open);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // `rank` and `world` count the whole communicator, and `group` counts only this node.
  [[nodiscard]] int rank() const { return group.name_of(group.rank()); }
  [[nodiscard]] int world() const { return group.job_world(); }

  /// Waits for the device, and frees all. Returns the failure, if nobody has collected it and
  /// `collects` is set; otherwise it is logged. No other thread may be using the engine.
  std::optional<Error> close(bool collects) noexcept;
  // Any thread may call the next five at any time.
  [[nodiscard]] bool is_in_forked_child() const { return !birthplace_.is_here(); }
  void abort();
  /// After a failure, ends the waits of this rank's kernels.
  void stop_kernels() { watchdog_.stop_kernels(); }
  /// Unlike `check`, it does not collect the failure.
  [[nodiscard]] bool has_failed() const { return sequencer.has_failed(); }
  /// Throws if the communicator has failed.
  void check() {
    if (is_in_forked_child()) refuse_call_from_child();
    sequencer.check();
  }

  [[noreturn]] static void refuse_call_from_child();

  // As in communicator.hpp.
  void suspend();
  void resume();

  using Lock = std::unique_lock<std::recursive_mutex>;
  /// Starts a call that an overlap's callback may make: keeps other threads out, and throws if the
  /// communicator has failed.
  [[nodiscard]] Lock begin_local(bool has_peers = false) {
    check();  // Before the lock, which in a forked child may be held for good.
    Lock lock(mutex_);
    if (is_suspended_) refuse_call_while_suspended(has_peers);
    return lock;
  }
  /// Starts any other call.
  [[nodiscard]] Lock begin() {
    Lock lock = begin_local(/*has_peers=*/true);
    if (is_in_callback_) refuse_call_from_callback();
    workspace.all.facts = 0;
    return lock;
  }
  /// The ranks' calls fail unless their `facts` are the same.
  [[nodiscard]] Lock begin_collective(u64 facts = 0) {
    Lock lock = begin();
    workspace.all.facts = facts;
    // Even a call that will be refused counts. Otherwise this rank's next call could pass for the
    // one that its peers did make.
    ++workspace.all.position;
    ++collective_calls_;
    return lock;
  }
  [[nodiscard]] u64 collective_calls() const { return collective_calls_; }
  /// Runs an overlap's callback, in which only `begin_local` is allowed.
  void call_back(const ChunkWork& work, const Chunk& chunk);

  /// For communication that runs beside the caller's stream.
  Queue& side_queue() {
    if (!side_queue_) side_queue_ = device->make_urgent_queue();
    return *side_queue_;
  }
  /// For copies to or from one peer, which run beside those of the others.
  Queue& link_queue(int peer) {
    std::unique_ptr<Queue>& queue = link_queues_.at(peer);
    if (!queue) queue = device->make_queue();
    return *queue;
  }
  /// Collective: the side queue's stream, once the device is idle. Nothing else orders it after a
  /// graph's replay.
  Stream stream_after_all() {
    group.while_idle("prepare", [&] { device->synchronize_all(); });
    return side_queue().stream();
  }

  /// Collective if `stream` is in a capture and `is_useful()`, which all ranks must answer alike:
  /// lets the peers reach a call's plain buffers.
  template <class IsUseful>
  std::optional<GraphBuffers::Shared> share_if_captured(const GraphBuffers::Buffers& plain,
                                                        bool is_in_place, Stream stream,
                                                        IsUseful is_useful) {
    if (topology.world == 1 || !topology.shares_captured_buffers) return {};
    const std::uint64_t capture = device->capture_id(stream);
    if (capture == 0 || !is_useful()) return {};
    return graph_buffers.share(plain, is_in_place, stream, capture, workspace.all.position + 1);
  }

  /// Keeps other threads out, even after a failure.
  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  // The members are made in this order, each from those before it.
  const Settings settings;
  bootstrap::Group group;

 private:
  Birthplace birthplace_;
  Watchdog watchdog_;

 public:
  std::shared_ptr<Device> device;

 private:
  Tenancy tenancy_;

 public:
  Topology topology;

 private:
  std::unique_ptr<SymmetricHeap> heap_;  ///< For Transport::nvshmem.

 public:
  Workspace workspace;
  BufferTable buffers;
  GraphBuffers graph_buffers;
  Scratch scratch;
  std::unique_ptr<Timeline> timeline;  ///< Null unless the communicator traces.
  KernelTable kernels;
  Sequencer sequencer;
  std::shared_ptr<multinode::Multinode> multinode;  ///< Null if there is one node.

 private:
  [[noreturn]] static void refuse_call_from_callback();
  [[noreturn]] void refuse_call_while_suspended(bool has_peers);
  /// Starts `suspend` or `resume`, and meets the peers in `step`.
  [[nodiscard]] Lock begin_change(std::string_view step);
  [[nodiscard]] Sharing sharing() { return {group, device, workspace.transport, heap_.get()}; }
  void unmap_own_memory();
  void free_all();

  u64 collective_calls_ = 0;
  bool is_in_callback_ = false;
  u64 refused_while_suspended_ = 0;
  bool is_suspended_ = false;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_abandoned_ = false;  ///< `abort` has ended the wait in `close`.
  std::unique_ptr<Queue> side_queue_;
  std::array<std::unique_ptr<Queue>, kMaxRanks> link_queues_;
  std::recursive_mutex mutex_;
};

/// The way between a communicator and its engine, for the library's own parts.
struct EngineAccess {
  static Communicator wrap(std::shared_ptr<Engine> engine) {
    return Communicator(std::move(engine));
  }
  static Engine& of(const Communicator& comm) { return comm.engine(); }
  static Engine& of(const Communicator& comm, Stream stream) { return comm.engine(stream); }
  static Engine* if_set_up(const Communicator& comm) { return comm.engine_if_set_up(); }
  static Device& device_of(const Communicator& comm) { return comm.device(); }
};

}  // namespace jitccl
