#pragma once

// The part of NVML that tells of a GPU's NVLinks.

#include <array>
#include <span>
#include <vector>

#include "runtime/base/environment.hpp"
#include "runtime/device/links.hpp"

namespace jitccl::nvml {

inline constexpr unsigned kMaxLinks = 18;
inline constexpr int kEnabled = 1;
inline constexpr int kRemoteIsSwitch = 2;

struct PciInfo {
  std::array<char, 16> legacy_bus_id;
  unsigned domain;
  unsigned bus;
  unsigned device;
  std::array<unsigned, 2> ids;
  std::array<char, 32> bus_id;
};

// X(member, symbol, parameters...). All return a status, which is 0 on success.
// clang-format off
#define JITCCL_NVML_FUNCTIONS(X) \
  X(init, nvmlInit_v2) \
  X(shut_down, nvmlShutdown) \
  X(find_gpu, nvmlDeviceGetHandleByPciBusId_v2, const char*, void**) \
  X(link_state, nvmlDeviceGetNvLinkState, void*, unsigned, int*) \
  X(remote_type, nvmlDeviceGetNvLinkRemoteDeviceType, void*, unsigned, int*) \
  X(remote_address, nvmlDeviceGetNvLinkRemotePciInfo_v2, void*, unsigned, PciInfo*)
// clang-format on

/// How the GPU at `own` reaches each of `peers`. It asks only about its own links, since a
/// container may hide the other GPUs. Without NVML they are unknown.
std::vector<LinkKind> links_of(const Settings& settings, const PciAddress& own,
                               std::span<const PciAddress> peers);

}  // namespace jitccl::nvml
