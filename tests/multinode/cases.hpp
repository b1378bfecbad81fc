#pragma once

// What a communicator of several nodes must do, for a double of the network and for NCCL alike.

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

/// Every collective, with results that do not depend on the order of addition.
std::vector<Call> exact_calls(int world);
/// The same with messages that take several pieces of the smallest workspace.
std::vector<Call> large_calls(int world);

/// A floating-point sum is near the exact one, and has the same bits on every rank.
void expect_one_sum(Rank& rank);
/// Epilogues, the norm, the GEMMs and the overlaps, on small whole numbers.
void expect_composites(Rank& rank);

// These make the communicator fail, by the fault of the last rank or node.
void expect_abort_heard(Rank& rank);
void expect_late_rank_named(Rank& rank, Op op);
/// The ranks from `first_to_differ` on pass another count, or else another dtype.
void expect_other_call_named(Rank& rank, Op op, int first_to_differ, bool differs_in_count);

}  // namespace jitccl::test
