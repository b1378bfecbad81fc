#pragma once

#include "arch/types.cuh"
#include "reduce_abi.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

struct Sum {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return a + b;
  }
};
struct Avg : Sum {};
struct PremulSum : Sum {};

struct Product {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return a * b;
  }
};

/// For floats it is IEEE 754's maximum: a NaN wins, and +0 is above -0.
struct Max {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return a > b ? a : b;
  }
  static JITCCL_DEVICE float combine(float a, float b) { return of_floats<u32>(a, b); }
  static JITCCL_DEVICE double combine(double a, double b) { return of_floats<u64>(a, b); }

  template <class Bits, class V>
  static JITCCL_DEVICE V of_floats(V a, V b) {
    if (a == b) return bit_cast<V>(bit_cast<Bits>(a) & bit_cast<Bits>(b));
    return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression): it finds a NaN.
  }
};

struct Min {
  template <class V>
  static JITCCL_DEVICE V combine(V a, V b) {
    return a < b ? a : b;
  }
  static JITCCL_DEVICE float combine(float a, float b) { return -Max::combine(-a, -b); }
  static JITCCL_DEVICE double combine(double a, double b) { return -Max::combine(-a, -b); }
};

struct BitAnd {
  static JITCCL_DEVICE u32 combine(u32 a, u32 b) { return a & b; }
};
struct BitOr {
  static JITCCL_DEVICE u32 combine(u32 a, u32 b) { return a | b; }
};
struct BitXor {
  static JITCCL_DEVICE u32 combine(u32 a, u32 b) { return a ^ b; }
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

/// The mean of 64-bit integers, whose sum no register holds. It rounds towards zero.
template <class T, int World, class Value>
JITCCL_DEVICE u64 mean_of(Value value) {
  // With this offset no term is negative. The sum is then divided half by half, as on paper.
  constexpr u64 kOffset = kSame<T, i64> ? u64{1} << 63 : 0;
  const auto term = [&](int rank) { return static_cast<u64>(value(rank)) + kOffset; };
  const u64 low = fold<Sum, World>([&](int rank) { return term(rank) & 0xFFFFFFFF; });
  const u64 high = fold<Sum, World>([&](int rank) { return term(rank) >> 32; });
  const u64 rest = (high % World << 32) + low;
  const u64 mean = (high / World << 32) + rest / World;
  return mean - kOffset + u64{mean < kOffset && rest % World != 0};
}

/// Reduces the integers `value(rank)`. The result's low bits are those of a T.
template <class T, class Op, int World, class Value>
JITCCL_DEVICE u64 fold_integers(Value value) {
  if constexpr (kSame<Op, Max> || kSame<Op, Min>) {
    // The plus widens a narrow integer. Comparing it as it is would take more registers.
    return fold<Op, World>([&](int rank) { return +value(rank); });
  } else if constexpr (!kSame<Op, Avg>) {
    // Unsigned arithmetic wraps, and the compiler drops the high bits that nobody uses.
    return fold<Op, World>([&](int rank) { return static_cast<u64>(value(rank)); });
  } else if constexpr (sizeof(T) == 8) {
    return mean_of<T, World>(value);
  } else {
    return fold<Op, World>([&](int rank) { return i64{value(rank)}; });
  }
}

struct Unscaled {
  template <class V>
  JITCCL_DEVICE V operator()(V term) const {
    return term;
  }
};

struct Scaled {
  JITCCL_DEVICE float operator()(float term) const { return term * args.factor; }
  JITCCL_DEVICE double operator()(double term) const { return term * args.wide_factor; }

  const PremulArgs& args;
};

/// Reduces the elements of up to 32 bits in `word(rank)`.
template <class T, class Op, int World, class Word, class Scale>
JITCCL_DEVICE u32 reduce_word(Word word, Scale scale) {
  if constexpr (kSame<Op, BitAnd> || kSame<Op, BitOr> || kSame<Op, BitXor>) {
    return fold<Op, World>(word);
  } else if constexpr (kSame<T, boolean>) {
    return kSame<Op, Sum> || kSame<Op, Max> ? fold<BitOr, World>(word) : fold<BitAnd, World>(word);
  } else if constexpr (kSame<T, f32>) {
    return bit_cast<u32>(
        fold<Op, World>([&](int rank) { return scale(bit_cast<float>(word(rank))); }));
  } else if constexpr (kSame<T, f16> || kSame<T, bf16>) {
    return narrow(T{},
                  {fold<Op, World>([&](int rank) { return scale(widen(T{}, word(rank)).low); }),
                   fold<Op, World>([&](int rank) { return scale(widen(T{}, word(rank)).high); })});
  } else {
    constexpr u32 kBits = 8 * sizeof(T);
    u32 result = 0;
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += kBits) {
      const u64 total = fold_integers<T, Op, World>(
          [&](int rank) { return static_cast<T>(word(rank) >> shift); });
      result |= (static_cast<u32>(total) & ~0U >> (32 - kBits)) << shift;
    }
    return result;
  }
}

/// The one place where elements are reduced, so that every algorithm gives the same bits.
template <class T, class Op, int World, class Scale = Unscaled>
JITCCL_DEVICE Pack reduce_in_rank_order(const Packs<World>& packs, Scale scale = {}) {
  Pack result;
  if constexpr (sizeof(T) < 8 || kSame<Op, BitAnd> || kSame<Op, BitOr> || kSame<Op, BitXor>) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      result.word[k] =
          reduce_word<T, Op, World>([&](int rank) { return packs.of[rank].word[k]; }, scale);
    }
  } else {
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const auto element = [&](int rank) {
        return bit_cast<T>(u64{packs.of[rank].word[k + 1]} << 32 | packs.of[rank].word[k]);
      };
      u64 total = 0;
      if constexpr (kSame<T, f64>) {
        total = bit_cast<u64>(fold<Op, World>([&](int rank) { return scale(element(rank)); }));
      } else {
        total = fold_integers<T, Op, World>(element);
      }
      result.word[k] = static_cast<u32>(total);
      result.word[k + 1] = static_cast<u32>(total >> 32);
    }
  }
  return result;
}

/// Pack `index` of a launch's output. `Op` may be a reduction followed by a user's epilogue.
template <class T, class Op, int World>
JITCCL_DEVICE Pack result_of(const CollectiveArgs& args, u32 index, const Packs<World>& packs) {
  if constexpr (requires { typename Op::Epilogue; }) {
    return Op::template finish<T>(args, index, packs);
  } else if constexpr (kSame<Op, PremulSum>) {
    return reduce_in_rank_order<T, Op>(packs, Scaled{static_cast<const PremulArgs&>(args)});
  } else {
    return reduce_in_rank_order<T, Op>(packs);
  }
}

/// Whether a mailbox or an outbox has to keep every bit of elements that are reduced. It need not
/// for the dtypes in which its reserved words are NaNs, whose payloads may change.
template <class T>
inline constexpr bool kKeepsEveryBit = !(kSame<T, f32> || kSame<T, f16> || kSame<T, bf16>);
template <class T, int World>
using MailboxOf = Mailbox<World, kKeepsEveryBit<T>>;

}  // namespace jitccl
