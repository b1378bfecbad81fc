#pragma once

// The calls that need each barrier, release and acquire of the templates.

#include "tools/harness/batch.hpp"

namespace jitccl::test {

/// How a rank enqueues its calls.
using Script = void (*)(harness::Rank& rank, harness::Batch& batch, Stream side);

void reusing_inputs(harness::Rank& rank, harness::Batch& batch, Stream side);

/// Calls that need the sites of one template. A file may have several.
struct Scenario {
  std::string_view file;
  std::vector<harness::Call> calls;
  Script script = reusing_inputs;
  /// Rank 0 makes the second call and the others the first, which must fail and be poisoned.
  bool is_quarrel = false;
};

std::vector<Scenario> scenarios();

/// A plain GEMM has two tiles for some block, and ends with copies under way to where its result
/// lies.
std::vector<harness::Call> gemms(Op op, harness::Buffers buffers = harness::Buffers::plain);

}  // namespace jitccl::test
