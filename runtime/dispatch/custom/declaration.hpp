#pragma once

#include "runtime/dispatch/custom/code.hpp"

namespace jitccl::custom {

/// Reads the parameters of an epilogue's lambda, or of a kernel's JITCCL_ENTRY. With them the host
/// checks a call's arguments, and `warm` needs nothing but the text. The rest is the compiler's.
/// Throws Error{invalid_argument} with the file and line.
Declaration read_declaration(Role role, std::string_view text, const jit::Origin& origin);

}  // namespace jitccl::custom
