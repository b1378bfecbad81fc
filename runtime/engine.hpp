#pragma once

#include <jitccl/communicator.hpp>
#include <mutex>

#include "runtime/gemm/scratch.hpp"
#include "runtime/memory/buffer_table.hpp"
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

  /// Starts a call: keeps other threads out, and throws if the communicator has failed.
  [[nodiscard]] std::unique_lock<std::mutex> begin() {
    std::unique_lock lock(mutex_);
    sequencer.check();
    return lock;
  }
  [[nodiscard]] std::unique_lock<std::mutex> begin_collective() {
    auto lock = begin();
    // Even a call that will be refused counts. Otherwise this rank's next call could pass for the
    // one that its peers did make.
    ++workspace.all.position;
    return lock;
  }
  [[nodiscard]] Counters counters();

  bootstrap::Group group;
  std::shared_ptr<Device> device;
  Topology topology;
  Workspace workspace;
  BufferTable buffers;
  gemm::Scratch scratch;
  KernelTable kernels;
  Sequencer sequencer;

 private:
  /// For when the others do not come to free the shared memory together.
  void abandon_exports();

  std::mutex mutex_;
};

}  // namespace jitccl
