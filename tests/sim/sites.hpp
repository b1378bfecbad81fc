#pragma once

// The places where the templates order accesses, and a way to switch each one off.

#include <string>
#include <vector>

#include "jit/templates.hpp"

namespace jitccl::test {

struct Site {
  std::string file;
  int line;
  std::string text;
};

struct Instrumented {
  /// Site n asks `jitccl_keeps_site(n)` whether to do its work, so one compile serves every mutant.
  jit::Templates templates;
  std::vector<Site> sites;
};

/// Finds every barrier, release and acquire outside arch/, which only defines them.
Instrumented instrument(jit::Templates templates);

}  // namespace jitccl::test
