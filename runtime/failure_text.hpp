#pragma once

#include "runtime/bootstrap/group.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// The error for what a kernel has reported. Any thread may call it for a failure of the job.
Error describe(const Failure& failure, const bootstrap::Group& group);

}  // namespace jitccl
