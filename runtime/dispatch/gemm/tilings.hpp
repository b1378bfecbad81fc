#pragma once

// The tilings that each family's main loop has, and what they need of a launch.

#include <span>
#include <string>

#include "runtime/dispatch/operation.hpp"

namespace jitccl::gemm {

inline std::size_t ceil_div(std::size_t count, std::size_t step) {
  return (count + step - 1) / step;
}
inline std::size_t round_up(std::size_t count, std::size_t step) {
  return ceil_div(count, step) * step;
}

struct TileCandidate {
  Tiling tiling;  ///< With its usual stages, and the largest cluster that is worth trying.
  double cost;    ///< Of multiplying one tile, relative to the family's others.
  /// The dispatcher may pick it for these too, beside the plain GEMM.
  bool fuses = false;
  bool pushes = false;
  bool needs_asking = false;  ///< Only an option or a tuned rule picks it.
};

std::span<const TileCandidate> tile_candidates(jit::Family family, bool fp8);

/// What loading costs, in the units of the tiles. It is zero where that has not been measured.
struct LoadCosts {
  double row = 0;             ///< Each row of the input that a multiprocessor takes in.
  double column = 0;          ///< Each column of the weight, which comes from farther away.
  double row_from_cache = 0;  ///< Each of either that L2 gives to any of them.
  double cluster = 0;         ///< Once for a launch that has clusters.
};
const LoadCosts& load_costs(jit::Family family);

/// The family whose main loop a target runs.
jit::Family loop_of(const jit::Target& target);
/// The tiling that the target's main loop is compiled with.
Tiling compiled_tiling(const jit::Target& target, const Tiling& tiling, bool fp8);
std::size_t shared_bytes(jit::Family family, const Tiling& tiling, bool fp8);
int threads_of(const jit::Target& target, const Tiling& tiling);

inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxCluster = 2;

/// Whether the main loop has this tiling, and it fits in `limit` bytes.
bool can_run(jit::Family family, const Tiling& tiling, bool fp8, std::size_t limit);
/// A weight that is stored [K, N] is read in panels of 64 columns, and at most 64 rows.
inline bool suits(const Tiling& tiling, WeightLayout layout) {
  return layout == WeightLayout::nk || (tiling.n % 64 == 0 && tiling.k <= 64);
}
/// Whether `tiling` has every value that `wanted` sets.
bool matches(const Tiling& tiling, const Tiling& wanted);
/// Throws Error{invalid_argument} with the valid values.
[[noreturn]] void refuse_tiling(jit::Family family, const Tiling& tiling, bool fp8,
                                std::size_t limit, WeightLayout layout = WeightLayout::nk);

/// Throws Error{unsupported}.
[[noreturn]] void refuse_fp8(std::string_view gpu);

/// "128x256x64"
std::string tile_name(const Tiling& tiling);
/// Takes "MxN" or "MxNxK".
Tiling parse_tile(std::string_view text);

}  // namespace jitccl::gemm
