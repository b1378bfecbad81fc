#pragma once

// How an epilogue, a user's or a built-in activation, becomes part of a kernel.

#include "runtime/dispatch/operation.hpp"

namespace jitccl::custom {

/// The type that `add_epilogue` defines. It knows nothing of the kernel that applies it.
inline constexpr std::string_view kEpilogueType = "jitccl::custom::UserEpilogue";

/// `dtype` is that of the kernel's result.
void add_epilogue(jit::KernelSpec& spec, const Code& code, DType dtype);
/// Adds the kernel that checks that all ranks have the same bias and the same tensors.
void add_comparison(jit::KernelSpec& spec);
/// The options of `jitccl warm` for the kernel's epilogue, if it has one.
std::string epilogue_options(const Specialization& kernel);

/// It is empty for Activation::none.
const Epilogue& plain_activation(Activation activation);
/// It takes the bias, or an empty tensor, as its argument, and ends the collective of an unfused
/// pair.
const Epilogue& activation_with_bias(Activation activation);

}  // namespace jitccl::custom
