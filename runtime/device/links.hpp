#pragma once

// How two GPUs of a host are joined.

#include <array>
#include <filesystem>
#include <string_view>

namespace jitccl {

/// The kinds after `unknown` go from the fastest to the slowest.
enum class LinkKind { unknown, nvswitch, nvlink, xgmi, pcie_switch, host_bridge };

std::string_view name(LinkKind kind);
/// "pcie" stands for the slower of its two kinds. Throws with the valid values.
LinkKind parse_link(std::string_view text);

/// As Linux spells it: "0000:3b:00.0". It is sent as it is.
using PciAddress = std::array<char, 32>;
/// Reads the text that a driver gives.
PciAddress pci_address(std::string_view text);

/// The kind of a link that is known to be PCIe. `devices` is the folder in which Linux lists them.
LinkKind pcie_link(const PciAddress& one, const PciAddress& other,
                   const std::filesystem::path& devices = "/sys/bus/pci/devices");

}  // namespace jitccl
