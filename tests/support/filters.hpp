#pragma once

#include <span>

namespace jitccl::test {

/// After a run, complains and returns false if no test ran, or none that one of the names in
/// --test-suite or --test-case matches. Else a test that was renamed would pass for good.
bool check_filters(std::span<char* const> arguments);

}  // namespace jitccl::test
