// Stands in for NVML. The GPU on bus 0x1a has NVLinks to a switch, 0x2a has a bridge to 0x2b, 0x3a
// has only links that are down, and 0x4a has a link whose far end is hidden.

#include <string>

#include "runtime/device/nvml_api.hpp"

namespace {

constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

int users = 0;
std::array<char, 4> gpus{'1', '2', '3', '4'};

char kind_of(void* gpu) { return *static_cast<char*>(gpu); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVML's interface.
extern "C" {
int fake_nvml_users() { return users; }
int nvmlInit_v2() {
  ++users;
  return 0;
}
int nvmlShutdown() { return users-- > 0 ? 0 : kUninitialized; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** gpu) {
  if (users == 0) return kUninitialized;
  for (char& one : gpus) {
    if (address != std::string("0000:") + one + "a:00.0") continue;
    *gpu = &one;
    return 0;
  }
  return kNotFound;
}
int nvmlDeviceGetNvLinkState(void* gpu, unsigned link, int* state) {
  if (link >= 12) return kInvalidArgument;
  *state = kind_of(gpu) != '3' && link >= 4 ? 1 : 0;
  return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void* gpu, unsigned /*link*/, int* type) {
  *type = kind_of(gpu) == '1' ? 2 : 0;
  return 0;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void* gpu, unsigned /*link*/, jitccl::nvml::PciInfo* far) {
  *far = {.bus = 0x2b};
  return kind_of(gpu) == '2' ? 0 : kNotSupported;
}
}
// NOLINTEND(readability-identifier-naming)
