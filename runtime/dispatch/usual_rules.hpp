#pragma once

#include <array>

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

/// A family's rules for an operation.
struct FamilyRules {
  RuleTable separate;
  std::span<const Rule> shared;  ///< For ranks on one GPU. If empty, the others serve.

  [[nodiscard]] RuleTable table_for(Placement placement) const {
    if (placement == Placement::separate || shared.empty()) return separate;
    return {shared, "timings on a shared H100"};
  }
};

/// The table of an operation that has a push form and one for large messages. On separate GPUs it
/// takes all-reduce's published launch shapes, and pushes up to `PushBytes`, or on gfx942, where no
/// published kernel pushes, an eighth of that.
template <Algorithm Large, std::size_t PushBytes, const auto& SharedNvidiaRules>
RuleTable usual_rules(jit::Family family, Placement placement) {
  constexpr auto kTable = [](std::size_t push_bytes, int threads, int blocks) {
    return std::array{Rule{8, push_bytes, Algorithm::push, threads, blocks},
                      Rule{8, kAnySize, Large, threads, blocks}};
  };
  static constexpr auto kNvidia = kTable(PushBytes, 512, 36);
  static constexpr auto kGfx942 = kTable(PushBytes / 8, 512, 80);
  static constexpr auto kGfx1250 = kTable(PushBytes, 256, 512);
  constexpr std::string_view kOrigin = "the published thresholds for all-reduce at like traffic";
  constexpr FamilyRules kOfNvidia{{kNvidia, kOrigin}, SharedNvidiaRules};
  constexpr jit::ByFamily<FamilyRules> kAll{kOfNvidia, kOfNvidia, FamilyRules{{kGfx942, kOrigin}},
                                            FamilyRules{{kGfx1250, kOrigin}}};
  return kAll[family].table_for(placement);
}

}  // namespace jitccl
