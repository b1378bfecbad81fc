#include <algorithm>

#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kAlgorithmRows{
    AlgorithmRow{push, 1, "all_reduce_rmsnorm_push", Work::message}.with_short_form(),
    AlgorithmRow{two_stage, 2, "all_reduce_rmsnorm_two_stage", Work::message, Path::direct,
                 Path::staging, a_row_each, kMaxBlocks, false, /*has_long_pieces=*/true},
    AlgorithmRow{push_two_stage, 2, "all_reduce_rmsnorm_push_two_stage", Work::message},
    AlgorithmRow{pull_two_stage, 2, "all_reduce_rmsnorm_pull_two_stage", Work::message,
                 Path::direct, Path::outbox, any_length, kMaxOutboxBlocks}
        .or_else(two_stage),
    // It comes last, as it is of use only where peers can read the input in place.
    AlgorithmRow{one_stage, 1, "all_reduce_rmsnorm_one_stage", Work::message,
                 Path::direct_unless_in_place},
};

constexpr auto published_rules(int threads, int blocks) {
  return std::array{Rule{2, 896 * kKiB, push, threads, blocks},
                    Rule{2, kAnySize, one_stage, threads, blocks, BufferKind::registered},
                    Rule{4, 448 * kKiB, push, threads, blocks},
                    Rule{8, 224 * kKiB, push, threads, blocks},
                    Rule{8, 1 * kMiB, push_two_stage, threads, blocks},
                    Rule{8, kAnySize, two_stage, threads, blocks}};
}
constexpr auto kNvidiaRules = published_rules(512, 64);
constexpr auto kCdnaRules = published_rules(512, 80);
constexpr auto kGfx1250Rules = published_rules(256, 512);
constexpr std::array kSharedNvidiaRules{
    Rule{2, 128 * kKiB, push, 128, 512},
    Rule{2, 256 * kKiB, push, 288, 512},
    Rule{2, 512 * kKiB, push, 512, 512},
    Rule{2, kAnySize, one_stage, 512, 512, BufferKind::registered},
    Rule{2, 1 * kMiB, push, 512, 512},
    Rule{8, 16 * kKiB, push, 128, 512},
    Rule{4, 64 * kKiB, push, 160, 512},
    Rule{4, 128 * kKiB, push, 288, 512},
    Rule{8, 32 * kKiB, push, 160, 512},
    Rule{8, 32 * kMiB, pull_two_stage, 512, 512, BufferKind::registered_in_place},
    Rule{8, 256 * kKiB, push_two_stage, 512, 512},
    Rule{8, 4 * kMiB, pull_two_stage, 512, 512},
    Rule{8, kAnySize, two_stage, 512, 512},
};

constexpr std::array kPcieRules{on_pcie(2, kAnySize, push), on_pcie(4, 32 * kKiB, push),
                                on_pcie(8, 8 * kKiB, push), on_pcie(8, kAnySize, push_two_stage)};

/// Those of some rules that apply. Only where peers can read the input in place do all.
template <const auto& Rules, bool ReadsInPlace>
constexpr auto kServing = [] {
  constexpr auto kServes = [](const Rule& rule) {
    return ReadsInPlace || rule.needs == BufferKind::plain;
  };
  std::array<Rule, std::ranges::count_if(Rules, kServes)> kept{};
  std::ranges::copy_if(Rules, kept.begin(), kServes);
  return kept;
}();

template <bool ReadsInPlace>
RuleTable rules(const Topology& topology) {
  static constexpr std::string_view kOrigin = "AITER's and MSCCL++'s published thresholds";
  static constexpr FamilyRules kNvidia{{kServing<kNvidiaRules, ReadsInPlace>, kOrigin},
                                       kServing<kSharedNvidiaRules, ReadsInPlace>};
  static constexpr FamilyRules kCdna{{kServing<kCdnaRules, ReadsInPlace>, kOrigin}};
  static constexpr jit::ByFamily<FamilyRules> kAll{
      kNvidia, kNvidia, kCdna, kCdna,
      FamilyRules{{kServing<kGfx1250Rules, ReadsInPlace>, kOrigin}}};
  return kAll[topology.family].table_for(topology, kPcieRules);
}

}  // namespace

const Operation kAllReduceRmsNorm{
    Op::all_reduce_rmsnorm,
    "all_reduce_rmsnorm",
    kFloatDTypes,
    {},
    kAlgorithmRows,
    rules</*ReadsInPlace=*/true>,
    {.args_type = "NormArgs", .pattern = "PlainInput", .has_dtype = true}};

const Operation kMoeAllReduceRmsNorm{
    Op::moe_all_reduce_rmsnorm,
    "moe_all_reduce_rmsnorm",
    kFloatDTypes,
    {},
    std::span(kAlgorithmRows).first(kAlgorithmRows.size() - 1),
    rules</*ReadsInPlace=*/false>,
    {.args_type = "MoeNormArgs", .pattern = "ExpertInput", .has_dtype = true}};

}  // namespace jitccl
