#pragma once

// The five GEMM operations' descriptions, and their kernels.

#include <jitccl/gemm.hpp>

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

extern const Operation kGemm;
extern const Operation kAllGatherGemm;
extern const Operation kGemmReduceScatter;
extern const Operation kGemmAllToAll;
extern const Operation kGemmAllReduce;

namespace gemm {

/// Stands in where only the kernels matter. Every dtype and number of ranks takes it.
inline constexpr GemmShape kEmptyShape{0, 16, 16};

inline bool is_fp8(DType dtype) { return dtype == DType::f8_e4m3; }
/// Whether the ranks' products are summed, so that the bias and the epilogue come after that.
bool reduces(const Operation& op);

// These four are the GEMMs' part of a Dispatcher.
Specialization canonical(Specialization specialization);
void validate(const Specialization& specialization);
jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization);
std::string warm_options(const Specialization& specialization);

/// An activation as an epilogue. One that `adds_bias` takes the bias, or an empty tensor, as its
/// argument; it follows a plain collective in an unfused pair.
const Epilogue& activation_epilogue(Activation activation, bool adds_bias);

}  // namespace gemm
}  // namespace jitccl
