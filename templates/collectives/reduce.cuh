#pragma once

#include "arch/types.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

struct Sum {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return a + b;
  }
};
struct Avg : Sum {};

/// IEEE 754's maximum: a NaN wins, and +0 is above -0.
struct Max {
  static JITCCL_DEVICE i64 combine(i64 a, i64 b) { return a > b ? a : b; }
  static JITCCL_DEVICE float combine(float a, float b) {
    if (a == b) return bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));
    return a > b || a != a ? a : b;
  }
};

struct Min {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return -Max::combine(-a, -b);
  }
};

JITCCL_DEVICE FloatPair widen(bf16 /*type*/, u32 word) {
  return {bit_cast<float>(word << 16), bit_cast<float>(word & 0xFFFF0000)};
}

/// Combines `value(0)`, `value(1)`... in that order. Starting from zero would lose a negative zero.
template <class Op, int World, class Value>
JITCCL_DEVICE auto fold(Value value) {
  auto total = value(0);
#pragma unroll
  for (int rank = 1; rank < World; ++rank) total = Op::combine(total, value(rank));
  if constexpr (kSame<Op, Avg>) total /= World;
  return total;
}

/// The one place where elements are reduced, so that every algorithm gives the same bits.
template <class T, class Op, int World>
JITCCL_DEVICE Pack reduce_in_rank_order(const Packs<World>& packs) {
  Pack result;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const auto word = [&](int rank) { return packs.of[rank].word[k]; };
    if constexpr (kSame<T, i32>) {
      result.word[k] = static_cast<u32>(
          fold<Op, World>([&](int rank) { return i64{static_cast<i32>(word(rank))}; }));
    } else if constexpr (kSame<T, f32>) {
      result.word[k] =
          bit_cast<u32>(fold<Op, World>([&](int rank) { return bit_cast<float>(word(rank)); }));
    } else {
      result.word[k] =
          narrow(T{}, {fold<Op, World>([&](int rank) { return widen(T{}, word(rank)).low; }),
                       fold<Op, World>([&](int rank) { return widen(T{}, word(rank)).high; })});
    }
  }
  return result;
}

/// Pack `index` of a launch's output. `Op` may be a reduction followed by a user's epilogue.
template <class T, class Op, int World>
JITCCL_DEVICE Pack result_of(const CollectiveArgs& args, u32 index, const Packs<World>& packs) {
  if constexpr (requires { typename Op::Epilogue; }) {
    return Op::template finish<T>(args, index, packs);
  } else {
    return reduce_in_rank_order<T, Op>(packs);
  }
}

/// A mailbox for elements on their way to a reduction. It keeps every bit, except of the dtypes in
/// which its reserved words are NaNs, whose payloads need not be kept.
template <class T, int World>
using MailboxOf = Mailbox<World, !(kSame<T, f32> || kSame<T, f16> || kSame<T, bf16>)>;

}  // namespace jitccl
