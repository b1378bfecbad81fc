#pragma once

// A job that a script starts is known only by variables such as MASTER_PORT, which another job may
// have too. A full set of ranks can then be a mixture of two jobs. If it is, their other ranks are
// running but have not come yet, so the rendezvous looks for such processes before it ends.

#include <optional>
#include <span>

#include "runtime/bootstrap/processes.hpp"

namespace jitccl::bootstrap {

/// A process that could as well belong to the `job` as one of `ranks`, which are processes by rank.
/// It runs the same program as one of them, was started with the same variables, has met the same
/// ranks before, and is not that rank's own ancestor or descendant.
std::optional<pid_t> find_rival(const Variables& job, std::span<const pid_t> ranks);

/// Shows that this process has come for `job`, so that it is no rival in any other.
void label_as_waiting(const Variables& job);
/// Shows that this process has met all ranks of `job`, so that it is no rival in a later job that
/// has the same variables. The `token` is the same on those ranks, and on no others.
void label_as_met(const Variables& job, std::string_view token);

}  // namespace jitccl::bootstrap
