#pragma once

// From the selectors (--arch, --op, --dtype and so on) to kernels. All that it knows of an
// operation comes from the operation's own description.

#include <vector>

#include "runtime/ops/plan.hpp"
#include "runtime/ops/warm_list.hpp"
#include "runtime/tuning/profile.hpp"
#include "tools/cli/command.hpp"

namespace jitccl::cli {

/// An empty list stands for everything.
struct Selection {
  std::vector<jit::Target> targets;
  std::vector<const Operation*> ops;
  std::vector<DType> dtypes;
  std::vector<ReduceOp> reductions;
  std::vector<int> worlds;
  std::vector<int> stages;
  std::vector<Algorithm> algorithms;
  std::vector<tuning::Profile> profiles;  ///< What they pick, the dispatcher can pick too.
};

/// The selectors, each taking a list or a single value.
std::vector<Option> selector_options(Option::Kind kind);
/// A value that none of the selected operations has is a usage error.
Selection read_selection(const Arguments& arguments, const Operation* default_op = nullptr);

/// The selected kernels; where algorithms are not named, those that the dispatcher can pick.
std::vector<WarmItem> expand(const Selection& selection);
bool admits(const Selection& selection, const WarmItem& item);

}  // namespace jitccl::cli
