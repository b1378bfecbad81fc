#include "runtime/device/links.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <jitccl/error.hpp>
#include <span>

#include "jit/text.hpp"

namespace jitccl {
namespace {

constexpr std::array<std::string_view, 6> kNames{"unknown", "nvswitch",    "nvlink",
                                                 "xgmi",    "pcie-switch", "host-bridge"};

}  // namespace

std::string_view name(LinkKind kind) { return kNames.at(static_cast<std::size_t>(kind)); }

LinkKind parse_link(std::string_view text) {
  if (text::fold(text) == "pcie") return LinkKind::host_bridge;
  const auto* const found = std::ranges::find(kNames, text::fold(text), text::fold);
  if (found != kNames.end()) return static_cast<LinkKind>(found - kNames.begin());
  throw Error(ErrorCode::invalid_argument,
              fmt::format("unknown link {}. Valid values: {}, pcie", text::quote(text),
                          fmt::join(std::span(kNames).subspan(1), ", ")));
}

PciAddress pci_address(std::string_view text) {
  PciAddress address{};
  std::ranges::transform(
      text.substr(0, address.size() - 1), address.begin(),
      [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  return address;
}

// A device's folder lies within those of the bridges above it, and below a root complex only a
// switch branches. So two devices share a switch if they share the folder of any bridge.
LinkKind pcie_link(const PciAddress& one, const PciAddress& other,
                   const std::filesystem::path& devices) {
  std::error_code missing;  // A container may hide the folder; then the paths are empty.
  const auto first = std::filesystem::canonical(devices / one.data(), missing).parent_path();
  const auto second = std::filesystem::canonical(devices / other.data(), missing).parent_path();
  const auto is_bridge = [](const std::filesystem::path& part) {
    return std::ranges::count(part.native(), ':') == 2 && part.has_extension();
  };
  const auto fork = std::ranges::mismatch(first, second).in1;
  return std::any_of(first.begin(), fork, is_bridge) ? LinkKind::pcie_switch
                                                     : LinkKind::host_bridge;
}

}  // namespace jitccl
