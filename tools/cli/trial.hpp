#pragma once

// What `check` and `bench` share: from their options to ranks and calls.

#include <vector>

#include "tools/cli/selection.hpp"
#include "tools/harness/ranks.hpp"
#include "tools/harness/workload.hpp"

namespace jitccl::cli {

struct Trial {
  harness::Setup setup;
  std::vector<harness::Call> calls;
};

std::vector<Option> trial_options();
/// One trial for each number of ranks. Buffers are left plain unless --buffers names them.
std::vector<Trial> read_trials(const Arguments& arguments, const Settings& settings,
                               const std::vector<std::uint64_t>& usual_sizes,
                               GemmShape usual_shape);

/// The device, and how the ranks sit on it.
std::string describe_place(const harness::Rank& rank);

}  // namespace jitccl::cli
