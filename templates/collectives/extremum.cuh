#pragma once

#include "call_check_abi.cuh"
#include "collectives/reduce.cuh"

namespace jitccl {

template <class T>
JITCCL_DEVICE Pack extremum(Packs<2> both, bool is_min) {
  return is_min ? reduce_in_rank_order<T, Min>(both) : reduce_in_rank_order<T, Max>(both);
}

/// In NCCL's max and min a number beats a NaN. So across nodes it only moves the values, and this
/// kernel reduces them.
JITCCL_DEVICE void extremum_of_parts(const ExtremumArgs& args) {
#pragma unroll 1
  for (u32 i = block_index() * thread_count() + thread_index(); i < args.packs;
       i += block_count() * thread_count()) {
    Pack result = load(args.input + i);
#pragma unroll 1
    for (u32 part = 1; part < args.parts; ++part) {
      const Packs<2> both = {{result, load(args.input + (part * args.packs + i))}};
      if (args.type == ExtremumArgs::of_f32) result = extremum<f32>(both, args.is_min);
      if (args.type == ExtremumArgs::of_f16) result = extremum<f16>(both, args.is_min);
      if (args.type == ExtremumArgs::of_bf16) result = extremum<bf16>(both, args.is_min);
    }
    store(args.output + i, result);
  }
}

}  // namespace jitccl

JITCCL_KERNEL(jitccl::kMaxThreads, 1) jitccl_extremum(JITCCL_ARGS(jitccl::ExtremumArgs) args) {
  jitccl::extremum_of_parts(args);
}
