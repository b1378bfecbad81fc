#include <fmt/core.h>

#include <algorithm>
#include <jitccl/error.hpp>

#include "jit/shared_library.hpp"
#include "runtime/base/log.hpp"
#include "runtime/device/nvml_api.hpp"

namespace jitccl::nvml {
namespace {

/// NVML counts its users, so this leaves it as the program had it.
struct Session {
  explicit Session(const Settings& settings)
      : library({.what = "NVML",
                 .sonames = {"libnvidia-ml.so.1"},
                 .variable = "JITCCL_NVML",
                 .chosen = settings.nvml}) {
#define JITCCL_BIND(member, symbol, ...) library.bind(member, #symbol);
    JITCCL_NVML_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND
    if (init() != 0) throw Error(ErrorCode::device, "NVML does not start");
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { shut_down(); }

  jit::SharedLibrary library;
#define JITCCL_MEMBER(member, symbol, ...) int (*member)(__VA_ARGS__) = nullptr;
  JITCCL_NVML_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
};

std::vector<LinkKind> ask(const Session& nvml, const PciAddress& own,
                          std::span<const PciAddress> peers) {
  void* gpu = nullptr;
  if (nvml.find_gpu(own.data(), &gpu) != 0) {
    throw Error(ErrorCode::device, fmt::format("NVML knows no GPU at {}", own.data()));
  }
  std::vector<LinkKind> kinds;
  for (const PciAddress& peer : peers) kinds.push_back(pcie_link(own, peer));
  for (unsigned link = 0; link < kMaxLinks; ++link) {
    int answer = 0;
    // For a link that the GPU lacks, it gives an error.
    if (nvml.link_state(gpu, link, &answer) != 0 || answer != kEnabled) continue;
    if (nvml.remote_type(gpu, link, &answer) == 0 && answer == kRemoteIsSwitch) {
      std::ranges::fill(kinds, LinkKind::nvswitch);
      break;
    }
    PciInfo far{};
    // In a virtual machine, the far end of a link may be hidden.
    if (nvml.remote_address(gpu, link, &far) != 0) {
      throw Error(ErrorCode::device, "NVML does not say where an NVLink leads");
    }
    const PciAddress address =
        pci_address(fmt::format("{:04x}:{:02x}:{:02x}.0", far.domain, far.bus, far.device));
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (peers[i] == address) kinds[i] = LinkKind::nvlink;
    }
  }
  return kinds;
}

}  // namespace

std::vector<LinkKind> links_of(const Settings& settings, const PciAddress& own,
                               std::span<const PciAddress> peers) {
  try {
    return ask(Session(settings), own, peers);
  } catch (const Error& error) {
    log(LogLevel::warning,
        fmt::format("the links between the GPUs are unknown, so the rules for NVSwitch apply: {}",
                    error.what()));
    return std::vector(peers.size(), LinkKind::unknown);
  }
}

}  // namespace jitccl::nvml
