#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/bootstrap/processes.hpp"

namespace jitccl::bootstrap {

/// A rank's place in a group.
struct Membership {
  std::string group;  ///< All ranks give the same name.
  int rank = 0;
  int world = 1;
  int local_rank = 0;  ///< Its index among the ranks of its host.
  // Where the group is one node of a job: what the job calls its ranks, and how many it has.
  std::vector<int> names{};
  int job_world = 0;
  /// If another job could have the same group, the variables that it would share with this one.
  Variables unnamed_job{};
};

inline constexpr int kMaxJobWorld = 256;

/// A rank's place in a job that may span hosts.
struct Roster {
  std::string group;
  int rank = 0;
  int local_rank = 0;
  std::vector<int> hosts;  ///< For each rank, the first of those that it can meet on its host.
};

using Lookup = std::function<std::optional<std::string>(const char* variable)>;
/// The variables that this process, its parent and so on were started with.
using Ancestry = std::function<std::vector<Variables>()>;
std::vector<Variables> own_ancestry();

/// Whether the variables of any launcher are there.
bool has_launcher(const Lookup& lookup);
/// Reads what torchrun, mpirun or srun told this process; of nested launchers, the innermost.
/// Throws Error{unsupported} for a job that spans hosts, and Error{invalid_argument} if there is no
/// launcher, a variable is bad, or two launchers disagree and neither is known to be the inner.
Membership from_launcher(const Lookup& lookup, const Ancestry& ancestry = own_ancestry);

/// Gathers `bytes` from every rank into `all`, in rank order.
using AllGather = std::function<void(const void* mine, void* all, std::size_t bytes)>;
/// Agrees on a fresh group through the caller's own all-gather. Ranks of one host that give
/// different names as their `node` count as being on different ones. With `lookup`, a rank's
/// place on its host is the one that its launcher gave it, so that two groups take different GPUs.
Roster from_all_gather(int rank, int world, const AllGather& all_gather, std::string_view node = {},
                       const Lookup& lookup = {});

/// Differs between hosts, and unlike the host name is the same in all containers of one host.
std::string boot_id();

/// A group name that nobody else has or can guess.
std::string unique_group();

}  // namespace jitccl::bootstrap
