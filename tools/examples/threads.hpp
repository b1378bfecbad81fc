#pragma once

// Runs an example's ranks as threads, which may share a GPU. Under torchrun, mpirun or srun, each
// process would call Communicator::from_env() instead.

#include <algorithm>
#include <cstdio>
#include <jitccl/jitccl.hpp>
#include <thread>
#include <vector>

/// Returns an exit status: 0 if `is_right(comm, stream)` on every rank, 77 if there is no device or
/// compiler, and else 1.
template <class Body>
int run_on_threads(int world, Body is_right) {
  const std::string group = jitccl::Communicator::unique_group();
  std::vector<int> statuses(world, 1);
  const auto run = [&](int rank) {
    try {
      auto comm = jitccl::Communicator::join(group, rank, world);
      // Ranks that share a GPU must not share its default stream.
      const auto stream = comm.make_stream();
      if (is_right(comm, stream.get())) statuses[rank] = 0;
    } catch (const jitccl::Error& error) {
      std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
      if (error.code() == jitccl::ErrorCode::not_found) statuses[rank] = 77;
    }
  };
  std::vector<std::jthread> threads(world);
  for (int rank = 0; rank < world; ++rank) threads[rank] = std::jthread(run, rank);
  threads.clear();
  return std::ranges::max(statuses);
}
