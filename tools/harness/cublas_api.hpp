#pragma once

// The part of cuBLASLt that the benchmarks and tests compare with. It is opened at run time.

#include <array>
#include <cstddef>
#include <cstdint>

namespace jitccl::harness::cublas {

using Handle = void*;

inline constexpr int kF32 = 0;
inline constexpr int kF16 = 2;
inline constexpr int kBf16 = 14;
inline constexpr int kE4m3 = 28;
inline constexpr int kComputeF32 = 68;
inline constexpr int kTransposeOfA = 3;
inline constexpr int kTransposed = 1;
inline constexpr int kMultiprocessorTarget = 15;
inline constexpr int kScaleOfA = 17;
inline constexpr int kScaleOfB = 18;
inline constexpr int kScaleModeOfA = 31;
inline constexpr int kScaleModeOfB = 32;
inline constexpr int kScales1x128 = 4;
inline constexpr int kScales128x128 = 5;
inline constexpr int kMostWorkspace = 1;

struct Heuristic {
  std::array<std::uint64_t, 8> algorithm;
  std::array<std::uint64_t, 4> rest;
};

}  // namespace jitccl::harness::cublas
