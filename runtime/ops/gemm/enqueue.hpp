#pragma once

#include <jitccl/gemm.hpp>

#include "runtime/ops/call.hpp"

namespace jitccl::gemm {

/// Loads every kernel that the operation can need with these options, and makes room for `largest`.
void prepare(Engine& engine, Op op, GemmShape largest, DType dtype, const GemmOptions& options);

using Function = decltype(&Communicator::gemm);
/// The communicator's function for a GEMM operation. Throws for any other.
Function method_of(Op op);

}  // namespace jitccl::gemm
