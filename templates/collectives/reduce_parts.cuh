#pragma once

// NCCL has no bitwise reductions and no 16-bit integers, and in its max and min a number beats a
// NaN. So for these it only moves the values between nodes, and this kernel reduces them.

#include "call_check_abi.cuh"
#include "collectives/reduce.cuh"

namespace jitccl {

template <class T>
JITCCL_DEVICE Pack extremum(Packs<2> both, bool is_min) {
  return is_min ? reduce_in_rank_order<T, Min>(both) : reduce_in_rank_order<T, Max>(both);
}

JITCCL_DEVICE Pack reduce_pair(const PartsArgs& args, Packs<2> both) {
  if (args.how == PartsArgs::bit_and) return reduce_in_rank_order<u32, BitAnd>(both);
  if (args.how == PartsArgs::bit_or) return reduce_in_rank_order<u32, BitOr>(both);
  if (args.how == PartsArgs::bit_xor) return reduce_in_rank_order<u32, BitXor>(both);
  if (args.how == PartsArgs::sum_of_16_bits) return reduce_in_rank_order<u16, Sum>(both);
  if (args.how == PartsArgs::product_of_16_bits) return reduce_in_rank_order<u16, Product>(both);
  if (args.how == PartsArgs::extremum_of_i16) return extremum<i16>(both, args.is_min);
  if (args.how == PartsArgs::extremum_of_u16) return extremum<u16>(both, args.is_min);
  if (args.how == PartsArgs::extremum_of_f16) return extremum<f16>(both, args.is_min);
  if (args.how == PartsArgs::extremum_of_bf16) return extremum<bf16>(both, args.is_min);
  if (args.how == PartsArgs::extremum_of_f32) return extremum<f32>(both, args.is_min);
  return extremum<f64>(both, args.is_min);
}

JITCCL_DEVICE void reduce_parts(const PartsArgs& args) {
#pragma unroll 1
  for (u32 i = block_index() * thread_count() + thread_index(); i < args.packs;
       i += block_count() * thread_count()) {
    Pack result = load(args.input + i);
#pragma unroll 1
    for (u32 part = 1; part < args.parts; ++part) {
      result = reduce_pair(args, {{result, load(args.input + (part * args.packs + i))}});
    }
    store(args.output + i, result);
  }
}

}  // namespace jitccl

JITCCL_KERNEL(jitccl::kMaxThreads, 1) jitccl_reduce_parts(JITCCL_ARGS(jitccl::PartsArgs) args) {
  jitccl::reduce_parts(args);
}
