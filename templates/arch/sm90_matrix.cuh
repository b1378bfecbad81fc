#pragma once

// The primitives of sm90's main loop: barriers in shared memory, TMA, and products by a
// group of four waves.

#include "arch/nvidia_shared.cuh"
#include "gemm_abi.cuh"

namespace jitccl {

/// The assembler of CUDA 12.8 and earlier waits after every product whose sums have had no value.
/// Up to 12.6 it also ignores `take_registers` in a kernel that can trap, and needs more registers.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
inline constexpr bool kHasOldAssembler = true;
#else
inline constexpr bool kHasOldAssembler = false;
#endif

JITCCL_DEVICE void stop_kernel() {
  if constexpr (kHasOldAssembler) {
    asm volatile("st.global.u32 [%0], 0;" ::"l"(u64{0}));
  } else {
    asm volatile("trap;");
  }
}

/// Tells the compiler that the wave's lanes have the same value.
JITCCL_DEVICE u32 uniform(u32 value) {
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xFFFFFFFF;" : "+r"(value));
  return value;
}

/// It is true in one lane, always the same. Unlike a test of the lane's number, it tells the
/// assembler that TMA has one caller, which then needs no loop around each copy.
JITCCL_DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected != 0;
}

// Each of a block's warpgroups calls one of these two, which must add up.
template <u32 Count>
JITCCL_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <u32 Count>
JITCCL_DEVICE void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// Barriers with a vote, as block_all is.
JITCCL_DEVICE bool wave_all(bool mine) {
  u32 vote = mine;
  asm volatile(
      "{.reg .pred p; bar.warp.sync 0xFFFFFFFF; setp.ne.u32 p, %0, 0;"
      "vote.sync.all.pred p, p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
      : "+r"(vote)::"memory");
  return vote != 0;
}
template <u32 Threads>
JITCCL_DEVICE bool first_threads_all(bool mine) {
  u32 vote = mine;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.and.pred p, 1, %1, p;"
      "selp.u32 %0, 1, 0, p;}"
      : "+r"(vote)
      : "n"(Threads)
      : "memory");
  return vote != 0;
}

template <u32 Blocks>
JITCCL_DEVICE void cluster_sync() {
  if constexpr (Blocks == 1) {
    block_sync();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}
/// A barrier that hands over no stores. Under compute-sanitizer a warp stops where it arrives, so
/// none may arrive ahead of work that the others wait for.
JITCCL_DEVICE void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

JITCCL_DEVICE void make_barrier(SharedAddress barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
JITCCL_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}
JITCCL_DEVICE void arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
JITCCL_DEVICE void arrive_in_block(SharedAddress barrier, u32 block_of_cluster) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(barrier),
      "r"(block_of_cluster)
      : "memory");
}
/// Arrives, and holds the phase open until TMA has brought this much.
JITCCL_DEVICE void expect_bytes(SharedAddress barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
template <bool MayLinger = true>
JITCCL_DEVICE bool phase_has_ended(SharedAddress barrier, u32 parity) {
  u32 ended;
#define JITCCL_ASK(form)                              \
  asm volatile("{.reg .pred p; mbarrier." form        \
               ".parity.shared::cta.b64 p, [%1], %2;" \
               "selp.u32 %0, 1, 0, p;}"               \
               : "=r"(ended)                          \
               : "r"(barrier), "r"(parity)            \
               : "memory")
  if constexpr (MayLinger) {
    JITCCL_ASK("try_wait");
  } else {
    JITCCL_ASK("test_wait");
  }
#undef JITCCL_ASK
  return ended != 0;
}
/// Stops the kernel if `*clock` advances by more than `patience` first. It spares power to sleep
/// for `nap` nanoseconds between two looks.
JITCCL_DEVICE void await_phase(SharedAddress barrier, u32 parity, const u64* clock, u64 patience,
                               u32 nap) {
  constexpr u32 kSpinsPerPoll = 4096;
  u64 start = ~u64{0};
#pragma unroll 1
  for (u32 spins = 1; !phase_has_ended(barrier, parity); ++spins) {
    if (nap != 0) asm volatile("nanosleep.u32 %0;" ::"r"(nap));
    if (spins % kSpinsPerPoll != 0) continue;
    const u64 now = load_relaxed(clock);
    start = now < start ? now : start;
    if (now - start > patience) stop_kernel();
  }
}

/// Lets TMA see what the wave's lanes have acquired.
JITCCL_DEVICE void fence_async_proxy() {
  asm volatile("bar.warp.sync 0xFFFFFFFF; fence.proxy.async.global;" ::: "memory");
}

/// Copies the map's box at (`byte`, `row`) to the same place in each of the cluster's `Blocks`.
template <u32 Blocks>
JITCCL_DEVICE void copy_box(SharedAddress to, const TensorMap* map, u32 byte, u32 row,
                            SharedAddress barrier) {
#define JITCCL_COPY_BOX \
  "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (Blocks == 1) {
    asm volatile(JITCCL_COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(map), "r"(byte),
                 "r"(row), "r"(barrier)
                 : "memory");
  } else {
    asm volatile(JITCCL_COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(map), "r"(byte), "r"(row), "r"(barrier), "h"(u16{(1 << Blocks) - 1})
                 : "memory");
  }
#undef JITCCL_COPY_BOX
}

/// The same for a map whose boxes are several slabs of 128 bytes deep.
JITCCL_DEVICE void copy_deep_box(SharedAddress to, const TensorMap* map, u32 slab, u32 row,
                                 SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, %2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(row), "r"(slab), "r"(barrier)
      : "memory");
}

// These only fill caches, so they may come before the wait for the previous kernel.
JITCCL_DEVICE void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}
JITCCL_DEVICE void prefetch_box(const TensorMap* map, u32 byte, u32 row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(byte),
               "r"(row));
}
JITCCL_DEVICE void prefetch_deep_box(const TensorMap* map, u32 slab, u32 row) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, %1, %2}];" ::"l"(map), "r"(row),
               "r"(slab));
}

/// The reverse of sm80's load_matrices.
JITCCL_DEVICE void store_matrices(SharedAddress row, Pack p) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3])
               : "memory");
}

/// The half of an operand's descriptor that varies. Adding 1 moves the start by 16 bytes.
JITCCL_DEVICE u32 describe_operand(SharedAddress start, u32 panel_bytes) {
  return panel_bytes / 16 << 16 | (start & 0x3FFFF) / 16;
}
/// The other half says that it has swizzled rows of 128 bytes.
JITCCL_DEVICE u64 whole_descriptor(u32 operand) {
  constexpr u64 kEightRows = u64{1024 / 16} << 32;
  constexpr u64 kSwizzle128 = u64{1} << 62;
  return kSwizzle128 | kEightRows | operand;
}

JITCCL_DEVICE void begin_warpgroup_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JITCCL_DEVICE void commit_warpgroup_mma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending>
JITCCL_DEVICE void await_warpgroup_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
/// Keeps the compiler from reading sums before the wait for them.
template <u32 Count>
JITCCL_DEVICE void take_up(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction names each sum's register. The other operands come first, as outputs, so that
// their numbers are the same at every width.
// clang-format off
#define JITCCL_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define JITCCL_NAMES_32 JITCCL_NAMES_16 \
  ", %11, %12, %13, %14, %15, %16, %17, %18"
#define JITCCL_NAMES_64 JITCCL_NAMES_32 \
  ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define JITCCL_NAMES_96 JITCCL_NAMES_64 \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define JITCCL_NAMES_128 JITCCL_NAMES_96 \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define JITCCL_NAMES_160 JITCCL_NAMES_128 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define JITCCL_NAMES_192 JITCCL_NAMES_160 \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define JITCCL_NAMES_224 JITCCL_NAMES_192 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114"
#define JITCCL_NAMES_256 JITCCL_NAMES_224 \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define JITCCL_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define JITCCL_16(i) JITCCL_4(i), JITCCL_4((i) + 4), JITCCL_4((i) + 8), JITCCL_4((i) + 12)
#define JITCCL_SUMS_16 JITCCL_4(0), JITCCL_4(4)
#define JITCCL_SUMS_32 JITCCL_16(0)
#define JITCCL_SUMS_64 JITCCL_SUMS_32, JITCCL_16(16)
#define JITCCL_SUMS_96 JITCCL_SUMS_64, JITCCL_16(32)
#define JITCCL_SUMS_128 JITCCL_SUMS_96, JITCCL_16(48)
#define JITCCL_SUMS_160 JITCCL_SUMS_128, JITCCL_16(64)
#define JITCCL_SUMS_192 JITCCL_SUMS_160, JITCCL_16(80)
#define JITCCL_SUMS_224 JITCCL_SUMS_192, JITCCL_16(96)
#define JITCCL_SUMS_256 JITCCL_SUMS_224, JITCCL_16(112)
#define JITCCL_WGMMA(n, types, transposes) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n types \
               " {" JITCCL_NAMES_##n "}, %0, %1, p, 1, 1" transposes ";}" \
               : "+l"(a), "+l"(b), "+r"(adds), JITCCL_SUMS_##n)
/// Starts sums = A x B, or += if it `adds`, for 64 rows, n columns and 32 bytes of depth.
#define JITCCL_GROUP_PRODUCT(n) \
  template <class T, bool TransposedB> \
  JITCCL_DEVICE void warpgroup_mma(float (&sums)[(n) / 2], u64 a, u64 b, u32 adds) { \
    if constexpr (kSame<T, f8>) JITCCL_WGMMA(n, "k32.f32.e4m3.e4m3", ""); \
    else if constexpr (kSame<T, f16> && TransposedB) JITCCL_WGMMA(n, "k16.f32.f16.f16", ", 0, 1"); \
    else if constexpr (kSame<T, f16>) JITCCL_WGMMA(n, "k16.f32.f16.f16", ", 0, 0"); \
    else if constexpr (TransposedB) JITCCL_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 1"); \
    else JITCCL_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 0"); \
  }
JITCCL_GROUP_PRODUCT(16)
JITCCL_GROUP_PRODUCT(32)
JITCCL_GROUP_PRODUCT(64)
JITCCL_GROUP_PRODUCT(96)
JITCCL_GROUP_PRODUCT(128)
JITCCL_GROUP_PRODUCT(192)
JITCCL_GROUP_PRODUCT(224)
JITCCL_GROUP_PRODUCT(256)
// clang-format on

}  // namespace jitccl
