#include "runtime/bootstrap/launcher.hpp"
#include "runtime/base/environment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/random.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <climits>
#include <filesystem>
#include <jitccl/error.hpp>
#include <system_error>

#include "cache/key.hpp"
#include "jit/text.hpp"
#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::bootstrap {
namespace {

/// The variables that one launcher sets; null where it has none.
struct Launcher {
  const char* name;
  const char* marker;  ///< Set by this launcher alone.
  const char* rank;
  const char* world;
  const char* local_rank;
  const char* local_world;
  const char* hosts;
  /// Together, those that are set tell one job from another. The first must be set.
  std::array<const char*, 4> job;
};

// The agent's store listens on MASTER_PORT, and a restart must not meet the ranks that it replaces.
constexpr Launcher kTorchrun{
    .name = "torchrun",
    .marker = "TORCHELASTIC_RUN_ID",
    .rank = "RANK",
    .world = "WORLD_SIZE",
    .local_rank = "LOCAL_RANK",
    .local_world = "LOCAL_WORLD_SIZE",
    .job = {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}};
// Version 4's namespace is a short hash that two jobs may share; their servers' ports differ.
constexpr Launcher kOpenMpi{.name = "Open MPI",
                            .marker = "OMPI_COMM_WORLD_SIZE",
                            .rank = "OMPI_COMM_WORLD_RANK",
                            .world = "OMPI_COMM_WORLD_SIZE",
                            .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
                            .local_world = "OMPI_COMM_WORLD_LOCAL_SIZE",
                            .job = {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"}};
// PMI_RANK is no marker, as srun --mpi=pmi2 sets it too. No variable names the job: see
// hydra_proxy.
constexpr Launcher kHydra{.name = "MPICH or Intel MPI",
                          .marker = "MPI_LOCALNRANKS",
                          .rank = "PMI_RANK",
                          .world = "PMI_SIZE",
                          .local_rank = "MPI_LOCALRANKID",
                          .local_world = "MPI_LOCALNRANKS"};
// torchrun's variables, set by a script or by a launcher that imitates it.
constexpr Launcher kScript{.name = "a script",
                           .marker = "RANK",
                           .rank = "RANK",
                           .world = "WORLD_SIZE",
                           .local_rank = "LOCAL_RANK",
                           .local_world = "LOCAL_WORLD_SIZE",
                           .job = {"MASTER_PORT", "MASTER_ADDR"}};
// SLURM_PROCID is no marker, as a batch script has it too, with no other rank running.
constexpr Launcher kSrun{.name = "srun",
                         .marker = "SLURM_STEP_NUM_TASKS",
                         .rank = "SLURM_PROCID",
                         .world = "SLURM_STEP_NUM_TASKS",
                         .local_rank = "SLURM_LOCALID",
                         .hosts = "SLURM_STEP_NUM_NODES",
                         .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"}};

// Of launchers that agree, and that the same ancestors share, the first counts.
constexpr std::array kLaunchers{&kTorchrun, &kScript, &kOpenMpi, &kHydra, &kSrun};

using Launchers = std::vector<const Launcher*>;

Error no_launcher() {
  std::vector<std::string> markers;
  markers.reserve(kLaunchers.size());
  for (const Launcher* launcher : kLaunchers) {
    markers.push_back(fmt::format("{} ({})", launcher->marker, launcher->name));
  }
  return {ErrorCode::invalid_argument,
          fmt::format("no launcher started this process; none of these is set: {}. Start it with "
                      "torchrun, mpirun or srun, or set RANK, WORLD_SIZE and MASTER_PORT.",
                      fmt::join(markers, ", "))};
}

Variables place_of(const Launcher& launcher, const Lookup& lookup) {
  return {{launcher.rank, lookup(launcher.rank).value_or("")},
          {launcher.world, lookup(launcher.world).value_or("")}};
}

Error conflict(const Launcher& one, const Launcher& other, const Lookup& lookup) {
  const auto describe = [&](const Launcher& launcher) {
    return fmt::format("{}={} and {}={} ({})", launcher.rank, lookup(launcher.rank).value_or(""),
                       launcher.world, lookup(launcher.world).value_or(""), launcher.name);
  };
  return {ErrorCode::invalid_argument,
          fmt::format("{} disagree with {}, and nothing shows which started this process. Unset {} "
                      "or {}, whichever is not meant.",
                      describe(one), describe(other), one.marker, other.marker)};
}

/// How many generations back the launcher's variables reach: 0 if this process set them itself.
std::size_t age_of(const Variables& place, const std::vector<Variables>& ancestry) {
  std::size_t age = ancestry.size();
  while (age > 0 && !std::ranges::includes(ancestry[age - 1], place)) --age;
  return age;
}

/// The launcher that started this process. If that is a script which only renames or reorders the
/// ranks of another launcher, that one follows.
Launchers find_launchers(const Lookup& lookup, const Ancestry& ancestry) {
  // Nobody starts mpirun or srun from each of torchrun's ranks.
  if (lookup(kTorchrun.marker)) return {&kTorchrun};
  Launchers found;
  for (const Launcher* launcher : kLaunchers) {
    if (lookup(launcher->marker)) found.push_back(launcher);
  }
  if (found.empty()) throw no_launcher();
  if (found.size() > 1 && !lookup(kScript.world)) std::erase(found, &kScript);
  if (found.size() == 1) return found;

  // A launcher's children inherit the variables of whatever started it, so its own are younger.
  const std::vector<Variables> ancestors = ancestry();
  const auto age = [&](const Launcher* each) { return age_of(place_of(*each, lookup), ancestors); };
  std::ranges::stable_sort(found, {}, age);
  const Launcher& inner = *found[0];
  const auto same_world = [&](const Launcher* other) {
    return lookup(inner.world) == lookup(other->world);
  };
  for (const Launcher* other : found) {
    if (age(other) != age(&inner)) continue;
    if (!same_world(other) || lookup(inner.rank) != lookup(other->rank)) {
      throw conflict(inner, *other, lookup);
    }
  }
  // The ranks' numbers are not compared, since all ranks must come to the same answer.
  found.resize(&inner == &kScript && same_world(found[1]) ? 2 : 1);
  return found;
}

int read_number(const Lookup& lookup, const char* variable, int otherwise, int least = 0,
                int most = INT_MAX) {
  const auto value = variable == nullptr ? std::nullopt : lookup(variable);
  return value ? static_cast<int>(text::parse_integer(*value, variable, least, most)) : otherwise;
}

/// The process that started all of a Hydra job's ranks on this host. It made the socket PMI_FD, so
/// it can be found even if a wrapper script stands between it and the rank.
pid_t hydra_proxy(const Lookup& lookup) {
  const pid_t peer = peer_process(read_number(lookup, "PMI_FD", -1));
  return peer > 0 && peer != ::getpid() ? peer : ::getppid();
}

/// torchrun gives each rank the file RUN/attempt_N/LOCAL_RANK/error.json, where RUN is a new
/// temporary folder. With --log-dir=/dev/null it gives none, and a program may name one of its own.
std::string torchrun_attempt(const Lookup& lookup) {
  const std::filesystem::path file = lookup("TORCHELASTIC_ERROR_FILE").value_or("");
  const std::filesystem::path folder = file.parent_path().parent_path();
  return folder.filename().native().starts_with("attempt_") ? folder.native() : "";
}

/// Fills in the group, and the variables to check if it may be another job's too.
void name_job(Membership& membership, const Launchers& launchers, const Lookup& lookup) {
  Variables job{{kJobVariable, lookup(kJobVariable).value_or("")}};
  std::string& group = membership.group;
  for (const Launcher* launcher : launchers) {
    for (const char* variable : launcher->job) {
      if (variable != nullptr) job[variable] = lookup(variable).value_or("");
    }
    group += fmt::format("{} ", launcher->name);
    if (launcher == &kHydra) group += fmt::format("proxy={} ", hydra_proxy(lookup));
  }
  const Launcher* inner = launchers.front();
  const std::string attempt = inner == &kTorchrun ? torchrun_attempt(lookup) : "";
  for (const auto& [name, value] : job) group += fmt::format("{}={} ", name, value);
  // The end mark keeps a suffix that the caller adds apart from the last value.
  group += attempt + ";";

  if ((inner == &kScript || inner == &kTorchrun) && attempt.empty() && !lookup(kJobVariable)) {
    job[inner->world] = lookup(inner->world).value_or("");
    membership.unnamed_job = std::move(job);
  }
}

cache::Digest random_digest() {
  cache::Digest digest;
  while (::getrandom(&digest, sizeof digest, 0) < 0) {
    if (errno == EINTR) continue;
    throw Error(ErrorCode::system,
                "cannot draw a group name: " + std::generic_category().message(errno));
  }
  return digest;
}

/// Ranks can meet only as one user, in one network namespace of one host.
cache::Digest meeting_ground(std::string_view node) {
  std::error_code ignored;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", ignored);
  return cache::digest({boot_id(), network, std::to_string(::geteuid()), node});
}

/// Negative if no launcher gives one. A bad value is from_env's to refuse.
int launchers_local_rank(const Lookup& lookup) {
  for (const Launcher* launcher : kLaunchers) {
    const auto value = lookup(launcher->local_rank);
    if (!value) continue;
    int place = -1;
    std::from_chars(value->data(), value->data() + value->size(), place);
    return place;
  }
  return -1;
}

Error several_hosts(std::string_view evidence) {
  return {ErrorCode::unsupported,
          fmt::format("this job spans several hosts ({}), and a launcher's variables lead only to "
                      "the ranks of one. Use from_mpi or Communicator::from_all_gather.",
                      evidence)};
}

}  // namespace

bool has_launcher(const Lookup& lookup) {
  return std::ranges::any_of(
      kLaunchers, [&](const Launcher* launcher) { return lookup(launcher->marker).has_value(); });
}

std::vector<Variables> own_ancestry() {
  std::vector<Variables> ancestry;
  for (const pid_t process : own_lineage()) ancestry.push_back(initial_variables(process));
  return ancestry;
}

Membership from_launcher(const Lookup& lookup, const Ancestry& ancestry) {
  const Launchers launchers = find_launchers(lookup, ancestry);
  const auto require = [&](const Launcher& launcher, const char* variable) {
    if (variable == nullptr || lookup(variable)) return;
    throw Error(ErrorCode::invalid_argument, fmt::format("{} is set, as it is by {}, but {} is not",
                                                         launcher.marker, launcher.name, variable));
  };

  const Launcher& inner = *launchers.front();
  require(inner, inner.world);
  require(inner, inner.rank);
  const int world = read_number(lookup, inner.world, 0, 1);
  const int rank = read_number(lookup, inner.rank, 0, 0, world - 1);
  for (const Launcher* launcher : launchers) {
    if (const int here = read_number(lookup, launcher->local_world, world, 1, world);
        here < world) {
      throw several_hosts(fmt::format("{} is {} and {} is {}", launcher->world, world,
                                      launcher->local_world, here));
    }
    if (const int hosts = read_number(lookup, launcher->hosts, 1, 1); hosts > 1) {
      throw several_hosts(fmt::format("{} is {}", launcher->hosts, hosts));
    }
  }
  check_place(rank, world);

  // A lone rank meets nobody, so its job needs no name.
  if (world > 1 && !lookup(kJobVariable)) require(*launchers.back(), launchers.back()->job[0]);
  Membership membership{.rank = rank,
                        .world = world,
                        .local_rank = read_number(lookup, inner.local_rank, rank, 0, world - 1)};
  name_job(membership, launchers, lookup);
  return membership;
}

std::string boot_id() {
  std::array<char, 256> id{};
  const UniqueFd file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (!file || ::read(file.get(), id.data(), id.size() - 1) <= 0)
    ::gethostname(id.data(), id.size() - 1);
  return id.data();
}

Roster from_all_gather(int rank, int world, const AllGather& all_gather, std::string_view node,
                       const Lookup& lookup) {
  check_place(rank, world, kMaxJobWorld);
  if (!all_gather) throw Error(ErrorCode::invalid_argument, "the all-gather callback is empty");

  struct Card {
    cache::Digest token;
    cache::Digest host;
    cache::Digest ground;
    int rank = -1;
    int world = 0;
    int launched_at = -1;  ///< Its place on its host, as its launcher has it.
  };
  const Card mine{random_digest(),
                  cache::digest({boot_id()}),
                  meeting_ground(node),
                  rank,
                  world,
                  lookup ? launchers_local_rank(lookup) : -1};
  // Room for the largest world, in case the callback's is larger than this rank was told.
  std::vector<Card> cards(kMaxJobWorld);
  all_gather(&mine, cards.data(), sizeof mine);

  Roster roster{.group = cards[0].token.hex(), .rank = rank};
  for (int peer = 0; peer < world; ++peer) {
    const Card& card = cards[peer];
    if (card.rank != peer || card.world != world) {
      throw Error(
          ErrorCode::mismatch,
          fmt::format(
              "the all-gather callback gave rank {} of {} where rank {} of {} belongs. It must "
              "gather from every rank, in rank order.",
              card.rank, card.world, peer, world),
          peer);
    }
    const auto first = std::ranges::find(cards, card.ground, &Card::ground);
    roster.hosts.push_back(static_cast<int>(first - cards.begin()));
    if (peer < rank && card.host == mine.host) ++roster.local_rank;
  }
  // Threads, and processes that a task has started itself, all inherit the same place.
  const auto is_unclear = [&](const Card& card) {
    return card.host == mine.host &&
           (card.launched_at < 0 || std::ranges::count_if(
                                        cards,
                                        [&](const Card& other) {
                                          return other.host == card.host &&
                                                 other.launched_at == card.launched_at;
                                        }) > 1);
  };
  if (std::ranges::none_of(cards, is_unclear)) roster.local_rank = mine.launched_at;
  return roster;
}

std::string unique_group() { return random_digest().hex(); }

}  // namespace jitccl::bootstrap
