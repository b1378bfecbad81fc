#include "runtime/dispatch/gemm/plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"

namespace jitccl::gemm {
namespace {

/// Where a cluster would share its weights, blocks that fetch their own cost this much more. On an
/// H100 the two are level, so this only breaks the tie in favour of less traffic.
constexpr double kLonePenalty = 1.01;
/// Hiding the communication is taken to be worth this much more computation.
constexpr double kFusingSlack = 1.05;

std::size_t ceil_div(std::size_t count, std::size_t step) { return (count + step - 1) / step; }

std::size_t limit_of(const Topology& topology) {
  return topology.shared_bytes != 0 ? topology.shared_bytes
                                    : jit::parse_target(name(topology.family)).shared_bytes();
}

/// A cluster needs neighbouring multiprocessors, which other ranks' waiting blocks could split.
bool can_use(const Topology& topology, const Tiling& tiling, bool fp8) {
  return (!fp8 || topology.has_fp8_gemm) &&
         can_run(topology.family, tiling, fp8, limit_of(topology)) &&
         (tiling.cluster == 1 || (!topology.contended && topology.max_blocks >= tiling.cluster));
}

/// A fused kernel has to get on with any one multiprocessor that other kernels leave free.
int usual_cluster(const TileCandidate& candidate, bool fused) {
  return fused ? 1 : candidate.tiling.cluster;
}

/// Calls `take(tiling, cost)` for each that the built-in rules choose from.
template <class Take>
void each_tiling(const Topology& topology, const Request& request, bool fused, Take take) {
  const Tiling& wanted = request.tiling;
  const bool fp8 = request.product.fp8;
  const bool is_open = wanted == Tiling{};
  for (const TileCandidate& candidate : tile_candidates(topology.family, fp8)) {
    if (fused && !candidate.fuses && is_open) continue;
    Tiling tiling = candidate.tiling;
    if (wanted.stages != 0) tiling.stages = wanted.stages;
    const int usual = usual_cluster(candidate, fused);
    for (tiling.cluster = 1; tiling.cluster <= std::clamp(wanted.cluster, usual, kMaxCluster);
         ++tiling.cluster) {
      if (!matches(tiling, wanted) || !can_use(topology, tiling, fp8)) continue;
      take(tiling, candidate.cost * (tiling.cluster < candidate.tiling.cluster ? kLonePenalty : 1));
    }
  }
}

/// How a tiling covers a product. A unit is the tiles of one cluster.
struct Cover {
  Cover(const Topology& topology, const Request& request, const Tiling& shape, bool fused)
      : tiling(shape) {
    const std::size_t shards = fused ? topology.world : 1;
    down = ceil_div(ceil_div(request.bytes, shards), shape.m * shape.cluster);
    const std::size_t units = shards * down * ceil_div(request.product.n, shape.n);
    slots = std::clamp<std::size_t>(units, 1, topology.max_blocks / shape.cluster);
    rounds = ceil_div(units, slots);
  }

  /// The units under way at one time then make about a square, which needs the fewest loads.
  [[nodiscard]] int band() const {
    const double square =
        std::sqrt(static_cast<double>(slots) * tiling.n / tiling.m / tiling.cluster);
    const std::size_t bands = ceil_div(down, std::max<std::size_t>(std::lround(square), 1));
    return static_cast<int>(bands == 0 ? 1 : ceil_div(down, bands));
  }

  Tiling tiling;
  std::size_t down;
  std::size_t slots;
  std::size_t rounds;
  double cost = 0;
};

Cover cheapest(const Topology& topology, const Request& request, bool fused) {
  if (request.product.fp8 && !topology.has_fp8_gemm) refuse_fp8("this GPU");
  std::optional<Cover> best;
  each_tiling(topology, request, fused, [&](const Tiling& tiling, double cost) {
    Cover cover(topology, request, tiling, fused);
    cover.cost = cost * static_cast<double>(cover.rounds);
    if (!best || cover.cost < best->cost) best = cover;
  });
  if (!best)
    refuse_tiling(topology.family, request.tiling, request.product.fp8, limit_of(topology));
  return *best;
}

struct Decision {
  bool fused;
  Cover cover;
  std::string_view reason;
  int line = 0;
};

bool may_fuse(const Operation& op, const Topology& topology) {
  return op.has(Algorithm::fused) && topology.world > 1;
}

bool can_follow(const TunedRule& rule, const Topology& topology, const Request& request) {
  return rule.product.fp8 == request.product.fp8 && matches(rule.tiling, request.tiling) &&
         (request.algorithm == Algorithm::automatic || request.algorithm == rule.algorithm) &&
         can_use(topology, rule.tiling, rule.product.fp8);
}

Decision decide(const Operation& op, const Topology& topology, const Request& request) {
  for (const TunedRule& rule : tuned_rules(op, topology)) {
    if (rule.product == request.product && request.bytes >= rule.min_bytes &&
        request.bytes <= rule.max_bytes && can_follow(rule, topology, request)) {
      const bool fused = rule.algorithm == Algorithm::fused;
      return {fused, {topology, request, rule.tiling, fused}, "a tuned rule says so", rule.line};
    }
  }
  if (request.algorithm != Algorithm::automatic) {
    const bool fused = op.method(request.algorithm).algorithm == Algorithm::fused;
    return {fused, cheapest(topology, request, fused), "that was asked for"};
  }
  const Cover plain = cheapest(topology, request, false);
  if (!may_fuse(op, topology)) return {false, plain, "there is no communication to hide"};
  const Cover fused = cheapest(topology, request, true);
  if (fused.cost > kFusingSlack * plain.cost) {
    return {false, plain, "a rank's shard has too few rows to fill a fused kernel's tiles"};
  }
  if (fused.rounds < 2) {
    return {false, plain, "a block would have one tile, so nothing could overlap"};
  }
  return {true, fused, "each block has several tiles, whose computation hides the communication"};
}

}  // namespace

Plan plan(const Operation& op, const Topology& topology, const Request& request) {
  const auto [fused, cover, reason, line] = decide(op, topology, request);
  return {.method = &op.method(fused ? Algorithm::fused : Algorithm::unfused),
          .blocks = static_cast<int>(cover.slots) * cover.tiling.cluster,
          .line = line,
          .tiling = cover.tiling,
          .band = cover.band()};
}

std::string explain(const Operation& op, const Topology& topology, const Request& request) {
  const auto [fused, cover, reason, line] = decide(op, topology, request);
  std::string form = fused ? "one fused kernel" : "the plain GEMM";
  if (!fused && may_fuse(op, topology)) {
    form = fmt::format("the unfused pair, gemm and {}", of(op).collective->name);
  }
  const std::string origin =
      line != 0 ? fmt::format("the tuning file {}, line {}", topology.tuning_file, line)
                : "the built-in costs of tiles";
  return fmt::format("{}, as {}; the tiling, {} round{} on {} multiprocessors, comes from {}", form,
                     reason, cover.rounds, cover.rounds == 1 ? "" : "s", topology.max_blocks,
                     origin);
}

std::vector<Choice> reachable_choices(const Operation& op, const Topology& topology,
                                      const Request& request) {
  std::vector<Choice> choices;
  for (const AlgorithmRow& method : op.algorithms) {
    const bool fused = method.algorithm == Algorithm::fused;
    if (request.algorithm == Algorithm::automatic ? fused && !may_fuse(op, topology)
                                                  : request.algorithm != method.algorithm) {
      continue;
    }
    each_tiling(topology, request, fused, [&](const Tiling& tiling, double /*cost*/) {
      choices.push_back({.algorithm = method.algorithm, .tiling = tiling});
    });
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
      for (const int more : {0, -1, 1}) {
        Tiling tiling = candidate.tiling;
        tiling.stages += more;
        tiling.cluster = usual_cluster(candidate, method.algorithm == Algorithm::fused);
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
