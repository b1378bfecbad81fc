#pragma once

// From ranks that know of each other to a communicator: one node if they can be, else a cluster.

#include "runtime/engine/engine.hpp"
#include "runtime/multinode/network.hpp"

namespace jitccl::multinode {

/// How a rank gets its device and its network. Tests put in their own.
struct Sources {
  std::function<std::shared_ptr<Device>(int local_rank)> open_device;
  OpenNetwork open_network = open_nccl;
};

/// Collective: for the ranks that `all_gather` reaches, on any hosts.
std::shared_ptr<Engine> assemble(int rank, int world, const bootstrap::AllGather& all_gather,
                                 const Settings& settings, const Sources& sources);
/// Makes the engine of a rank whose peers are all on this host.
std::shared_ptr<Engine> assemble(const bootstrap::Membership& membership, const Settings& settings,
                                 const Sources& sources);

}  // namespace jitccl::multinode
