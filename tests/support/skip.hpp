#pragma once

#include <string_view>

namespace jitccl::test {

/// Reports that the running test case cannot run here; the caller then returns. A program in which
/// nothing failed and something was skipped exits with 77, which CTest shows as skipped. So give
/// cases that may skip a suite, and a CTest entry, of their own. If the variable CI is set, the
/// program fails instead, since CI must install all that the tests need.
void skip(std::string_view reason);
/// The same for a missing GPU, which is accepted in CI too.
void skip_without_gpu(std::string_view reason);

}  // namespace jitccl::test
