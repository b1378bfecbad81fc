#pragma once

#include <jitccl/gemm.hpp>

#include "runtime/ops/call.hpp"

namespace jitccl::gemm {

/// Loads every kernel that the operation can need with these options, and makes room for `largest`.
void prepare(Engine& engine, const GemmOperation& op, GemmShape largest, DType dtype,
             const GemmOptions& options);

/// Makes a call of any of the GEMM operations. Throws for another `op`.
void submit(Communicator& comm, Op op, const void* input, const void* weight, void* output,
            GemmShape shape, DType dtype, Stream stream, const GemmOptions& options);

}  // namespace jitccl::gemm
