#include "runtime/dispatch/gemm/cover.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime/base/fingerprint.hpp"
#include "runtime/base/names.hpp"

namespace jitccl::gemm {
namespace {

/// A product of more rounds fills the multiprocessors anyway.
constexpr std::size_t kMostCutRounds = 4;

/// The cost of two things that overlap, but for a share of the shorter.
double overlapped(double one, double other) {
  constexpr double kUnhidden = 0.34;
  return std::max(one, other) + kUnhidden * std::min(one, other);
}

std::size_t limit_of(const Topology& topology) {
  return topology.shared_bytes != 0 ? topology.shared_bytes
                                    : jit::parse_target(name(topology.family)).shared_bytes();
}

/// A tile is cut down where that gives more blocks one, or spares them loads.
Cover cover_with(const Topology& topology, const Request& request, const TileCandidate& candidate,
                 std::size_t shards) {
  const Tiling& tiling = candidate.tiling;
  const std::size_t m = shards == 1 ? request.bytes : request.rows_of_a_shard(topology.world);
  const std::size_t n = request.product.n / (request.is_gated ? 2 : 1);
  const std::size_t most_slots = topology.max_blocks / tiling.cluster;
  const LoadCosts& costs = load_costs(topology.family);
  const std::size_t depth = request.product.k / (request.product.fp8 ? 128 : 64) + 1;
  const auto slabs = static_cast<double>((request.is_gated ? 2 : 1) * depth);
  const auto loads = [&](std::size_t rows, std::size_t columns, std::size_t slots) {
    return std::max(
        costs.row * static_cast<double>(rows) + costs.column * static_cast<double>(columns),
        costs.row_from_cache * static_cast<double>(slots * (tiling.cluster * rows + columns)));
  };
  const auto cover = [&](std::size_t rows, std::size_t columns) {
    const std::size_t down = ceil_div(m, rows * tiling.cluster);
    const std::size_t units = shards * down * ceil_div(n, columns);
    const std::size_t slots = std::clamp<std::size_t>(units, 1, most_slots);
    const std::size_t rounds = ceil_div(units, slots);
    const double step = overlapped(loads(rows, columns, slots), candidate.cost);
    const double cost =
        static_cast<double>(rounds) * slabs * step + (tiling.cluster > 1 ? costs.cluster : 0);
    return Cover{tiling, rows, columns, down, slots, rounds, cost};
  };
  // TMA takes longer over rows that do not exist than over those that do.
  const std::size_t height =
      m == 0 || costs.row == 0
          ? tiling.m
          : std::min<std::size_t>(round_up(ceil_div(m, tiling.cluster), 8), tiling.m);
  Cover best = cover(height, tiling.n);
  if (best.rounds == 0 || costs.row == 0 || best.rounds > kMostCutRounds) return best;
  // A tile has whole panels of a weight that is stored [K, N], and lies in one block of scales.
  const bool may_narrow = request.layout == WeightLayout::nk && !request.has_weight_blocks;
  const std::size_t step = 8 * tiling.cluster;
  const std::size_t fewest = best.down * tiling.cluster;
  for (const std::size_t parts : {1, 2}) {
    const std::size_t rows = round_up(ceil_div(m, fewest * parts), 8);
    for (std::size_t columns = tiling.n; columns >= (may_narrow ? step : tiling.n);
         columns -= step) {
      if (const Cover cut = cover(rows, columns); cut.cost < best.cost) best = cut;
    }
  }
  return best;
}

Cover search(const Topology& topology, const Request& request) {
  if (request.product.fp8 && !topology.has_fp8_gemm) refuse_fp8("this GPU");
  const std::size_t shards = request.algorithm == Algorithm::fused ? topology.world : 1;
  std::optional<Cover> best;
  for (const TileCandidate& candidate : usable_tilings(topology, request, request.algorithm)) {
    const Cover cover = cover_with(topology, request, candidate, shards);
    if (!best || cover.cost < best->cost) best = cover;
  }
  if (!best) {
    refuse_tiling(topology.family, request.tiling, request.product.fp8, limit_of(topology),
                  request.layout);
  }
  return *best;
}

}  // namespace

int Cover::band() const {
  const double square =
      std::sqrt(static_cast<double>(slots * columns) / static_cast<double>(rows * tiling.cluster));
  const std::size_t bands = ceil_div(down, std::max<std::size_t>(std::lround(square), 1));
  return static_cast<int>(bands == 0 ? 1 : ceil_div(down, bands));
}

bool can_use(const Topology& topology, const Tiling& tiling, bool fp8) {
  // A cluster needs neighbouring multiprocessors, which other ranks' waiting blocks could split.
  return (!fp8 || topology.has_fp8_gemm) &&
         can_run(topology.family, tiling, fp8, limit_of(topology)) &&
         (tiling.cluster == 1 || (!topology.contended && topology.max_blocks >= tiling.cluster));
}

std::vector<TileCandidate> usable_tilings(const Topology& topology, const Request& request,
                                          Algorithm algorithm) {
  const Tiling& wanted = request.tiling;
  const bool fp8 = request.product.fp8;
  std::vector<TileCandidate> usable;
  for (const TileCandidate& candidate : tile_candidates(topology.family, fp8)) {
    const bool is_usual = algorithm == Algorithm::unfused ||
                          (algorithm == Algorithm::fused ? candidate.fuses : candidate.pushes);
    if (((!is_usual || candidate.needs_asking) && wanted == Tiling{}) ||
        !suits(candidate.tiling, request.layout))
      continue;
    Tiling tiling = candidate.tiling;
    if (wanted.stages != 0) tiling.stages = wanted.stages;
    const int most = std::clamp(wanted.cluster, usual_cluster(candidate, algorithm), kMaxCluster);
    for (tiling.cluster = 1; tiling.cluster <= most; ++tiling.cluster) {
      if (!matches(tiling, wanted) || !can_use(topology, tiling, fp8)) continue;
      usable.push_back({tiling, candidate.cost});
    }
  }
  return usable;
}

Cover cheapest(const Topology& topology, Request request, Algorithm algorithm) {
  request.algorithm = algorithm;
  // A search takes about as long as a launch, and a program has few shapes.
  const std::tuple key(request, topology.family, topology.world, topology.max_blocks,
                       topology.contended, topology.shared_bytes, topology.has_fp8_gemm);
  thread_local std::vector<std::optional<std::pair<std::remove_const_t<decltype(key)>, Cover>>>
      recent(256);
  auto& known = recent[fingerprint({request.bytes, request.product.n, request.product.k,
                                    static_cast<u64>(algorithm)}) /
                       2 % recent.size()];
  if (!known || known->first != key) known = {key, search(topology, request)};
  return known->second;
}

}  // namespace jitccl::gemm
