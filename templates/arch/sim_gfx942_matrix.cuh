#pragma once

// The banks of LDS on gfx942.

#include "arch/sim_mfma.cuh"

namespace jitccl {
namespace sim {

/// LDS has 32 banks of 4 bytes. It serves a wave in phases, within which two words of one bank
/// would take turns. The main loop is laid out so that they never do, so here that is an error.
template <class PhaseOf>
void check_banks(SharedAddress address, u32 words, PhaseOf phase_of, Site site) {
  const u64* const lanes = exchange(reinterpret_cast<u64>(address) / 4, site);
  const u32 lane = thread_index() % kWaveSize;
  for (u32 other = 0; other < lane; ++other) {
    if (phase_of(other) == phase_of(lane) && lanes[other] != lanes[lane] &&
        lanes[other] % 32 / words == lanes[lane] % 32 / words) {
      hooks().fault("a bank conflict in LDS", site);
    }
  }
}

}  // namespace sim

/// Lanes 0-3 go with 20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27; likewise from 32.
inline Pack read_pack(SharedAddress from, sim::Site site = sim::here()) {
  sim::check_banks(from, 4, [](u32 lane) { return (lane % 32 < 16 ? lane : lane ^ 20) / 4; }, site);
  return load_shared(from);
}
inline u32 read_half(SharedAddress from, sim::Site site = sim::here()) {
  sim::check_banks(from, 1, [](u32 lane) { return lane / 32; }, site);
  return *reinterpret_cast<const u16*>(from);
}
inline void write_pack(SharedAddress to, Pack pack, sim::Site site = sim::here()) {
  sim::check_banks(to, 4, [](u32 lane) { return lane / 8; }, site);
  *reinterpret_cast<Pack*>(to) = pack;
}

}  // namespace jitccl
