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

/// What is tried where neither --bytes nor --shape is given.
struct UsualSizes {
  std::vector<std::uint64_t> bytes;
  GemmShape shape;
};

std::vector<Option> trial_options();
/// One trial for each number of ranks. Buffers are left plain unless --buffers names them.
std::vector<Trial> read_trials(const Arguments& arguments, const Settings& settings,
                               const UsualSizes& usual);

/// The device, and how the ranks sit on it.
std::string describe_place(const harness::Rank& rank);

}  // namespace jitccl::cli
