#pragma once

// The LDS of gfx950. Its banks differ from gfx942's, and are not modelled.

#include "arch/sim_mfma.cuh"

namespace jitccl {

inline Pack read_pack(SharedAddress from) { return load_shared(from); }
inline u32 read_half(SharedAddress from) { return *reinterpret_cast<const u16*>(from); }
inline void write_pack(SharedAddress to, Pack pack) { *reinterpret_cast<Pack*>(to) = pack; }

}  // namespace jitccl
