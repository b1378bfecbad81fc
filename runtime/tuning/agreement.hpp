#pragma once

#include "runtime/base/environment.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/dispatch/plan.hpp"

namespace jitccl::tuning {

/// Collective: gives `topology` the rules of the lowest rank whose file has a profile for it. A
/// rank that would have chosen others logs a warning. A file that cannot be read fails every rank.
void agree_on_rules(bootstrap::Group& group, const TuningFile& file, std::string_view device,
                    Topology& topology);

/// Collective: the rules of the lowest rank whose `own` gives any.
std::vector<TunedRule> agree_on_first(bootstrap::Group& group, const Operation& op,
                                      const std::function<std::vector<TunedRule>()>& own);

}  // namespace jitccl::tuning
