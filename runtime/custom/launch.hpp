#pragma once

#include <jitccl/communicator.hpp>

#include "jit/target.hpp"
#include "templates/abi.cuh"

namespace jitccl::custom {

void prepare_kernel(Engine& engine, const CustomKernel& kernel, DType dtype);
/// What the kernel may write: its Output and Peers arguments. Throws if they are wrong.
std::array<Poison, kMaxSlots> outputs_of(jit::Family family, const CustomKernel& kernel,
                                         DType dtype);
void enqueue_kernel(Engine& engine, const CustomKernel& kernel, DType dtype,
                    const LaunchOptions& options, Stream stream);

}  // namespace jitccl::custom
