#pragma once

#include "runtime/bootstrap/group.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// The error for what a kernel has reported. Any thread may call these.
Error describe(const Failure& failure, const bootstrap::Group& group);

/// Gives the group a failure that a kernel has reported, or waiting kernels the group's.
void trade_failures(HostStatus& status, bootstrap::Group& group);

}  // namespace jitccl
