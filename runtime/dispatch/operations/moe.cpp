#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;
constexpr Algorithm kWrite = Algorithm::write;

constexpr std::array kDispatchRows{
    AlgorithmRow{push, 1, "moe_dispatch_push", Work::copy_per_rank}.or_else(kWrite),
    AlgorithmRow{kWrite, 1, "moe_dispatch_write", Work::copy_per_rank, Path::none, Path::direct},
    AlgorithmRow{one_stage, 1, "moe_dispatch_one_stage", Work::copy_per_rank, Path::staging}};
constexpr std::array kCombineRows{
    AlgorithmRow{push, 1, "moe_combine_push", Work::copy_per_rank}.or_else(kWrite),
    AlgorithmRow{kWrite, 1, "moe_combine_write", Work::copy_per_rank, Path::staging},
    AlgorithmRow{one_stage, 1, "moe_combine_one_stage", Work::copy_per_rank, Path::direct}};

// A size is that of `capacity` tokens. Writing spares the trip of a load over a link. Reading
// spares copies: a dispatch stages a token once for all its ranks, and a combine may stage nothing.
constexpr BufferKind kDirect = BufferKind::registered;
constexpr std::array kDispatchRules{
    Rule{2, 256 * kKiB, push, 512, 128}, Rule{4, 64 * kKiB, push, 512, 128},
    Rule{8, 16 * kKiB, push, 512, 128}, Rule{8, kAnySize, kWrite, 512, 128, kDirect},
    Rule{8, kAnySize, one_stage, 512, 128}};
constexpr std::array kCombineRules{
    Rule{2, 512 * kKiB, push, 512, 128}, Rule{4, 128 * kKiB, push, 512, 128},
    Rule{8, 32 * kKiB, push, 512, 128},  Rule{8, kAnySize, one_stage, 512, 128, kDirect},
    Rule{2, 2 * kMiB, push, 512, 128},   Rule{4, 512 * kKiB, push, 512, 128},
    Rule{8, 128 * kKiB, push, 512, 128}, Rule{8, kAnySize, kWrite, 512, 64}};
constexpr std::array kPcieRules{on_pcie(8, 32 * kKiB, push), on_pcie(8, kAnySize, kWrite)};

template <const auto& Rules>
RuleTable rules(const Topology& topology) {
  return FamilyRules{{Rules, "timings with the ranks on one Hopper GPU"}}.table_for(topology,
                                                                                    kPcieRules);
}

}  // namespace

const Operation kMoeDispatch{Op::moe_dispatch,
                             "moe_dispatch",
                             kAllDTypes,
                             {},
                             kDispatchRows,
                             rules<kDispatchRules>,
                             {.args_type = "DispatchArgs"}};

const Operation kMoeCombine{Op::moe_combine,
                            "moe_combine",
                            kFloatDTypes,
                            {},
                            kCombineRows,
                            rules<kCombineRules>,
                            {.args_type = "CombineArgs", .has_dtype = true}};

}  // namespace jitccl
