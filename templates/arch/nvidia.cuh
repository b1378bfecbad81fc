#pragma once

// The primitives that all NVIDIA families share. docs/architecture.md states what each must do.

#include "arch/types.cuh"

#define JITCCL_DEVICE __device__ __forceinline__
#define JITCCL_COLD __device__ __noinline__
#define JITCCL_SHARED __shared__
#define JITCCL_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// Without __grid_constant__, indexing an array of the arguments would copy them to local memory.
#define JITCCL_ARGS(Type) const __grid_constant__ Type

namespace jitccl {

inline constexpr u32 kWaveSize = 32;
inline constexpr bool kFp8IsFnuz = false;

JITCCL_DEVICE u32 thread_index() { return threadIdx.x; }
JITCCL_DEVICE u32 thread_count() { return blockDim.x; }
JITCCL_DEVICE u32 block_index() { return blockIdx.x; }
JITCCL_DEVICE u32 block_count() { return gridDim.x; }

JITCCL_DEVICE void block_sync() { __syncthreads(); }
JITCCL_DEVICE bool block_all(bool mine) { return __syncthreads_and(mine) != 0; }

JITCCL_DEVICE float shuffle_xor(float value, int lane_mask) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xFFFFFFFF;" : "+f"(value) : "r"(lane_mask));
  return value;
}
JITCCL_DEVICE float multiply_add(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}
JITCCL_DEVICE float square_root(float value) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(value));
  return value;
}

JITCCL_DEVICE u64 clock_ticks() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
JITCCL_DEVICE void pause() {}

template <class T>
JITCCL_DEVICE T settled(T value) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
  return value;
}

template <class To, class From>
JITCCL_DEVICE To bit_cast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T>
JITCCL_DEVICE T load(const T* from) {
  return *from;
}
template <class T>
JITCCL_DEVICE void store(T* to, T value) {
  *to = value;
}

#define JITCCL_PACK_LOAD(name, instruction)                                           \
  JITCCL_DEVICE Pack name(const Pack* from) {                                         \
    Pack p;                                                                           \
    asm volatile(instruction ".v4.u32 {%0, %1, %2, %3}, [%4];"                        \
                 : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3]) \
                 : "l"(from)                                                          \
                 : "memory");                                                         \
    return p;                                                                         \
  }
#define JITCCL_PACK_STORE(name, instruction)                                              \
  JITCCL_DEVICE void name(Pack* to, Pack p) {                                             \
    asm volatile(instruction ".v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(p.word[0]), \
                 "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3])                           \
                 : "memory");                                                             \
  }
JITCCL_PACK_LOAD(load, "ld.global")
JITCCL_PACK_LOAD(load_once, "ld.global.cs")
JITCCL_PACK_LOAD(load_relaxed, "ld.relaxed.sys.global")
JITCCL_PACK_STORE(store, "st.global")
JITCCL_PACK_STORE(store_relaxed, "st.relaxed.sys.global")
#undef JITCCL_PACK_LOAD
#undef JITCCL_PACK_STORE

JITCCL_DEVICE u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
JITCCL_DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
JITCCL_DEVICE void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
JITCCL_DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
JITCCL_DEVICE void fence_acquire() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

JITCCL_DEVICE u64 local_fetch_add(u64* counter, u64 amount) {
  // threadIdx.z is zero. Given an address that it knows to be uniform, the assembler pools the
  // warp's additions with a shuffle, which waits for the result on the spot.
  counter += threadIdx.z;
  u64 old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(counter), "l"(amount)
               : "memory");
  return old;
}
JITCCL_DEVICE void local_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

JITCCL_DEVICE FloatPair widen(f16 /*type*/, u32 word) {
  FloatPair pair;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(pair.low), "=f"(pair.high)
      : "r"(word));
  return pair;
}
JITCCL_DEVICE u32 narrow(f16 /*type*/, FloatPair pair) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.high), "f"(pair.low));
  return word;
}
JITCCL_DEVICE u32 narrow(bf16 /*type*/, FloatPair pair) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.high), "f"(pair.low));
  return word;
}

}  // namespace jitccl
