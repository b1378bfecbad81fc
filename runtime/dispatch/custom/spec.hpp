#pragma once

// The functions of operation.hpp, for kernels that may hold a user's code. With none, they are the
// same. Of a Specialization, a user's kernel takes only the dtype and the world size.

#include "runtime/dispatch/custom/code.hpp"
#include "runtime/dispatch/operation.hpp"

namespace jitccl {

/// Stands for the operation of a user's kernel, in caches and lists.
inline constexpr std::string_view kUsersOp = "custom";

inline bool is_users_kernel(const custom::CodeRef& code) {
  return code && code->role == custom::Role::kernel;
}
bool takes_epilogue(const Operation& op, DType dtype);

Specialization canonical(const Specialization& specialization, const custom::CodeRef& code);
void validate(const Specialization& specialization, const custom::CodeRef& code);
jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization,
                            const custom::CodeRef& code);
std::string warm_command(const jit::Target& target, const Specialization& specialization,
                         const custom::CodeRef& code);

}  // namespace jitccl
