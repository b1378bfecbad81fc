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

inline void shared_sync(sim::Site site = sim::here()) { block_sync(site); }

namespace sim {

/// A copy spoils its destination at once, and need not land until it is waited for.
inline void start_copy(SharedAddress to, const u8* from, bool exists, Site site) {
  hooks().start_copy(reinterpret_cast<Pack*>(to),
                     exists ? load(reinterpret_cast<const Pack*>(from), site) : Pack{});
}

struct Halves {
  u16 at[8];
};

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

/// The first `Count` elements of a lane's registers, for both operands of a product.
template <u32 Count, class T>
auto operands_of(T type, const void* a, const void* b) {
  constexpr u32 kPerWord = 4 / sizeof(T);
  struct {
    float a[Count];
    float b[Count];
  } lane;
  for (u32 e = 0; e < Count; ++e) {
    lane.a[e] = element(type, static_cast<const u32*>(a)[e / kPerWord], e % kPerWord);
    lane.b[e] = element(type, static_cast<const u32*>(b)[e / kPerWord], e % kPerWord);
  }
  return lane;
}

}  // namespace sim
}  // namespace jitccl
