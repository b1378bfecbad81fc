#pragma once

// What must hold of machine code.

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "jit/jit.hpp"
#include "tests/templates/listing.hpp"

namespace jitccl::test {

/// The rules that were broken, by name, each with its evidence.
using Findings = std::map<std::string, std::string>;

struct Traits {
  bool has_data = true;
  bool mails = false;       ///< It must send and poll packs, at system scope.
  bool stores_fp8 = false;  ///< A pack of 16-bit elements then gives 8 bytes.
};

/// The rules of every collective's kernel.
Findings check_kernel(jit::Jit& jit, const jit::KernelSpec& spec, Traits traits);

/// Those of a GEMM's, whose main loop must have the `instruction`.
Findings check_gemm(jit::Jit& jit, const jit::KernelSpec& spec, bool is_fused,
                    std::string_view instruction);

/// Adds a small kernel for each primitive to the templates, and returns the module that has them.
jit::KernelSpec add_probes(jit::Templates& templates, const jit::Target& target);
/// The rules of that module. Unlike in a whole kernel, it is known what each access must be.
Findings check_probes(jit::Jit& jit, const jit::KernelSpec& spec);

/// How many system-scope loads, or stores, of a pack an AMD kernel makes without a wait among them.
std::size_t packs_in_flight(jit::Jit& jit, const jit::KernelSpec& spec, Kind kind);

}  // namespace jitccl::test
