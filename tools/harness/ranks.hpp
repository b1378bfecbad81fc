#pragma once

// Runs ranks for the command-line tools, the benchmarks and the tests.

#include <functional>
#include <jitccl/communicator.hpp>
#include <memory>

#include "runtime/engine/engine.hpp"

namespace jitccl::harness {

/// A communicator with a stream, and a way in to its engine.
struct Rank {
  /// Collective within the node.
  explicit Rank(const std::shared_ptr<Engine>& owner);

  [[nodiscard]] int index() const { return comm.rank(); }
  [[nodiscard]] int world() const { return comm.world_size(); }
  /// Meets the node's other ranks on the host, however long they take over their reference results.
  void barrier();
  /// Collective: the `value` of each of the node's ranks.
  std::vector<double> gather(double value);

  Engine& engine;
  Communicator comm;
  std::unique_ptr<Queue> queue;
  Stream stream;

 private:
  bootstrap::Mesh mesh_;  ///< Apart from the communicator's, so that it works after a failure.
};

struct Setup {
  int world = 2;
  Settings settings;
  /// Where ranks have to share a GPU, give each a part of its own if the device can be split.
  bool partition = false;
  /// Lets a test come between a rank and its device.
  std::function<std::shared_ptr<Device>(int rank, std::shared_ptr<Device>)> intercept;
};

/// Runs `body(rank)` on a thread each, and rethrows the failure that came first.
void run_threads(int world, const std::function<void(int rank)>& body);
/// Runs ranks as threads, on a GPU each if there are enough, and else sharing.
void run_ranks(const Setup& setup, const std::function<void(Rank&)>& body);

/// Runs the one rank that a launcher has started this process as.
void run_launched_rank(const Settings& settings, const std::function<void(Rank&)>& body);

/// Call before the driver starts. Streams beyond the driver's default of 8 share hardware queues,
/// where a kernel can sit behind the one that waits for it.
void allow_many_streams();

}  // namespace jitccl::harness
