#pragma once

#include "runtime/base/environment.hpp"

namespace jitccl::cli {

/// For commands whose kernels may be meant for another host. They use the NVRTC that a program on
/// this one would; if none suits its driver, they warn and use any.
jit::Config local_jit_config(const Settings& settings, const std::vector<jit::Target>& targets);

}  // namespace jitccl::cli
