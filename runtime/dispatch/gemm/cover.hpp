#pragma once

// Which tiling covers a product at the least cost, and how.

#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/dispatch/plan.hpp"

namespace jitccl::gemm {

/// A unit is the tiles of one cluster.
struct Cover {
  Tiling tiling;
  std::size_t rows;  ///< A tile's, as is the next.
  std::size_t columns;
  std::size_t down;   ///< Units in a shard's height.
  std::size_t slots;  ///< Units under way at one time.
  std::size_t rounds;
  double cost;

  /// The units under way at one time then make about a square, which needs the fewest loads.
  [[nodiscard]] int band() const;
};

bool can_use(const Topology& topology, const Tiling& tiling, bool fp8);
/// A kernel that waits for peers has to get on with any one multiprocessor that others leave free.
inline int usual_cluster(const TileCandidate& candidate, Algorithm algorithm) {
  return algorithm == Algorithm::unfused ? candidate.tiling.cluster : 1;
}
/// Those that the built-in rules choose from, each with the cost of its products.
std::vector<TileCandidate> usable_tilings(const Topology& topology, const Request& request,
                                          Algorithm algorithm);
/// Throws if no tiling has the values that the request sets.
Cover cheapest(const Topology& topology, Request request, Algorithm algorithm);

}  // namespace jitccl::gemm
