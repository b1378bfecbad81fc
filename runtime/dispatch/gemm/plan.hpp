#pragma once

// The dispatcher's part for GEMMs, behind the functions of dispatch/plan.hpp.

#include "runtime/dispatch/plan.hpp"

namespace jitccl::gemm {

/// Throws if no tiling has the values that the request sets.
Plan plan(const Operation& op, const Topology& topology, const Request& request);
std::string explain(const Operation& op, const Topology& topology, const Request& request);

/// Every choice that `plan` can make for some shape, where the request sets all but the shape.
std::vector<Choice> reachable_choices(const Operation& op, const Topology& topology,
                                      const Request& request);
/// The choices that the tuner tries, which include the reachable ones.
std::vector<Choice> candidates(const Operation& op, const Topology& topology, bool fp8);

}  // namespace jitccl::gemm
