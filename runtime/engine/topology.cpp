#include "runtime/engine/topology.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/base/names.hpp"
#include "runtime/base/this_process.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/tuning/agreement.hpp"
#include "templates/abi.cuh"

namespace jitccl {

extern const char* const kSourceDigest;  // The build generates it.

namespace {

struct Tenant {
  std::uint64_t process;
  std::array<char, 16> gpu;
  std::uint64_t communicator;
};

std::mutex tenants_mutex;
/// Never destroyed, since a static object of the caller's may hold a communicator.
auto& tenants() {
  static auto& all = *new std::map<const Tenancy*, Tenant>;
  return all;
}

struct Introduction {
  jit::Family family;
  std::array<char, 16> uuid;
  int multiprocessors;
  int usable_multiprocessors;
  int max_blocks;
  Transport transport;
  std::size_t workspace_bytes;
  std::uint64_t process;
  std::size_t shared_bytes;
  bool trace;
  bool may_be_unchosen;
  bool is_later;
  cache::Digest build;
  bool has_fp8_gemm;
  PciAddress address;
  bool may_tune;
  bool has_links;
  bool is_time_sliced;
};

void check_alike(const Introduction& mine, const Introduction& theirs, int rank, int peer) {
  const auto require_same = [&](std::string_view what, auto own, auto other) {
    if (own == other) return;
    throw Error(ErrorCode::mismatch,
                fmt::format("the ranks need the same {}, but rank {} has {} and rank {} has {}",
                            what, rank, own, peer, other),
                peer);
  };
  check_same_build(mine.build, theirs.build, rank, peer);
  require_same("GPU family", name(mine.family), name(theirs.family));
  require_same("transport", name(mine.transport), name(theirs.transport));
  require_same("trace option", mine.trace, theirs.trace);
  require_same("workspace size", mine.workspace_bytes, theirs.workspace_bytes);
}

/// Anything that starts a GPU runtime makes device 0 the current one. Moving the ranks elsewhere
/// would part them from memory and streams that the caller has there.
void check_devices_were_chosen(const std::vector<Introduction>& all) {
  const auto is_on_first = [&](const Introduction& one) {
    return one.may_be_unchosen && one.uuid == all.front().uuid;
  };
  if (all.size() == 1 || !std::ranges::all_of(all, is_on_first)) return;
  throw Error(ErrorCode::invalid_argument,
              "every rank's current device is GPU 0, though there are others. Set each rank's "
              "device first, or give the option device_index; with 0 the ranks share that GPU.");
}

/// Collective: the slowest link that any rank knows of.
LinkKind agree_on_link(bootstrap::Group& group, const DeviceInfo& device,
                       const std::vector<Introduction>& all) {
  std::vector<PciAddress> others;
  for (const Introduction& theirs : all) {
    if (theirs.uuid != device.uuid) others.push_back(theirs.address);
  }
  if (others.empty()) return LinkKind::unknown;  // That holds for all ranks, or for none.
  const auto slowest_own = [&] {
    return bootstrap::encode(device.links_to ? std::ranges::max(device.links_to(others))
                                             : LinkKind::unknown);
  };
  LinkKind slowest = LinkKind::unknown;
  for (const auto& message : group.gather("find the links", slowest_own)) {
    slowest = std::max(slowest, bootstrap::decode<LinkKind>(message));
  }
  return slowest;
}

/// Two communicators' kernels can wait for their peers at once, and start in either order on each
/// GPU. If each kept the other out somewhere, neither would end. So the later communicator leaves
/// room. One multiprocessor is enough for a fused GEMM, and collectives leave room anyway, unless
/// the GPU is small or shared.
int leaving_room(int blocks, Placement placement) {
  const bool is_small = placement == Placement::shared || blocks <= kLargestUsualGrid;
  return is_small ? (blocks + 1) / 2 : blocks - 1;
}

/// Whether another rank's kernels run on the GPU of `one` at the same time as its own.
bool runs_beside_a_peer(const Introduction& one, const std::vector<Introduction>& all) {
  return std::ranges::count_if(all, [&](const Introduction& other) {
           return other.uuid == one.uuid && (other.process == one.process || !one.is_time_sliced);
         }) > 1;
}

/// A GPU spreads waiting blocks over all its GPCs, and a cluster of 8 blocks, as cuBLASLt launches,
/// may need 8 empty multiprocessors in one. On an H200 it started beside 66 blocks, and not beside
/// 99. So a call's waiting ranks take at most a quarter of the GPU, and two ranks far less, since
/// other communicators may be waiting too.
int waiting_blocks_of(int share) { return std::clamp(share / 4, 1, 8); }

}  // namespace

Tenancy::Tenancy(const bootstrap::Group& group, const DeviceInfo& device) {
  if (group.job_world() == 1) return;  // Its kernels wait for nobody.
  const Tenant own{process_token(), device.uuid, group.board().id()};
  const std::scoped_lock lock(tenants_mutex);
  is_later_ = std::ranges::any_of(tenants(), [&](const auto& entry) {
    const Tenant& other = entry.second;
    return other.process == own.process && other.gpu == own.gpu &&
           other.communicator != own.communicator;
  });
  tenants().emplace(this, own);
}

Tenancy::~Tenancy() {
  const std::scoped_lock lock(tenants_mutex);
  tenants().erase(this);
}

cache::Digest build_of(const Settings& settings) {
  cache::Digest build = cache::digest({kSourceDigest});
  for (const auto& [file, text] : settings.jit.templates)
    build = cache::digest({build.hex(), text});
  return build;
}

void check_same_build(const cache::Digest& own, const cache::Digest& other, int rank, int peer) {
  if (own == other) return;
  throw Error(
      ErrorCode::mismatch,
      fmt::format("rank {} and rank {} run different builds of jitccl. Install the same one "
                  "for every rank.",
                  rank, peer),
      peer);
}

Topology agree_on_topology(bootstrap::Group& group, const DeviceInfo& device,
                           const Settings& settings, const Tenancy& tenancy) {
  const Introduction mine{device.target.family,
                          device.uuid,
                          device.multiprocessors,
                          device.usable_multiprocessors,
                          settings.max_blocks,
                          settings.transport,
                          settings.workspace_bytes,
                          process_token(),
                          device.target.shared_bytes(),
                          settings.trace,
                          device.may_be_unchosen,
                          tenancy.is_later(),
                          build_of(settings),
                          device.target.capabilities().has_fp8_gemm,
                          device.address,
                          !settings.tuning.is_off && !settings.trace && !device.target.is_simulated,
                          static_cast<bool>(device.links_to),
                          device.is_time_sliced};
  std::vector<Introduction> all;
  for (const auto& message : group.gather("set-up", [&] { return bootstrap::encode(mine); })) {
    all.push_back(bootstrap::decode<Introduction>(message));
  }

  Topology topology{.family = mine.family, .world = group.world(), .max_blocks = kMaxBlocks};
  topology.shared_bytes = std::ranges::min(all, {}, &Introduction::shared_bytes).shared_bytes;
  topology.has_fp8_gemm = std::ranges::all_of(all, &Introduction::has_fp8_gemm);
  topology.ranks_in_process =
      static_cast<int>(std::ranges::count(all, mine.process, &Introduction::process));
  for (int peer = 0; peer < group.world(); ++peer) {
    const Introduction& theirs = all[peer];
    check_alike(mine, theirs, group.name_of(group.rank()), group.name_of(peer));
    // Blocks that wait for each other must all be resident, whatever the other ranks launch.
    const auto sharers =
        static_cast<int>(std::ranges::count(all, theirs.uuid, &Introduction::uuid));
    const int share = std::max(theirs.multiprocessors / sharers, 1);
    topology.max_blocks =
        std::min({topology.max_blocks, share, theirs.usable_multiprocessors, theirs.max_blocks});
    if (sharers > 1) topology.placement = Placement::shared;
    if (theirs.usable_multiprocessors <= share) continue;
    topology.contended = true;
    if (runs_beside_a_peer(theirs, all))
      topology.waiting_blocks = std::min(topology.waiting_blocks, waiting_blocks_of(share));
  }
  check_devices_were_chosen(all);
  topology.link = agree_on_link(group, device, all);
  topology.has_links = std::ranges::all_of(all, &Introduction::has_links) &&
                       std::ranges::count(all, mine.uuid, &Introduction::uuid) < group.world();
  if (std::ranges::any_of(all, &Introduction::is_later)) {
    topology.max_blocks = leaving_room(topology.max_blocks, topology.placement);
  }
  tuning::agree_on_rules(group, settings.tuning, device.name, topology);
  // Ranks that share a GPU have rules from timings already, and would disturb each other's.
  topology.tunes_itself = topology.tuning_file.empty() && topology.world > 1 &&
                          topology.placement == Placement::separate &&
                          std::ranges::all_of(all, &Introduction::may_tune);
  return topology;
}

}  // namespace jitccl
