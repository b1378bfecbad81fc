#pragma once

// Communication around work that the caller enqueues. Each schedule is enqueued in an order in
// which it could also run one step at a time, so it does not matter how streams share hardware
// queues.

#include <jitccl/communicator.hpp>

#include "runtime/ops/operation.hpp"

namespace jitccl::schedules {

/// Has `collective(side)` enqueue `op` on the side stream, and then `work` the caller's own.
void beside(Engine& engine, const Operation& op, const ChunkWork& work,
            const OverlapOptions& options, Stream stream,
            const std::function<void(Stream side)>& collective);

void all_gather_gemm(Engine& engine, const void* input, void* gathered, GemmShape shape,
                     DType dtype, const ChunkWork& gemm, Stream stream);

void gemm_reduce_scatter(Engine& engine, void* output, GemmShape shape, DType dtype,
                         const ChunkWork& gemm, const OverlapOptions& options, Stream stream);

}  // namespace jitccl::schedules
