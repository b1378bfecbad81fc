#pragma once

// The primitives that all AMD families share. docs/architecture.md states what each must do.

#include "arch/types.cuh"

#define JITCCL_DEVICE __attribute__((device, always_inline)) inline
#define JITCCL_COLD JITCCL_DEVICE  // A real call would need scratch memory.
#define JITCCL_SHARED __attribute__((shared))
#define JITCCL_KERNEL(threads, blocks) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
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

JITCCL_DEVICE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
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

JITCCL_DEVICE void await_previous_kernel() {}
JITCCL_DEVICE void admit_next_kernel() {}

template <class To, class From>
JITCCL_DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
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

// There are no 16-byte atomics; a volatile access is one instruction at system scope.
JITCCL_DEVICE Pack load_relaxed(const Pack* from) {
  return bit_cast<Pack, PackVector>(*global<const volatile PackVector>(from));
}
JITCCL_DEVICE void store_relaxed(Pack* to, Pack pack) {
  *global<volatile PackVector>(to) = bit_cast<PackVector>(pack);
}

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
JITCCL_DEVICE u32 narrow(f16 /*type*/, FloatPair pair) {
  return bit_cast<u16>(static_cast<_Float16>(pair.low)) |
         u32{bit_cast<u16>(static_cast<_Float16>(pair.high))} << 16;
}

}  // namespace jitccl
