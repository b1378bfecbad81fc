#include "runtime/dispatch/gemm/plan.hpp"

#include <fmt/core.h>

#include "runtime/dispatch/gemm/cover.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/registry.hpp"

namespace jitccl::gemm {
namespace {

/// Where ranks share a GPU, hiding the communication is worth this much more computation.
constexpr double kFusingSlack = 1.12;
/// A fused kernel's communication takes about this much more from its computation.
constexpr double kFusingTax = 1.04;
/// The push is for decoding. These are the largest products that it gets unasked.
constexpr std::size_t kMostPushedRows = 128;
constexpr std::size_t kMostPushedBytes = 2 * kMiB;
/// Beyond this much for each block, the collective's many threads send faster than a GEMM's few.
constexpr std::size_t kMostPushedByABlock = 48 * kKiB;

struct Decision {
  Algorithm algorithm;
  Cover cover;
  std::string_view reason;
  int line = 0;
};

bool is_offered(const Operation& op, const Topology& topology, Algorithm algorithm) {
  return algorithm == Algorithm::unfused || (op.has(algorithm) && topology.world > 1);
}

/// What a push sends to each peer.
std::size_t pushed_bytes(const Operation& op, const Topology& topology, const Request& request) {
  const std::size_t rows =
      of(op).scatters_output ? request.rows_of_a_shard(topology.world) : request.bytes;
  return rows * request.product.n * 2;
}

bool gains_from_push(const Operation& op, const Topology& topology, const Request& request) {
  if (!op.has(Algorithm::push) || request.bytes > kMostPushedRows) return false;
  const std::size_t each = pushed_bytes(op, topology, request);
  const std::size_t all = each * (topology.world - 1);
  if (of(op).scatters_output) return all <= kMostPushedBytes;
  // It sends more than an all-reduce in two stages does, which counts most on a slow link.
  if (topology.is_on_pcie()) {
    return jitccl::plan(kAllReduce, topology, {each}).method->algorithm == Algorithm::push;
  }
  return all <= std::min(kMostPushedBytes, kMostPushedByABlock * topology.max_blocks);
}

/// The bytes that a GPU can send to all its peers in a nanosecond, from published measurements.
double speed_of_links(const Topology& topology) {
  switch (topology.likely_link()) {
    case LinkKind::xgmi:
      return 48.0 * (topology.world - 1);
    case LinkKind::pcie_switch:
      return 24;
    case LinkKind::host_bridge:
      return 12;
    default:
      return topology.family == jit::Family::sm80 ? 240 : 370;
  }
}

/// Whether a fused kernel, whose tiles keep within the shards, ends before the unfused pair.
bool gains_from_fusing(const Operation& op, const Topology& topology, const Request& request,
                       const Cover& fused, const Cover& unfused) {
  if (topology.placement == Placement::shared) return fused.cost <= kFusingSlack * unfused.cost;
  const Product& product = request.product;
  const std::size_t row_bytes =
      of(op).gathers_input ? product.k * (product.fp8 ? 1 : 2) : product.n * 2;
  // The second half of an all-reduce is hidden by neither.
  const auto bytes = static_cast<double>(request.rows_of_a_shard(topology.world) * row_bytes *
                                         (topology.world - 1));
  const double sending = bytes / speed_of_links(topology);
  const double computing = kFusingTax * fused.cost;
  const double unhidden =
      std::min(sending, computing) / static_cast<double>(std::max<std::size_t>(fused.rounds, 1));
  return std::max(sending, computing) + unhidden < unfused.cost + sending;
}

bool can_follow(const TunedRule& rule, const Topology& topology, const Request& request) {
  return rule.product.fp8 == request.product.fp8 && matches(rule.tiling, request.tiling) &&
         (request.algorithm == Algorithm::automatic || request.algorithm == rule.algorithm) &&
         suits(rule.tiling, request.layout) && can_use(topology, rule.tiling, rule.product.fp8);
}

Decision decide(const Operation& op, const Topology& topology, Request request) {
  using enum Algorithm;
  const auto decision = [&](Algorithm algorithm, std::string_view reason, int line = 0) {
    return Decision{algorithm, cheapest(topology, request, algorithm), reason, line};
  };
  const auto has_room = [&](Algorithm algorithm) {
    return algorithm != push ||
           pushed_bytes(op, topology, request) <= topology.mailbox_rows * kPackBytes;
  };
  for (const TunedRule& rule : tuned_rules(op, topology)) {
    if (rule.product == request.product && request.bytes >= rule.min_bytes &&
        request.bytes <= rule.max_bytes && can_follow(rule, topology, request) &&
        has_room(rule.algorithm)) {
      request.tiling = rule.tiling;
      return decision(rule.algorithm, "a tuned rule says so", rule.line);
    }
  }
  if (request.algorithm != automatic) {
    if (!has_room(op.method(request.algorithm).algorithm)) {
      return decision(unfused, "the mailbox has no room to push the product");
    }
    return decision(request.algorithm, "that was asked for");
  }
  if (!is_offered(op, topology, fused))
    return decision(unfused, "there is no communication to hide");
  if (gains_from_push(op, topology, request) && has_room(push)) {
    return decision(push, "the product has few rows");
  }
  const Decision pair =
      decision(unfused, "a fused kernel would lose more time on its tiles than it could hide");
  const Decision whole =
      decision(fused, "each block has several tiles, whose computation hides the communication");
  if (whole.cover.rounds < 2) {
    return {unfused, pair.cover, "a block would have one tile, so nothing could overlap"};
  }
  return gains_from_fusing(op, topology, request, whole.cover, pair.cover) ? whole : pair;
}

}  // namespace

Plan plan(const Operation& op, const Topology& topology, const Request& request) {
  const auto [algorithm, cover, reason, line] = decide(op, topology, request);
  return {.method = &op.method(algorithm),
          .blocks = static_cast<int>(cover.slots) * cover.tiling.cluster,
          .line = line,
          .tiling = cover.tiling,
          .band = cover.band(),
          .tile_rows = static_cast<int>(cover.rows),
          .tile_columns = static_cast<int>(cover.columns)};
}

std::string explain(const Operation& op, const Topology& topology, const Request& request) {
  const auto [algorithm, cover, reason, line] = decide(op, topology, request);
  std::string form = "one fused kernel";
  if (algorithm == Algorithm::push) form = "one kernel that pushes each finished tile to the peers";
  if (algorithm == Algorithm::unfused) {
    form = is_offered(op, topology, Algorithm::fused)
               ? fmt::format("the unfused pair, gemm and {}", of(op).collective->name)
               : "the plain GEMM";
  }
  const std::string origin =
      line != 0 ? fmt::format("the tuning file {}, line {}", topology.tuning_file, line)
                : "the built-in costs of tiles";
  return fmt::format(
      "{}, as {}; the tiling, {} round{} of {}x{} on {} multiprocessors, comes from {}", form,
      reason, cover.rounds, cover.rounds == 1 ? "" : "s", cover.rows, cover.columns,
      topology.max_blocks, origin);
}

std::vector<Choice> reachable_choices(const Operation& op, const Topology& topology,
                                      const Request& request) {
  std::vector<Choice> choices;
  for (const AlgorithmRow& method : op.algorithms) {
    const Algorithm algorithm = method.algorithm;
    const bool stands_in = request.algorithm == Algorithm::push && algorithm == Algorithm::unfused;
    if (request.algorithm == Algorithm::automatic ? !is_offered(op, topology, algorithm)
                                                  : request.algorithm != algorithm && !stands_in) {
      continue;
    }
    for (const TileCandidate& usable : usable_tilings(topology, request, algorithm)) {
      choices.push_back({.algorithm = algorithm, .tiling = usable.tiling});
    }
  }
  for (const TunedRule& rule : tuned_rules(op, topology)) {
    if (can_follow(rule, topology, request)) choices.push_back(rule.choice());
  }
  return choices;
}

std::vector<Choice> candidates(const Operation& op, const Topology& topology, bool fp8) {
  std::vector<Choice> choices;
  for (const AlgorithmRow& method : op.algorithms) {
    for (const TileCandidate& candidate : tile_candidates(topology.family, fp8)) {
      if (method.algorithm == Algorithm::push && !candidate.pushes) continue;
      for (const int more : {0, -1, 1}) {
        Tiling tiling = candidate.tiling;
        tiling.stages += more;
        tiling.cluster = usual_cluster(candidate, method.algorithm);
        for (; tiling.cluster >= 1; --tiling.cluster) {
          if (!can_use(topology, tiling, fp8)) continue;
          choices.push_back({.algorithm = method.algorithm, .tiling = tiling});
        }
      }
    }
  }
  return choices;
}

}  // namespace jitccl::gemm
