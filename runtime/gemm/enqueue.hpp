#pragma once

#include <jitccl/gemm.hpp>

#include "runtime/engine.hpp"

namespace jitccl::gemm {

void enqueue(Engine& engine, Op op, const void* input, const void* weight, void* output,
             GemmShape shape, DType dtype, const GemmOptions& options, Stream stream);

/// Loads every kernel that the operation can need with these options, and makes room for `largest`.
void prepare(Engine& engine, Op op, GemmShape largest, DType dtype, const GemmOptions& options);

using Function = decltype(&Communicator::gemm);
/// The communicator's function for a GEMM operation. Throws for any other.
Function method_of(Op op);

}  // namespace jitccl::gemm
