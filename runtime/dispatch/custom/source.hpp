#pragma once

// The parts of a kernel's source that a user's epilogue and a user's kernel have in common.

#include <jitccl/types.hpp>

#include "jit/kernel_spec.hpp"
#include "runtime/dispatch/custom/code.hpp"

namespace jitccl::custom {

/// The text gets a namespace of its own, where its names hide the primitives rather than clash.
jit::UsersText users_text(const Code& code, const jit::Target& target);
/// The expressions that make the code's arguments from `slots`, each after a comma.
std::string arguments_of(const Code& code, DType dtype, std::string_view slots);
/// It ends the kernel's name, by which the ranks compare their kernels.
std::string suffix(const Code& code);
/// The options of `jitccl warm` that give it the code.
std::string warm_options(const Code& code);

}  // namespace jitccl::custom
