#include "jit/compiler.hpp"

namespace jitccl::jit {

// Results are the same bits on every family only under IEEE rules: subnormals kept, exact
// division, and no multiply and add fused unless the template asks. A missing return, which is
// NVRTC's diagnostic 940, would make users' code undefined.
std::vector<std::string> compile_options(const Target& target) {
  if (target.is_simulated) {
    // Hidden symbols let a module be unloaded. Higher optimisation costs more than it saves.
    return {
        "-std=c++20",
        "-O1",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fno-exceptions",
        "-Werror=return-type",
        "-fvisibility=hidden",
        "-fPIC",
        "-shared",
        "-Wl,-Bsymbolic",  // A program such as Python exports a .bss of its own by the same names.
        "-nostdlib"};
  }
  if (vendor(target.family) == Vendor::nvidia) {
    return {"--gpu-architecture=" + target.arch,
            "--std=c++20",
            "--ftz=false",
            "--prec-div=true",
            "--prec-sqrt=true",
            "--fmad=false",
            "--diag-error=940"};
  }
  std::vector<std::string> options{"--offload-arch=" + target.arch,
                                   "-std=c++20",
                                   "-O3",
                                   "-fno-gpu-flush-denormals-to-zero",
                                   "-fhip-fp32-correctly-rounded-divide-sqrt",
                                   "-ffp-contract=off",
                                   "-Werror=return-type"};
  if (const auto more = capabilities(target.family).compiler_option; !more.empty()) {
    options.emplace_back(more);
  }
  return options;
}

}  // namespace jitccl::jit
