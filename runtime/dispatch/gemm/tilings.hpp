#pragma once

// The tilings that each family's main loop has, and what they need of a launch.

#include <span>
#include <string>

#include "runtime/dispatch/operation.hpp"

namespace jitccl::gemm {

struct TileCandidate {
  Tiling tiling;  ///< With its usual stages, and the largest cluster that is worth trying.
  double cost;    ///< Of one tile, relative to the family's others.
  bool fuses;     ///< The dispatcher may pick it for a fused kernel, too.
};

std::span<const TileCandidate> tile_candidates(jit::Family family, bool fp8);

/// The family whose main loop a target runs.
jit::Family loop_of(const jit::Target& target);
std::size_t shared_bytes(jit::Family family, const Tiling& tiling, bool fp8);
int threads_of(const jit::Target& target, const Tiling& tiling);

inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxCluster = 2;

/// Whether the main loop has this tiling, and it fits in `limit` bytes.
bool can_run(jit::Family family, const Tiling& tiling, bool fp8, std::size_t limit);
/// Whether `tiling` has every value that `wanted` sets.
bool matches(const Tiling& tiling, const Tiling& wanted);
/// Throws Error{invalid_argument} with the valid values.
[[noreturn]] void refuse_tiling(jit::Family family, const Tiling& tiling, bool fp8,
                                std::size_t limit);

/// Throws Error{unsupported}.
[[noreturn]] void refuse_fp8(std::string_view gpu);

/// "128x256x64"
std::string tile_name(const Tiling& tiling);
/// Takes "MxN" or "MxNxK".
Tiling parse_tile(std::string_view text);

}  // namespace jitccl::gemm
