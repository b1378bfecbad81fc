#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "jit/target.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/device/links.hpp"

namespace jitccl {

struct DeviceSummary {
  std::string name;
  std::string processor;              ///< "9.0" or a gcnArchName.
  std::optional<jit::Target> target;  ///< Empty if jitccl does not support the device.
  int multiprocessors = 0;
  std::vector<int> peers;  ///< Devices that the driver says this one can reach.
  /// Finds the link to each device of the back end. It is empty where there is only one.
  std::function<std::vector<LinkKind>()> links;
};

struct BackendSummary {
  std::string name;     ///< "cuda"
  std::string library;  ///< Empty if it was not found.
  std::string version;
  std::string problem;  ///< Why there is no device, and what to do about it.
  std::vector<DeviceSummary> devices;
};

/// What each GPU back end finds on this host. Creates no context and does not throw.
std::vector<BackendSummary> survey_devices(const Settings& settings);

/// The version of CUDA that this host's driver has, as 12080 for 12.8; zero if there is no driver.
/// It does not start the driver.
int installed_cuda_version(const Settings& settings);

}  // namespace jitccl
