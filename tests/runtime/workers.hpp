#pragma once

// Ranks as processes. The test starts its own program again, to run a case of the suite "worker".

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

/// Starts `world` workers as torchrun would, and returns their wait statuses.
std::vector<int> run_workers(int world, const std::string& test_case,
                             const std::vector<std::string>& more_variables = {});
/// For a worker.
Rank join_process(const std::string& group, int rank, const Setup& ranks);

}  // namespace jitccl::test
