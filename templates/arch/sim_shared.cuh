#pragma once

// What the simulator's main loops share: shared memory, copies to it, and elements as floats.

namespace jitccl {

using SharedAddress = u8*;

template <u32 Bytes>
SharedAddress shared_memory() {
  JITCCL_SHARED Pack memory[Bytes / kPackBytes];
  return reinterpret_cast<u8*>(memory);
}

inline Pack load_shared(SharedAddress from) { return *reinterpret_cast<const Pack*>(from); }
inline void store_shared(SharedAddress to, u32 word) { *reinterpret_cast<u32*>(to) = word; }

/// A copy spoils its destination at once, and lands only when it is waited for.
inline void start_copy(SharedAddress to, const u8* from, bool exists,
                       sim::Site site = sim::here()) {
  sim::hooks().start_copy(reinterpret_cast<Pack*>(to),
                          exists ? load(reinterpret_cast<const Pack*>(from), site) : Pack{});
}
inline void commit_copies() { sim::hooks().commit_copies(); }
template <u32 Groups>
void await_copies(Pending<Groups> /*allowed*/) {
  sim::hooks().await_copies(Groups);
}

namespace sim {

/// Element `index` of a register's worth.
inline float element(f16 /*type*/, u32 word, u32 index) {
  return from_f16(word >> 16 * index & 0xFFFF);
}
inline float element(bf16 /*type*/, u32 word, u32 index) {
  return bit_cast<float>(word >> 16 * index << 16);
}
inline float element(f8 /*type*/, u32 word, u32 index) {
  const u32 byte = word >> 8 * index & 0xFF;
  if (kFp8IsFnuz ? byte == 0x80 : byte % 0x80 == 0x7F) return __builtin_nanf("");
  return bit_cast<float>(byte >> 7 << 31 | byte % 0x80 << 20) * (kFp8IsFnuz ? 0x1p119F : 0x1p120F);
}

}  // namespace sim
}  // namespace jitccl
