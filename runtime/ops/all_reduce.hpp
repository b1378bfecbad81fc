#pragma once

#include <jitccl/communicator.hpp>

#include "runtime/ops/operation.hpp"

namespace jitccl {

extern const Operation kAllReduce;

void enqueue_all_reduce(Engine& engine, const void* input, void* output, std::size_t count,
                        DType dtype, const ReduceOptions& options, Stream stream);

}  // namespace jitccl
