#include "runtime/multinode/assembly.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "cache/key.hpp"
#include "runtime/base/deadline.hpp"
#include "runtime/base/log.hpp"
#include "runtime/engine/topology.hpp"
#include "runtime/multinode/job.hpp"
#include "runtime/multinode/multinode.hpp"

namespace jitccl::multinode {
namespace {

using bootstrap::Roster;

static_assert(kMaxJobRanks == bootstrap::kMaxJobWorld);
/// The local engine's kernels take a message through this much in pieces.
constexpr std::size_t kLocalWorkspaceBytes = 16 * kMiB;

struct Introduction {
  std::size_t workspace_bytes;
  cache::Digest build;
  cache::Digest gpu;  ///< As NCCL tells them apart.
  NetworkMaker::Id rail;
  NetworkMaker::Id everyone;
};

std::shared_ptr<Engine> make_node(const Roster& roster, const Layout& layout,
                                  const Settings& settings, const Sources& sources) {
  const int node = layout.node_of(roster.rank);
  const std::span<const int> names = layout.ranks_of(node);
  const bootstrap::Membership membership{
      .group = fmt::format("{}/{}/{}", roster.group, layout.node_size(), node),
      .rank = layout.local_rank_of(roster.rank),
      .world = layout.node_size(),
      .local_rank = roster.local_rank,
      .names = {names.begin(), names.end()},
      .job_world = layout.world()};
  return std::make_shared<Engine>(membership, settings,
                                  [&] { return sources.open_device(roster.local_rank); });
}

std::unique_ptr<Engine> make_local(const Engine& engine, Settings settings) {
  settings.workspace_bytes = std::min(settings.workspace_bytes, kLocalWorkspaceBytes);
  settings.transport = Transport::automatic;
  settings.max_blocks = engine.topology.max_blocks;
  settings.trace = false;
  return std::make_unique<Engine>(bootstrap::Membership{bootstrap::unique_group()}, settings,
                                  [&] { return engine.device; });
}

void check_alike(const std::vector<Introduction>& all) {
  for (int rank = 1; rank < std::ssize(all); ++rank) {
    check_same_build(all[0].build, all[rank].build, 0, rank);
    if (all[rank].workspace_bytes == all[0].workspace_bytes) continue;
    throw Error(
        ErrorCode::mismatch,
        fmt::format("the ranks need the same workspace size, but rank 0 has {} and rank {} has {}",
                    all[0].workspace_bytes, rank, all[rank].workspace_bytes),
        rank);
  }
}

std::shared_ptr<Engine> make_multinode(const Job& job, const Roster& roster, const Layout& layout,
                                       const Settings& settings, const Sources& sources) {
  const int rank = roster.rank;
  const int node = layout.node_of(rank);
  std::shared_ptr<Engine> engine;
  std::unique_ptr<NetworkMaker> maker;
  const auto all = job.gather([&] {
    engine = make_node(roster, layout, settings, sources);
    maker = sources.open_network(engine->device, settings);
    const auto& uuid = engine->device->info().uuid;
    return Introduction{
        settings.workspace_bytes, build_of(settings),
        cache::digest({settings.nccl_host.empty() ? bootstrap::boot_id() : settings.nccl_host,
                       std::string_view(uuid.data(), uuid.size())}),
        node == 0 ? maker->make_id() : NetworkMaker::Id{},
        rank == 0 && layout.node_size() > 1 ? maker->make_id() : NetworkMaker::Id{}};
  });
  check_alike(all);
  const bool shares_a_gpu = std::ranges::any_of(all, [&](const Introduction& one) {
    return std::ranges::count(all, one.gpu, &Introduction::gpu) > 1;
  });

  Multinode::Parts parts{.layout = layout, .rank = rank, .open_network = sources.open_network};
  job.together([&] {
    parts.rail =
        maker->connect(all[layout.ranks()[layout.local_rank_of(rank)]].rail, node, layout.nodes());
  });
  if (layout.node_size() > 1 && !shares_a_gpu) {
    job.together([&] { parts.everyone = maker->connect(all[0].everyone, rank, layout.world()); });
  }
  job.together([&] {
    engine->group.together(
        "set-up", [&] { parts.local = make_local(*engine, settings); },
        settings.timeout + kSlowStart);
    engine->multinode = std::make_shared<Multinode>(*engine, std::move(parts));
  });
  job.together([&] { engine->multinode->test_rails(); });
  log(LogLevel::info, fmt::format("rank {} is on node {} of {}, which have {} ranks each", rank,
                                  node, layout.nodes(), layout.node_size()));
  return engine;
}

/// While `error` is being handled: rethrows it, unless smaller nodes may help.
Error accept(const Unreachable& error, int node_size, const Settings& settings) {
  if (node_size == 1 || settings.transport != Transport::automatic) throw;
  log(LogLevel::warning, fmt::format("{}\nTrying smaller nodes, joined by NCCL.", error.what()));
  return error;
}

/// Ranks that cannot map each other's memory try again in smaller nodes, down to one rank each.
std::shared_ptr<Engine> assemble(const Roster& roster, const bootstrap::AllGather& all_gather,
                                 const Settings& settings, const Sources& sources, int most,
                                 std::optional<Error> unreachable) {
  while (true) {
    const Layout layout(roster.hosts, most);
    try {
      if (layout.nodes() == 1) return make_node(roster, layout, settings, sources);
      return make_multinode(Job(layout.world(), all_gather), roster, layout, settings, sources);
    } catch (const Unreachable& error) {
      unreachable = accept(error, layout.node_size(), settings);
      most = layout.node_size() - 1;
    } catch (const Error& error) {
      if (!unreachable) throw;
      throw Error(unreachable->code(),
                  fmt::format("{}\nNCCL cannot stand in: {}", unreachable->what(), error.what()),
                  unreachable->rank());
    }
  }
}

}  // namespace

std::shared_ptr<Engine> assemble(int rank, int world, const bootstrap::AllGather& all_gather,
                                 const Settings& settings, const Sources& sources) {
  return assemble(
      bootstrap::from_all_gather(rank, world, all_gather, settings.node, environment_variable),
      all_gather, settings, sources, kMaxRanks, {});
}

std::shared_ptr<Engine> assemble(const bootstrap::Membership& membership, const Settings& settings,
                                 const Sources& sources) {
  std::optional<Error> unreachable;
  if (settings.node.empty()) {
    try {
      return std::make_shared<Engine>(membership, settings,
                                      [&] { return sources.open_device(membership.local_rank); });
    } catch (const Unreachable& error) {
      unreachable = accept(error, membership.world, settings);
    }
  }
  bootstrap::Membership whole = membership;
  whole.group += "/all";
  bootstrap::Group group(whole, settings.timeout);
  const bootstrap::AllGather all_gather = [&](const void* mine, void* all, std::size_t bytes) {
    const auto own = [&] {
      return bootstrap::Message{std::string(static_cast<const char*>(mine), bytes)};
    };
    for (const auto& message : group.gather("set-up", own, 2 * (settings.timeout + kSlowStart))) {
      all = std::copy_n(message.bytes.begin(), std::min(bytes, message.bytes.size()),
                        static_cast<char*>(all));
    }
  };
  Roster roster =
      bootstrap::from_all_gather(membership.rank, membership.world, all_gather, settings.node);
  roster.local_rank = membership.local_rank;
  return assemble(roster, all_gather, settings, sources,
                  unreachable ? membership.world - 1 : kMaxRanks, unreachable);
}

}  // namespace jitccl::multinode
