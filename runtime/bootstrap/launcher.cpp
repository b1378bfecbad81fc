#include "runtime/bootstrap/launcher.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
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

// Innermost first: a launcher's children inherit the variables of whatever started the launcher.
constexpr std::array kLaunchers{&kTorchrun, &kOpenMpi, &kHydra, &kScript, &kSrun};

const Launcher& find_launcher(const Lookup& lookup) {
  // A script that only renames srun's variables knows less than srun does.
  const bool renames_srun = lookup(kSrun.marker) && lookup(kScript.rank) == lookup(kSrun.rank) &&
                            lookup(kScript.world) == lookup(kSrun.world);
  std::string markers;
  for (const Launcher* launcher : kLaunchers) {
    if (lookup(launcher->marker)) return launcher == &kScript && renames_srun ? kSrun : *launcher;
    markers +=
        fmt::format("{}{} ({})", markers.empty() ? "" : ", ", launcher->marker, launcher->name);
  }
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("no launcher started this process; none of these is set: {}. Start it with "
                  "torchrun, mpirun or srun, or set RANK, WORLD_SIZE and MASTER_PORT.",
                  markers));
}

/// The process that started all of a Hydra job's ranks on this host. It made the socket PMI_FD, so
/// it can be found even if a wrapper script stands between it and the rank.
pid_t hydra_proxy(int pmi_fd) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool known = ::getsockopt(pmi_fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
                     peer.pid > 0 && peer.pid != ::getpid();
  return known ? peer.pid : ::getppid();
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

Membership from_launcher(const Lookup& lookup) {
  const Launcher& launcher = find_launcher(lookup);
  const auto require = [&](const char* variable) {
    if (variable == nullptr || lookup(variable)) return;
    throw Error(ErrorCode::invalid_argument, fmt::format("{} is set, as it is by {}, but {} is not",
                                                         launcher.marker, launcher.name, variable));
  };
  const auto number = [&](const char* variable, int otherwise, int least = 0, int most = INT_MAX) {
    const auto value = variable == nullptr ? std::nullopt : lookup(variable);
    return value ? static_cast<int>(text::parse_integer(*value, variable, least, most)) : otherwise;
  };

  require(launcher.world);
  require(launcher.rank);
  const int world = number(launcher.world, 0, 1);
  const int rank = number(launcher.rank, 0, 0, world - 1);
  if (const int here = number(launcher.local_world, world, 1, world); here < world) {
    throw several_hosts(
        fmt::format("{} is {} and {} is {}", launcher.world, world, launcher.local_world, here));
  }
  if (const int hosts = number(launcher.hosts, 1, 1); hosts > 1) {
    throw several_hosts(fmt::format("{} is {}", launcher.hosts, hosts));
  }
  check_place(rank, world);

  // A lone rank meets nobody, so its job needs no name.
  if (world > 1) require(launcher.job[0]);
  std::string group = launcher.name;
  for (const char* variable : launcher.job) {
    if (variable != nullptr)
      group += fmt::format(" {}={}", variable, lookup(variable).value_or(""));
  }
  if (&launcher == &kHydra) group += fmt::format(" proxy={}", hydra_proxy(number("PMI_FD", -1)));
  // The end mark keeps a suffix that the caller adds apart from the last value.
  return {group + ";", rank, world, number(launcher.local_rank, rank, 0, world - 1)};
}

std::string boot_id() {
  std::array<char, 256> id{};
  const UniqueFd file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (!file || ::read(file.get(), id.data(), id.size() - 1) <= 0)
    ::gethostname(id.data(), id.size() - 1);
  return id.data();
}

Roster from_all_gather(int rank, int world, const AllGather& all_gather, std::string_view node) {
  check_place(rank, world, kMaxJobWorld);
  if (!all_gather) throw Error(ErrorCode::invalid_argument, "the all-gather callback is empty");

  struct Card {
    cache::Digest token;
    cache::Digest host;
    cache::Digest ground;
    int rank = -1;
    int world = 0;
  };
  const Card mine{random_digest(), cache::digest({boot_id()}), meeting_ground(node), rank, world};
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
  return roster;
}

std::string unique_group() { return random_digest().hex(); }

}  // namespace jitccl::bootstrap
