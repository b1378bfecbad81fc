#pragma once

#include <jitccl/gemm.hpp>

#include "runtime/engine.hpp"

namespace jitccl::gemm {

void enqueue(Engine& engine, Op op, const void* input, const void* weight, void* output,
             GemmShape shape, DType dtype, const GemmOptions& options, Stream stream);

/// Loads every kernel that the operation can need with these options, and makes room for `largest`.
void prepare(Engine& engine, Op op, GemmShape largest, DType dtype, const GemmOptions& options);

}  // namespace jitccl::gemm
