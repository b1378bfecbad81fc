#pragma once

// How the ranks of a group find each other. The first to come listens on the group's name and hosts
// the rest. When all are there it closes the listener, and only then hands every pair of ranks a
// socket of their own. So one place sees every hello, and the name is free before any rank returns.

#include <string>
#include <string_view>
#include <vector>

#include "runtime/bootstrap/processes.hpp"
#include "runtime/bootstrap/socket.hpp"

namespace jitccl::bootstrap {

/// A socket to every other rank, by rank.
using Links = std::vector<UniqueFd>;

/// With the variables of an `unnamed_job`, the host goes on listening while the ranks have a rival
/// (see rivals.hpp). To refuse at once would leave the late ranks of two jobs to meet each other.
Links rendezvous(std::string_view group, int rank, int world, const Deadline& deadline,
                 const Variables& unnamed_job = {});

/// Where this user's `group` meets. If another user listens there, it meets at the next `slot`.
std::string meeting_place(std::string_view group, int slot = 0);

/// The error of a rank that waited in vain for the ranks `absent`. It names the first of them.
Error late_error(std::string_view step, int self, RankMask absent, const Deadline& deadline);
Error gone_error(std::string_view step, int self, int peer);

}  // namespace jitccl::bootstrap
