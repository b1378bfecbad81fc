#pragma once

#include <jitccl/communicator.hpp>

namespace jitccl::custom {

void prepare_kernel(Engine& engine, const CustomKernel& kernel, DType dtype);
void enqueue_kernel(Engine& engine, const CustomKernel& kernel, DType dtype,
                    const LaunchOptions& options, Stream stream);

}  // namespace jitccl::custom
