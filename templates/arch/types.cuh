#pragma once

#include "abi.cuh"

namespace jitccl {

// Element types. Kernels move them as raw words and compute in wider types.
using f32 = float;
using f64 = double;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using boolean = bool;
struct f16 {  // NOLINT(readability-identifier-naming)
  u16 bits;
};
struct bf16 {  // NOLINT(readability-identifier-naming)
  u16 bits;
};
struct f8 {  // NOLINT(readability-identifier-naming)
  u8 bits;
};

/// The two 16-bit elements of a word, widened.
struct FloatPair {
  float low;
  float high;
};

struct PackPair {
  Pack first;
  Pack second;
};

/// How many groups of copies a wait leaves under way.
template <u32 Groups>
struct Pending {};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

}  // namespace jitccl
