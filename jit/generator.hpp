#pragma once

#include <string>
#include <vector>

#include "jit/kernel_spec.hpp"
#include "jit/templates.hpp"

namespace jitccl::jit {

/// The text of one kernel.
struct Source {
  std::string file;  ///< What compile errors call `text`: "NAME.cu".
  std::string text;  ///< The short instantiation.
  /// The source with each template inlined once, under #line directives. Compilers are given this.
  std::string expanded;
  std::vector<std::string> includes;  ///< The templates in it, in order of first use.
  bool has_users_text = false;
};

/// Throws Error{invalid_argument} for a malformed spec, and Error{compile_failed}, with the file
/// and line, for an include that names no template.
Source generate(const KernelSpec& spec, const Templates& templates);

}  // namespace jitccl::jit
