#pragma once

#include <array>

#include "runtime/dispatch/plan.hpp"

namespace jitccl {

/// A family's rules for an operation.
struct FamilyRules {
  RuleTable separate;
  std::span<const Rule> shared;  ///< For ranks on one GPU. If empty, the others serve.

  /// `pcie` serves every family. On PCIe a load waits for a whole round trip and a store does not,
  /// so those rules pick the algorithms that only store to peers.
  [[nodiscard]] RuleTable table_for(const Topology& topology, std::span<const Rule> pcie) const {
    if (topology.is_on_pcie()) return {pcie, "a model of the traffic on PCIe"};
    if (topology.placement == Placement::separate || shared.empty()) return separate;
    return {shared, "timings on a shared H100"};
  }
};

/// Few blocks fill a PCIe link.
constexpr Rule on_pcie(int max_world, std::size_t max_bytes, Algorithm algorithm) {
  return {max_world, max_bytes, algorithm, 512, 16};
}

/// The table of an operation that has a push form and one for large messages. On separate GPUs it
/// takes all-reduce's published launch shapes, and pushes up to `PushBytes`, or on CDNA, where no
/// published kernel pushes, an eighth of that. On PCIe it pushes up to `PciePushBytes`.
template <Algorithm Large, std::size_t PushBytes, const auto& SharedNvidiaRules,
          std::size_t PciePushBytes = PushBytes>
RuleTable usual_rules(const Topology& topology) {
  constexpr auto kTable = [](std::size_t push_bytes, int threads, int blocks) {
    return std::array{Rule{8, push_bytes, Algorithm::push, threads, blocks},
                      Rule{8, kAnySize, Large, threads, blocks}};
  };
  static constexpr auto kNvidia = kTable(PushBytes, 512, 36);
  static constexpr auto kCdna = kTable(PushBytes / 8, 512, 80);
  static constexpr auto kGfx1250 = kTable(PushBytes, 256, 512);
  static constexpr std::array kPcie{on_pcie(8, PciePushBytes, Algorithm::push),
                                    on_pcie(8, kAnySize, Large)};
  static constexpr std::string_view kOrigin =
      "the published thresholds for all-reduce at like traffic";
  static constexpr FamilyRules kOfNvidia{{kNvidia, kOrigin}, SharedNvidiaRules};
  static constexpr FamilyRules kOfCdna{{kCdna, kOrigin}};
  static constexpr jit::ByFamily<FamilyRules> kAll{kOfNvidia, kOfNvidia, kOfCdna, kOfCdna,
                                                   FamilyRules{{kGfx1250, kOrigin}}};
  return kAll[topology.family].table_for(topology, kPcie);
}

}  // namespace jitccl
