#pragma once

// ldmatrix and mma.sync, lane by lane, as the PTX manual lays out their fragments.

#include "arch/sim_shared.cuh"

namespace jitccl {

inline void start_copy(SharedAddress to, const u8* from, bool exists,
                       sim::Site site = sim::here()) {
  sim::start_copy(to, from, exists, site);
}
inline void commit_copies() { sim::hooks().commit_copies(); }
template <u32 Groups>
void wait_for_all_but() {
  sim::hooks().await_copies(Groups);
}

/// Lane l names row l % 8 of matrix l / 8. It gets two neighbours of row l / 4 of each matrix, or
/// of its transpose.
template <bool Transposed>
Pack load_matrices(SharedAddress row, sim::Site site = sim::here()) {
  const sim::Halves* const rows = sim::exchange(*reinterpret_cast<const sim::Halves*>(row), site);
  const u32 group = thread_index() % kWaveSize / 4;
  const u32 first = thread_index() % 4 * 2;
  Pack result = {};
  for (u32 matrix = 0; matrix < 4; ++matrix) {
    for (u32 half = 0; half < 2; ++half) {
      const u32 bits = Transposed ? rows[8 * matrix + first + half].at[group]
                                  : rows[8 * matrix + group].at[first + half];
      result.word[matrix] |= bits << 16 * half;
    }
  }
  return result;
}

inline constexpr bool kWidensFp8 = false;

/// sums += A x B, for 16 rows, 8 columns and 32 bytes of depth.
template <class T>
void wave_product(T type, float (&sums)[4], Pack a, u32 b0, u32 b1, sim::Site site = sim::here()) {
  constexpr u32 kPerWord = 4 / sizeof(T);
  struct Lane {
    float a[4][kPerWord];
    float b[2][kPerWord];
  } mine;
  for (u32 e = 0; e < kPerWord; ++e) {
    for (u32 word = 0; word < 4; ++word) mine.a[word][e] = sim::element(type, a.word[word], e);
    mine.b[0][e] = sim::element(type, b0, e);
    mine.b[1][e] = sim::element(type, b1, e);
  }
  const Lane* const lanes = sim::exchange(mine, site);
  const u32 group = thread_index() % kWaveSize / 4;
  const u32 first_column = thread_index() % 4 * 2;
  for (u32 i = 0; i < 4; ++i) {
    for (u32 word = 0; word < 8; ++word) {
      const float* const row = lanes[4 * group + word % 4].a[i / 2 + word / 4 * 2];
      const float* const column = lanes[4 * (first_column + i % 2) + word % 4].b[word / 4];
      for (u32 e = 0; e < kPerWord; ++e) sums[i] += row[e] * column[e];
    }
  }
}

}  // namespace jitccl
