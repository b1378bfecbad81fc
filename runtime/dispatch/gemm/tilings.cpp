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

// TileCandidate{{m, n, k, stages, cluster}, cost, fuses, pushes}. The costs of the NVIDIA families
// follow timings on an H100. Those of sm90 are nanoseconds for 128 bytes of depth.
constexpr std::array kSm90{
    TileCandidate{{128, 256, 64, 4, 2}, 593, true},
    TileCandidate{{128, 224, 64, 4, 2}, 528},
    TileCandidate{{128, 192, 64, 4, 2}, 458},
    TileCandidate{{128, 128, 64, 6, 2}, 325, true, true},
    TileCandidate{{128, 96, 64, 6, 1}, 235},
    TileCandidate{{128, 64, 64, 8, 1}, 169, false, true},
    TileCandidate{{64, 128, 64, 8, 2}, 150, false, true},
    TileCandidate{{64, 64, 64, 12, 2}, 118},
    TileCandidate{{64, 64, 128, 6, 2}, 84, false, true},
    TileCandidate{{64, 32, 256, 4, 1}, 72},
    TileCandidate{{64, 16, 256, 5, 1}, 62},
};
// The two widest leave the warps that communicate too few registers.
constexpr std::array kSm90Fp8{
    TileCandidate{{128, 256, 128, 3, 2}, 680},
    TileCandidate{{128, 192, 128, 4, 2}, 490},
    TileCandidate{{128, 128, 128, 6, 2}, 365, true, true},
    TileCandidate{{128, 64, 128, 8, 1}, 200},
    TileCandidate{{64, 128, 128, 8, 2}, 275},
    TileCandidate{{64, 64, 128, 12, 1}, 190},
    TileCandidate{{64, 64, 256, 6, 2}, 145, false, true},
    TileCandidate{{64, 32, 256, 8, 1}, 125},
    TileCandidate{{64, 16, 512, 5, 1}, 95},
};
constexpr LoadCosts kSm90Loads{
    .row = 0.76, .column = 1.5, .row_from_cache = 0.0094, .cluster = 450};
// They fit every processor of the family.
constexpr std::array kSm80{
    TileCandidate{{128, 256, 32, 4, 1}, 1000, true},
    TileCandidate{{128, 128, 64, 3, 1}, 660, true},
    TileCandidate{{64, 128, 64, 4, 1}, 400},
    TileCandidate{{64, 64, 64, 6, 1}, 280, false, true},
};
// The AMD families' costs are not measured: they are those of sm80's tiles of the same shape.
constexpr std::array kGfx942{TileCandidate{{128, 128, 32, 3, 1}, 660, true},
                             TileCandidate{{64, 128, 32, 3, 1}, 400},
                             TileCandidate{{64, 64, 32, 3, 1}, 280, false, true}};
// Its widest tile leaves no registers for communication.
constexpr std::array kGfx950{
    TileCandidate{{128, 256, 64, 3, 1}, 1000}, TileCandidate{{128, 128, 64, 3, 1}, 660, true},
    TileCandidate{{64, 128, 64, 3, 1}, 400}, TileCandidate{{64, 64, 64, 3, 1}, 280, false, true}};
constexpr std::array kGfx1250{
    TileCandidate{{128, 256, 64, 4, 1}, 1000, true}, TileCandidate{{128, 128, 64, 4, 1}, 660, true},
    TileCandidate{{64, 128, 64, 4, 1}, 400}, TileCandidate{{64, 64, 64, 4, 1}, 280, false, true}};

/// Doubles the tiles' depth, which keeps its size in bytes.
template <std::size_t N>
constexpr std::array<TileCandidate, N> for_fp8(std::array<TileCandidate, N> tile_candidates) {
  for (TileCandidate& candidate : tile_candidates) candidate.tiling.k *= 2;
  return tile_candidates;
}
constexpr auto kSm80Fp8 = for_fp8(kSm80);
constexpr auto kGfx950Fp8 = for_fp8(kGfx950);
constexpr auto kGfx942Fp8 = for_fp8(kGfx942);
constexpr auto kGfx1250Fp8 = [] {
  auto all = for_fp8(kGfx1250);
  all.front().needs_asking = true;  // With two sets of sums it spills a few registers.
  return all;
}();

struct MainLoop {
  std::span<const TileCandidate> tiles;
  std::span<const TileCandidate> fp8_tiles;
  LoadCosts loads;
  Family simulated_as;  ///< The simulator has no TMA, so it may run another family's loop.
};
// In fp8, two sets of sums leave sm80 and gfx950 no registers for their widest tile.
constexpr jit::ByFamily<MainLoop> kMainLoops{
    MainLoop{kSm80, std::span(kSm80Fp8).subspan(1), {}, Family::sm80},
    MainLoop{kSm90, kSm90Fp8, kSm90Loads, Family::sm80},
    MainLoop{kGfx942, kGfx942Fp8, {}, Family::gfx942},
    MainLoop{kGfx950, std::span(kGfx950Fp8).subspan(1), {}, Family::gfx950},
    MainLoop{kGfx1250, kGfx1250Fp8, {}, Family::gfx1250}};

bool has_tile(const TileCandidate& candidate, const Tiling& tiling) {
  return matches(candidate.tiling, {tiling.m, tiling.n, tiling.k});
}

}  // namespace

std::span<const TileCandidate> tile_candidates(Family family, bool fp8) {
  return fp8 ? kMainLoops[family].fp8_tiles : kMainLoops[family].tiles;
}

const LoadCosts& load_costs(Family family) { return kMainLoops[family].loads; }

Family loop_of(const jit::Target& target) {
  return target.is_simulated ? kMainLoops[target.family].simulated_as : target.family;
}

Tiling compiled_tiling(const jit::Target& target, const Tiling& tiling, bool fp8) {
  if (loop_of(target) == target.family) return tiling;
  // The loop that stands in has fewer widths and one depth, and a launch can use less of a tile.
  return {tiling.m, static_cast<int>(round_up(tiling.n, 64)), fp8 ? 128 : 64, tiling.stages,
          tiling.cluster};
}

std::size_t shared_bytes(Family family, const Tiling& tiling, bool fp8) {
  const std::size_t ring =
      std::size_t{fp8 ? 1U : 2U} * tiling.stages * (tiling.m + tiling.n) * tiling.k;
  const auto staged = [&](int columns) { return tiling.m * round_up(2 * columns, 128); };
  if (!capabilities(family).has_tma) return std::max(ring, staged(tiling.n));
  // A loop with TMA keeps a finished tile beside the stages, or half of a wide one. That and each
  // stage have two barriers.
  const bool halves = tiling.n > 192 && ring + staged(tiling.n) > kSm90RoomBytes;
  return ring + staged(halves ? tiling.n / 2 : tiling.n) + 16 * (tiling.stages + 1);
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

void refuse_tiling(Family family, const Tiling& tiling, bool fp8, std::size_t limit,
                   WeightLayout layout) {
  const std::string what = fmt::format("{} has no {}GEMM{}", name(family), fp8 ? "fp8 " : "",
                                       suits(tiling, layout) ? "" : " of a kn weight");
  std::vector<std::string> valid;
  for (const TileCandidate& candidate : tile_candidates(family, fp8)) {
    Tiling deepest = candidate.tiling;
    deepest.stages = kMaxStages;
    while (deepest.stages >= kMinStages && !can_run(family, deepest, fp8, limit)) --deepest.stages;
    if (deepest.stages < kMinStages || !suits(deepest, layout)) continue;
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
