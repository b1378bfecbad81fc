#pragma once

// The primitives for the simulator. docs/architecture.md states what each must do. The file that
// includes this one first defines kWaveSize and kFp8IsFnuz.

#include "arch/sim_abi.cuh"
#include "arch/types.cuh"

#define JITCCL_DEVICE inline
#define JITCCL_COLD inline
// Shared variables have no initialiser and a kernel has no other statics, so they make up .bss.
#define JITCCL_SHARED static
#define JITCCL_KERNEL(threads, blocks) extern "C" __attribute__((visibility("default"))) void
#define JITCCL_ARGS(Type) const Type&

// The linker defines these two at the ends of .bss.
extern char jitccl_shared_begin[] asm("__bss_start") __attribute__((visibility("hidden")));
extern char jitccl_shared_end[] asm("_end") __attribute__((visibility("hidden")));
__attribute__((visibility("default"))) jitccl::sim::Module jitccl_module = {
    nullptr, jitccl_shared_begin, jitccl_shared_end};

namespace jitccl {
namespace sim {

inline const Hooks& hooks() { return *jitccl_module.hooks; }

/// A value moves in the largest pieces that its alignment allows.
template <class T>
inline constexpr u32 kPieceBytes = alignof(T) < kPackBytes ? alignof(T) : kPackBytes;

template <class T>
T read(const T* from, Order order, Site site) {
  T value;
  for (u32 at = 0; at < sizeof(T); at += kPieceBytes<T>) {
    hooks().load(reinterpret_cast<const u8*>(from) + at, reinterpret_cast<u8*>(&value) + at,
                 kPieceBytes<T>, order, site);
  }
  return value;
}

template <class T>
void write(T* to, T value, Order order, Site site) {
  for (u32 at = 0; at < sizeof(T); at += kPieceBytes<T>) {
    hooks().store(reinterpret_cast<u8*>(to) + at, reinterpret_cast<const u8*>(&value) + at,
                  kPieceBytes<T>, order, site);
  }
}

/// Every lane's `mine`, by lane, until this lane's next exchange. The whole wave must take part.
/// Any instruction that works across a wave is this, and then arithmetic in each lane.
template <class T>
const T* exchange(const T& mine, Site site) {
  return static_cast<const T*>(hooks().exchange(&mine, sizeof(T), kWaveSize, site));
}

}  // namespace sim

inline u32 thread_index() { return sim::hooks().position.thread; }
inline u32 thread_count() { return sim::hooks().position.threads; }
inline u32 block_index() { return sim::hooks().position.block; }
inline u32 block_count() { return sim::hooks().position.blocks; }

inline void block_sync(sim::Site site = sim::here()) { sim::hooks().barrier(true, site); }
inline bool block_all(bool mine, sim::Site site = sim::here()) {
  return sim::hooks().barrier(mine, site);
}
inline float shuffle_xor(float value, int lane_mask, sim::Site site = sim::here()) {
  return sim::exchange(value, site)[(thread_index() ^ lane_mask) % kWaveSize];
}

inline u64 clock_ticks() { return sim::hooks().clock(); }
inline void pause() { sim::hooks().pause(); }

template <class T>
T settled(T value) {
  return value;
}

inline void await_previous_kernel(sim::Site site = sim::here()) {
  sim::hooks().await_previous_kernel(site);
}
inline void admit_next_kernel() { sim::hooks().admit_next_kernel(); }

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
T load(const T* from, sim::Site site = sim::here()) {
  return sim::read(from, sim::Order::plain, site);
}
template <class T>
void store(T* to, T value, sim::Site site = sim::here()) {
  sim::write(to, value, sim::Order::plain, site);
}
inline Pack load_once(const Pack* from, sim::Site site = sim::here()) { return load(from, site); }

inline Pack load_relaxed(const Pack* from, sim::Site site = sim::here()) {
  return sim::read(from, sim::Order::relaxed, site);
}
inline void store_relaxed(Pack* to, Pack pack, sim::Site site = sim::here()) {
  sim::write(to, pack, sim::Order::relaxed, site);
}
inline u64 load_relaxed(const u64* from, sim::Site site = sim::here()) {
  return sim::read(from, sim::Order::relaxed, site);
}
inline u64 load_acquire(const u64* from, sim::Site site = sim::here()) {
  return sim::read(from, sim::Order::acquire, site);
}
inline void store_relaxed(u64* to, u64 value, sim::Site site = sim::here()) {
  sim::write(to, value, sim::Order::relaxed, site);
}
inline void fence_acquire() { sim::hooks().fence(sim::Fence::acquire); }
inline void fence_release() { sim::hooks().fence(sim::Fence::release); }

inline u64 local_fetch_add(u64* counter, u64 amount, sim::Site site = sim::here()) {
  return sim::hooks().fetch_add(counter, amount, site);
}
inline void local_fence() { sim::hooks().fence(sim::Fence::local); }

inline float square_root(float value) { return __builtin_sqrtf(value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

}  // namespace jitccl

#include "arch/sim_float.cuh"
