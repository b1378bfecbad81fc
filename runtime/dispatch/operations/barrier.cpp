#include "runtime/dispatch/registry.hpp"
#include "runtime/dispatch/usual_rules.hpp"

namespace jitccl {
namespace {

constexpr std::array kAlgorithmRows{AlgorithmRow{Algorithm::push, 1, "barrier", Work::message}};
constexpr std::array kRules{Rule{8, kAnySize, Algorithm::push, 64, 1}};

RuleTable rules(const Topology& /*topology*/) { return {kRules, "a barrier having one form"}; }

}  // namespace

const Operation kBarrier{Op::barrier,
                         "barrier",
                         {},
                         {},
                         kAlgorithmRows,
                         rules,
                         {.has_world = false, .has_helpers = true}};

}  // namespace jitccl
