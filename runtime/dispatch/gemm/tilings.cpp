#include "runtime/dispatch/gemm/tilings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "templates/gemm_abi.cuh"

namespace jitccl::gemm {
namespace {

using jit::Family;

// TileCandidate{{m, n, k, stages, cluster}, cost, fuses}. The costs of the NVIDIA families follow
// timings on an H100.
constexpr std::array kSm90{
    TileCandidate{{128, 256, 64, 4, 2}, 1024, true},
    TileCandidate{{128, 192, 64, 4, 2}, 800, false},
    TileCandidate{{128, 128, 64, 6, 2}, 590, true},
    TileCandidate{{64, 128, 64, 8, 1}, 420, false},
    TileCandidate{{64, 64, 64, 12, 1}, 290, false},
};
// Two sets of sums leave no registers for a wider tile.
constexpr std::array kSm90Fp8{
    TileCandidate{{128, 128, 128, 6, 2}, 590, true},
    TileCandidate{{64, 128, 128, 8, 1}, 420, false},
    TileCandidate{{64, 64, 128, 12, 1}, 290, false},
};
// They fit every processor of the family.
constexpr std::array kSm80{
    TileCandidate{{128, 256, 32, 4, 1}, 1000, true},
    TileCandidate{{128, 128, 64, 3, 1}, 660, true},
    TileCandidate{{64, 128, 64, 4, 1}, 400, false},
    TileCandidate{{64, 64, 64, 6, 1}, 280, false},
};
// The AMD families' costs are not measured: they are those of sm80's tiles of the same shape.
constexpr std::array kGfx942{TileCandidate{{128, 128, 32, 3, 1}, 660, true},
                             TileCandidate{{64, 128, 32, 3, 1}, 400, false},
                             TileCandidate{{64, 64, 32, 3, 1}, 280, false}};
// Its widest tile leaves no registers for communication.
constexpr std::array kGfx950{TileCandidate{{128, 256, 64, 3, 1}, 1000, false},
                             TileCandidate{{128, 128, 64, 3, 1}, 660, true},
                             TileCandidate{{64, 128, 64, 3, 1}, 400, false},
                             TileCandidate{{64, 64, 64, 3, 1}, 280, false}};
constexpr std::array kGfx1250{
    TileCandidate{{128, 256, 64, 4, 1}, 1000, true}, TileCandidate{{128, 128, 64, 4, 1}, 660, true},
    TileCandidate{{64, 128, 64, 4, 1}, 400, false}, TileCandidate{{64, 64, 64, 4, 1}, 280, false}};

/// Doubles the tiles' depth, which keeps its size in bytes.
template <std::size_t N>
constexpr std::array<TileCandidate, N> for_fp8(std::array<TileCandidate, N> tile_candidates) {
  for (TileCandidate& candidate : tile_candidates) candidate.tiling.k *= 2;
  return tile_candidates;
}
constexpr auto kSm80Fp8 = for_fp8(kSm80);
constexpr auto kGfx950Fp8 = for_fp8(kGfx950);
constexpr auto kGfx942Fp8 = for_fp8(kGfx942);
constexpr auto kGfx1250Fp8 = for_fp8(kGfx1250);

struct MainLoop {
  std::span<const TileCandidate> tiles;
  std::span<const TileCandidate> fp8_tiles;
  Family simulated_as;  ///< The simulator has no TMA, so it may run another family's loop.
};
// In fp8, two sets of sums leave sm80 no registers for its widest tile.
constexpr jit::ByFamily<MainLoop> kMainLoops{
    MainLoop{kSm80, std::span(kSm80Fp8).subspan(1), Family::sm80},
    MainLoop{kSm90, kSm90Fp8, Family::sm80}, MainLoop{kGfx942, kGfx942Fp8, Family::gfx942},
    MainLoop{kGfx950, kGfx950Fp8, Family::gfx950},
    MainLoop{kGfx1250, kGfx1250Fp8, Family::gfx1250}};

bool has_tile(const TileCandidate& candidate, const Tiling& tiling) {
  return matches(candidate.tiling, {tiling.m, tiling.n, tiling.k});
}

}  // namespace

std::span<const TileCandidate> tile_candidates(Family family, bool fp8) {
  return fp8 ? kMainLoops[family].fp8_tiles : kMainLoops[family].tiles;
}

Family loop_of(const jit::Target& target) {
  return target.is_simulated ? kMainLoops[target.family].simulated_as : target.family;
}

std::size_t shared_bytes(Family family, const Tiling& tiling, bool fp8) {
  const std::size_t ring =
      std::size_t{fp8 ? 1U : 2U} * tiling.stages * (tiling.m + tiling.n) * tiling.k;
  const std::size_t tile = std::size_t{2} * tiling.m * tiling.n;
  if (!capabilities(family).has_tma) return std::max(ring, tile);
  // A loop with TMA keeps a finished tile beside the stages, or half of the widest one. That and
  // each stage have two barriers.
  const bool halves = tiling.n == 256 && ring + tile > kSm90RoomBytes;
  return ring + (halves ? tile / 2 : tile) + 16 * (tiling.stages + 1);
}

int threads_of(const jit::Target& target, const Tiling& tiling) {
  const bool has_helpers = capabilities(target.family).has_tma && !target.is_simulated;
  return tiling.m / 16 * wave_size(target.family) + (has_helpers ? 128 : 0);
}

bool matches(const Tiling& tiling, const Tiling& wanted) {
  return std::ranges::all_of(
      std::array{&Tiling::m, &Tiling::n, &Tiling::k, &Tiling::stages, &Tiling::cluster},
      [&](auto field) { return wanted.*field == 0 || wanted.*field == tiling.*field; });
}

bool can_run(Family family, const Tiling& tiling, bool fp8, std::size_t limit) {
  return tiling.m != 0 && tiling.n != 0 && tiling.k != 0 &&
         std::ranges::any_of(
             tile_candidates(family, fp8),
             [&](const TileCandidate& candidate) { return has_tile(candidate, tiling); }) &&
         tiling.stages >= kMinStages && tiling.stages <= kMaxStages && tiling.cluster >= 1 &&
         tiling.cluster <= capabilities(family).max_cluster &&
         shared_bytes(family, tiling, fp8) <= limit;
}

void refuse_tiling(Family family, const Tiling& tiling, bool fp8, std::size_t limit) {
  const std::string what = fmt::format("{} has no {}GEMM", name(family), fp8 ? "fp8 " : "");
  std::vector<std::string> valid;
  for (const TileCandidate& candidate : tile_candidates(family, fp8)) {
    Tiling deepest = candidate.tiling;
    deepest.stages = kMaxStages;
    while (deepest.stages >= kMinStages && !can_run(family, deepest, fp8, limit)) --deepest.stages;
    if (deepest.stages < kMinStages) continue;
    valid.push_back(
        fmt::format("{} with {} to {} stages", tile_name(deepest), kMinStages, deepest.stages));
  }
  const auto or_any = [](int value) { return value == 0 ? "any" : std::to_string(value); };
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("{} with tile {}, stages {} and cluster {}. Valid values: {}; a cluster of {}",
                  what, tiling.m == 0 ? "any" : tile_name(tiling), or_any(tiling.stages),
                  or_any(tiling.cluster), fmt::join(valid, ", "),
                  capabilities(family).max_cluster > 1
                      ? "1, or 2 if no other rank can take the multiprocessors"
                      : "1"));
}

void refuse_fp8(std::string_view gpu) {
  throw Error(ErrorCode::unsupported,
              fmt::format("{} has no fp8 GEMM, which needs compute capability 8.9 or later", gpu));
}

std::string tile_name(const Tiling& tiling) {
  return fmt::format("{}x{}", tiling.m, tiling.n) +
         (tiling.k == 0 ? "" : fmt::format("x{}", tiling.k));
}

Tiling parse_tile(std::string_view text) {
  const auto sides = text::parse_extents(text, "a side of a tile such as 128x256", 1, 1024);
  if (sides.size() == 2 || sides.size() == 3) {
    return {static_cast<int>(sides[0]), static_cast<int>(sides[1]),
            sides.size() == 3 ? static_cast<int>(sides[2]) : 0};
  }
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{} is no tile; write MxN or MxNxK, such as 128x256", text::quote(text)));
}

}  // namespace jitccl::gemm
