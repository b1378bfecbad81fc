#pragma once

// For NVIDIA processors from compute capability 9.0 on.

#include "arch/nvidia.cuh"

namespace jitccl {

// Programmatic dependent launch: a kernel is set up while the one before it still runs.
JITCCL_DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
JITCCL_DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Each launch has its arguments in fresh constant memory, where every first read would miss.
JITCCL_DEVICE void warm_up(const void* arguments, u32 bytes, const u64* first_load) {
  constexpr u32 kLine = 64;
  const u32 at = thread_index() * kLine;
  // The comparison only keeps the read alive. A prefetch may name any address.
  if (at < bytes && static_cast<const u32*>(arguments)[at / 4] == kEmptyWord) ++first_load;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(first_load));
}

}  // namespace jitccl
