#pragma once

// The primitives that all AMD families share. docs/architecture.md states what each must do.

#include "arch/types.cuh"

#define JITCCL_DEVICE __attribute__((device, always_inline)) inline
#define JITCCL_COLD JITCCL_DEVICE  // A real call would need scratch memory.
#define JITCCL_SHARED __attribute__((shared))
// A multiprocessor has four SIMDs. The waves that each must hold bound a thread's registers.
#define JITCCL_WAVES(threads) (((threads) + 4 * jitccl::kWaveSize - 1) / (4 * jitccl::kWaveSize))
#define JITCCL_KERNEL(threads, blocks)                                       \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), \
                            amdgpu_waves_per_eu(JITCCL_WAVES(threads) * (blocks)))) void
#define JITCCL_ARGS(Type) const Type

namespace jitccl {

JITCCL_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
JITCCL_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
// Code objects since version 5 start their hidden arguments with three 32-bit block counts and
// three 16-bit block sizes. The builtins for these need the device libraries on older compilers.
JITCCL_DEVICE u32 block_count() {
  using Hidden = const u32 __attribute__((address_space(4)));
  return ((Hidden*)__builtin_amdgcn_implicitarg_ptr())[0];
}
JITCCL_DEVICE u32 thread_count() {
  using Hidden = const u16 __attribute__((address_space(4)));
  return ((Hidden*)__builtin_amdgcn_implicitarg_ptr())[6];
}

/// Waits until this wave's accesses and cache operations have completed. Each family defines it.
JITCCL_DEVICE void drain();

JITCCL_DEVICE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  // One wave's system fence speaks for the block, but a wave can only wait for its own accesses.
  // The fence above may leave them in flight, and no manual says that the other's covers them.
  drain();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
JITCCL_DEVICE bool block_all(bool mine) {
  JITCCL_SHARED u32 dissent;
  if (thread_index() == 0) dissent = 0;
  block_sync();
  if (!mine) __scoped_atomic_store_n(&dissent, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
  block_sync();
  const bool all = dissent == 0;
  block_sync();
  return all;
}

JITCCL_DEVICE u64 clock_ticks() { return __builtin_readsteadycounter(); }
JITCCL_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

template <class T>
JITCCL_DEVICE T settled(T value) {
  return value;
}

JITCCL_DEVICE void await_previous_kernel() {}
JITCCL_DEVICE void admit_next_kernel() {}

template <class To, class From>
JITCCL_DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

/// The value of the lane whose number differs by `lane_mask`. That lane must take part.
JITCCL_DEVICE float shuffle_xor(float value, int lane_mask) {
  const auto lane =
      static_cast<int>(__builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0)));
  return bit_cast<float>(
      __builtin_amdgcn_ds_bpermute(4 * (lane ^ lane_mask), bit_cast<int>(value)));
}

/// Tells the compiler that a pointer is to global memory, which spares it flat addressing.
template <class T, class From>
JITCCL_DEVICE auto* global(From* pointer) {
  return (T __attribute__((address_space(1)))*)pointer;
}
using PackVector = u32 __attribute__((ext_vector_type(4)));

template <class T>
JITCCL_DEVICE T load(const T* from) {
  return *global<const T>(from);
}
template <class T>
JITCCL_DEVICE void store(T* to, T value) {
  *global<T>(to) = value;
}
JITCCL_DEVICE Pack load(const Pack* from) {
  return bit_cast<Pack, PackVector>(*global<const PackVector>(from));
}
JITCCL_DEVICE Pack load_once(const Pack* from) {
  return bit_cast<Pack>(__builtin_nontemporal_load(global<const PackVector>(from)));
}
JITCCL_DEVICE void store(Pack* to, Pack pack) {
  *global<PackVector>(to) = bit_cast<PackVector>(pack);
}

/// A pack at system scope. There are no 16-byte atomics, and the compiler waits after every
/// volatile access, which would make a round trip of each. A buffer access takes its scope as an
/// operand (`Scope`) and is waited for only when needed. `Flags` ends a raw buffer's descriptor.
///
/// A wave shares one descriptor. It spans the aligned 2 GiB around the first lane's pack; a lane
/// whose pack lies elsewhere makes a volatile access, which has the same scope.
template <int Scope, int Flags>
class SystemPack {
 public:
  JITCCL_DEVICE explicit SystemPack(const Pack* pack) : address_(reinterpret_cast<u64>(pack)) {
    // To the compiler a buffer access is an ordinary one, which it could merge or take out of a
    // polling loop. It may now neither move it nor assume that it has seen the address before.
    asm volatile("" : "+v"(address_) : : "memory");
    const u32 span = __builtin_amdgcn_readfirstlane(static_cast<int>(address_ / kSpan));
    base_ = span * kSpan;
  }

  [[nodiscard]] JITCCL_DEVICE Pack load() const {
    if (!in_span()) return bit_cast<Pack, PackVector>(*plain());
    return bit_cast<Pack>(__builtin_amdgcn_raw_buffer_load_b128(buffer(), offset(), 0, Scope));
  }
  JITCCL_DEVICE void store(Pack pack) const {
    const auto words = bit_cast<PackVector>(pack);
    if (in_span()) {
      __builtin_amdgcn_raw_buffer_store_b128(words, buffer(), offset(), 0, Scope);
    } else {
      *plain() = words;
    }
  }

 private:
  static constexpr u64 kSpan = 1ULL << 31;

  [[nodiscard]] JITCCL_DEVICE bool in_span() const { return address_ - base_ < kSpan; }
  [[nodiscard]] JITCCL_DEVICE u32 offset() const { return static_cast<u32>(address_ - base_); }
  [[nodiscard]] JITCCL_DEVICE auto buffer() const {
    return __builtin_amdgcn_make_buffer_rsrc(reinterpret_cast<void*>(base_), 0, u32{kSpan}, Flags);
  }
  [[nodiscard]] JITCCL_DEVICE auto* plain() const {
    return global<volatile PackVector>(reinterpret_cast<void*>(address_));
  }

  u64 address_;
  u64 base_;
};

JITCCL_DEVICE u64 load_relaxed(const u64* from) {
  return __scoped_atomic_load_n(global<const u64>(from), __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
JITCCL_DEVICE u64 load_acquire(const u64* from) {
  return __scoped_atomic_load_n(global<const u64>(from), __ATOMIC_ACQUIRE, __MEMORY_SCOPE_SYSTEM);
}
JITCCL_DEVICE void store_relaxed(u64* to, u64 value) {
  __scoped_atomic_store_n(global<u64>(to), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
JITCCL_DEVICE void fence_acquire() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

JITCCL_DEVICE u64 local_fetch_add(u64* counter, u64 amount) {
  return __scoped_atomic_fetch_add(global<u64>(counter), amount, __ATOMIC_RELAXED,
                                   __MEMORY_SCOPE_DEVICE);
}

JITCCL_DEVICE FloatPair widen(f16 /*type*/, u32 word) {
  return {static_cast<float>(bit_cast<_Float16>(static_cast<u16>(word))),
          static_cast<float>(bit_cast<_Float16>(static_cast<u16>(word >> 16)))};
}

/// Hides how a value was computed. hipRTC 6.3 and clang 22 make one instruction of a product and
/// its narrowing, which adds +0 and so loses a negative zero (llvm-project pull request 214544).
JITCCL_DEVICE float opaque(float value) {
  asm("" : "+v"(value));
  return value;
}

JITCCL_DEVICE u32 narrow(f16 /*type*/, FloatPair pair) {
  return bit_cast<u16>(static_cast<_Float16>(opaque(pair.low))) |
         u32{bit_cast<u16>(static_cast<_Float16>(opaque(pair.high)))} << 16;
}
/// Two bytes, in the family's own e4m3 (see kFp8IsFnuz). It does not saturate: a value beyond the
/// format's range becomes NaN, so callers clamp first.
JITCCL_DEVICE u32 narrow(f8 /*type*/, FloatPair pair) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(pair.low, pair.high, 0, false) & 0xFFFF;
}

/// The instruction is only good to one unit in the last place; the compiler adds the correction.
JITCCL_DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
JITCCL_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

}  // namespace jitccl
