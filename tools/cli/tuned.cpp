#include "tools/cli/tuned.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/base/log.hpp"
#include "runtime/device/survey.hpp"
#include "runtime/tuning/file.hpp"

namespace jitccl::cli {
namespace {

std::optional<std::string> local_gpu(const Settings& settings, jit::Family family) {
  for (const BackendSummary& backend : survey_devices(settings)) {
    for (const DeviceSummary& device : backend.devices) {
      if (device.target && device.target->family == family) return device.name;
    }
  }
  return std::nullopt;
}

}  // namespace

Option tuning_file_option() {
  return {"--tuning-file", "A file that `jitccl tune` wrote, or off (default: JITCCL_TUNING_FILE)"};
}

Option gpu_option() {
  return {"--gpu", "The device whose profile in the tuning file applies (default: the local one)"};
}

tuning::Tuning read_tuning(const Arguments& arguments, const Settings& settings) {
  const auto named = arguments.value("--tuning-file", [](std::string_view word) {
    return parse_tuning_file(word, "--tuning-file");
  });
  tuning::Tuning tuning = tuning::load(named.value_or(settings.tuning));
  for (const std::string& warning : tuning.warnings) log(LogLevel::warning, warning);
  return tuning;
}

void apply_tuning(Topology& topology, const Arguments& arguments, const Settings& settings) {
  const tuning::Tuning tuning = read_tuning(arguments, settings);
  const auto named =
      arguments.value("--gpu", [](std::string_view word) { return std::string(word); });
  std::vector<std::string> devices;
  for (const tuning::Profile& profile : tuning.profiles) {
    const std::string& device = profile.machine.device;
    if (profile.machine == tuning::Machine::of(device, topology)) devices.push_back(device);
  }
  if (!named && devices.empty()) return;

  const auto gpu = named ? named : local_gpu(settings, topology.family);
  if (!gpu && devices.size() > 1) {
    usage_error(fmt::format("{} has profiles for several devices; pick one with --gpu: {}",
                            tuning.source, fmt::join(devices, ", ")));
  }
  const auto machine = tuning::Machine::of(gpu ? *gpu : devices.front(), topology);
  if (const tuning::Profile* profile = tuning.find(machine)) {
    topology.tuned_rules = profile->rules;
    topology.tuning_file = tuning.source;
  } else if (named) {
    log(LogLevel::warning,
        fmt::format("no tuning profile is for {}, so the built-in rules apply", describe(machine)));
  }
}

}  // namespace jitccl::cli
