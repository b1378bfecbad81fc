#pragma once

// Support for the tests of the GEMMs.

#include <algorithm>
#include <bit>
#include <random>

#include "runtime/dispatch/gemm/tilings.hpp"
#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"

namespace jitccl::test {

inline constexpr std::array kFusedOps{Op::all_gather_gemm, Op::gemm_reduce_scatter,
                                      Op::gemm_all_to_all, Op::gemm_all_reduce};
/// Every family has it. It keeps the simulator's work, and the number of kernels, small.
inline constexpr Tiling kSmallTile{64, 64};

inline Call gemm_call(Op op, GemmShape shape, Algorithm algorithm = Algorithm::fused,
                      Tiling tiling = kSmallTile) {
  return {.op = op,
          .algorithm = op == Op::gemm ? Algorithm::automatic : algorithm,
          .gemm = {.shape = shape, .tiling = tiling}};
}

/// The tilings of the rank's family that fit its device.
inline std::vector<Tiling> tilings_of(const Rank& rank, bool fp8) {
  const Topology& topology = rank.engine.topology;
  std::vector<Tiling> all;
  for (const gemm::TileCandidate& candidate : gemm::tile_candidates(topology.family, fp8)) {
    if ((!fp8 || topology.has_fp8_gemm) &&
        gemm::can_run(topology.family, candidate.tiling, fp8, topology.shared_bytes)) {
      all.push_back(candidate.tiling);
    }
  }
  return all;
}

using Matrix16 = std::vector<std::uint16_t>;

/// bf16, evenly from -`bound` to `bound`.
inline Matrix16 random_matrix(std::size_t count, std::uint64_t seed, float bound = 1) {
  std::mt19937_64 random(seed);
  Matrix16 values(count);
  for (std::uint16_t& value : values) {
    const float x = static_cast<float>(static_cast<std::int32_t>(random())) * 0x1p-31F * bound;
    value = std::bit_cast<std::uint32_t>(x) >> 16;
  }
  return values;
}

inline float widened(std::uint16_t bf16) { return std::bit_cast<float>(std::uint32_t{bf16} << 16); }

/// Whether a fused operation gives the bits of the plain GEMM and the plain collective.
bool matches_its_parts(Rank& rank, Op op, GemmShape shape, const GemmOptions& fused_options,
                       const Tiling& plain_tiling);

}  // namespace jitccl::test
