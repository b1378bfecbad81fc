#pragma once

// Every algorithm gives the same bits, so `prepare` can pick by timings on the caller's own links.

#include "runtime/ops/trial_stopwatch.hpp"

namespace jitccl {

using MakeStopwatch =
    std::function<std::unique_ptr<BudgetedStopwatch>(const Specialization& kernel)>;

/// Collective, where the communicator tunes itself: gives the operation rules unless it has them,
/// and loads their kernels. The rules are those of an earlier run, or else from new timings.
/// Without `make_stopwatch`, a TrialStopwatch takes those.
void tune_if_due(Engine& engine, Op op, DType dtype, const ReduceOptions& options,
                 const MakeStopwatch& make_stopwatch = {});

}  // namespace jitccl
