#pragma once

#include "runtime/multinode/network.hpp"

namespace jitccl::test {

/// Stands in for NCCL among threads. Its calls wait for their stream and for their peers, so they
/// cannot be captured.
std::unique_ptr<multinode::NetworkMaker> open_network_double(const std::shared_ptr<Device>& device,
                                                             const Settings& settings);

}  // namespace jitccl::test
