#pragma once

#include "runtime/ops/call.hpp"

namespace jitccl::custom {

/// Collective: loads the kernel.
void prepare_kernel(Engine& engine, const CustomKernel& kernel, DType dtype);

}  // namespace jitccl::custom
