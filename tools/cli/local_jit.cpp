#include "tools/cli/local_jit.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/log.hpp"
#include "runtime/device/survey.hpp"

namespace jitccl::cli {

jit::Config local_jit_config(const Settings& settings, const std::vector<jit::Target>& targets) {
  const auto is_nvidia = [](const jit::Target& target) {
    return !target.is_simulated && vendor(target.family) == jit::Vendor::nvidia;
  };
  if (std::ranges::none_of(targets, is_nvidia)) return settings.jit;
  jit::Config config = settings.jit;
  config.cuda_version = installed_cuda_version(settings);
  if (config.cuda_version == 0) return config;
  jit::Jit fitting(config);
  try {
    for (const jit::Target& target : targets) {
      if (is_nvidia(target)) fitting.compiler_for(target);
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) return config;
    log(LogLevel::warning,
        fmt::format("these kernels will not run on this host. {}", error.what()));
    return settings.jit;
  }
  return config;
}

}  // namespace jitccl::cli
