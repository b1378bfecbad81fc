#pragma once

#include <array>

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

struct RuleTables {
  RuleTable nvidia;
  std::span<const Rule> shared_nvidia;
  RuleTable gfx942;
  RuleTable gfx1250;
};

inline RuleTable table_for(jit::Family family, Placement placement, const RuleTables& tables) {
  if (family == jit::Family::gfx942) return tables.gfx942;
  if (family == jit::Family::gfx1250) return tables.gfx1250;
  if (placement == Placement::shared) return {tables.shared_nvidia, "timings on a shared H100"};
  return tables.nvidia;
}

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
  return table_for(
      family, placement,
      {{kNvidia, kOrigin}, SharedNvidiaRules, {kGfx942, kOrigin}, {kGfx1250, kOrigin}});
}

}  // namespace jitccl
