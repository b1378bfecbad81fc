#pragma once

// One call of an operation, as `show` and `explain` read it from their options.

#include <vector>

#include "runtime/dispatch/plan.hpp"
#include "tools/cli/command.hpp"
#include "tools/cli/output.hpp"

namespace jitccl::cli {

struct Call {
  jit::Target target;
  const Operation* op = nullptr;
  Topology topology;
  Request request;
  Plan plan;
  Specialization specialization;  ///< Its code is the selected activation, if it applies one.
};

std::vector<Option> call_options();
/// Fills in defaults for what was left out, and asks the dispatcher.
Call read_call(const Arguments& arguments, const Settings& settings);
/// The call and the kernel that serves it.
Json describe(const Call& call);

}  // namespace jitccl::cli
