#pragma once

// What batches and the uneven collectives must do, on one node and on several.

#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"

namespace jitccl::test {

using Ints = std::vector<int>;

/// Message `number` from one rank to another. No two messages are alike.
Ints message(int from, int to, std::size_t count, int number = 0);

/// In one batch, every rank sends `messages` to every rank, itself included, and receives theirs.
/// They are of up to twice `usual_count` elements. Returns whether all arrived right.
bool all_send_then_receive(Rank& rank, int messages, std::size_t usual_count);
/// The three collectives with a count for each rank, and the three with a root.
void expect_uneven_collectives(Rank& rank, std::size_t usual_count, bool in_graph = false);

}  // namespace jitccl::test
