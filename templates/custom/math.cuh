#pragma once

// Functions for users' code. They are made of IEEE additions, products and quotients alone, so
// they need no device library and give the same bits on every family.

#include "arch/types.cuh"

namespace jitccl::custom {

// In these two a NaN wins.
// NOLINTBEGIN(misc-redundant-expression)
template <class A, class B>
JITCCL_DEVICE auto max(A a, B b) {
  return a > b || a != a ? a : b;
}
template <class A, class B>
JITCCL_DEVICE auto min(A a, B b) {
  return a < b || a != a ? a : b;
}
// NOLINTEND(misc-redundant-expression)

template <class V>
JITCCL_DEVICE V abs(V x) {
  return x <= 0 ? V{0} - x : x;  // Unlike -x, this makes +0 of both zeros.
}

JITCCL_DEVICE float sqrt(float x) { return square_root(x); }

namespace detail {

/// e^x as 2^exponent * (1 + excess).
struct Exponential {
  int exponent;
  float excess;
};

JITCCL_DEVICE Exponential split_exponential(float x) {
  x = min(max(x, -110.0F), 90.0F);  // Beyond these the result is zero, or infinite, all the same.
  // This number's last place is 1, so adding it rounds to a whole number.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float whole = shifted - kRounder;
  // ln 2 in two parts, of which the first is short enough for its product to be exact.
  const float r = (x - whole * 0x1.62e4p-1F) - whole * 0x1.7f7d1cp-20F;
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  return {static_cast<int>(bit_cast<u32>(shifted) - bit_cast<u32>(kRounder)),
          r + r * r * (0.5F + r * (1.0F / 6 + r * tail))};
}

JITCCL_DEVICE float power_of_two(int exponent) {
  return bit_cast<float>((static_cast<u32>(exponent) + 127) << 23);
}

}  // namespace detail

JITCCL_DEVICE float exp(float x) {
  const detail::Exponential e = detail::split_exponential(x);
  // Two factors, since one float cannot hold the powers at either end of the range.
  const int half = e.exponent / 2;
  return (1 + e.excess) * detail::power_of_two(half) * detail::power_of_two(e.exponent - half);
}

JITCCL_DEVICE float log(float x) {
  constexpr u32 kInfinity = 0x7F800000;
  if (x == 0) return -bit_cast<float>(kInfinity);
  if (x < 0) return bit_cast<float>(kInfinity | 1U << 22);
  if (bit_cast<u32>(x) >= kInfinity) return x;
  const int boost = x < 0x1p-126F ? 24 : 0;  // Makes a subnormal normal.
  const u32 bits = bit_cast<u32>(x * detail::power_of_two(boost));
  // x is 2^exponent * m, with m within a factor of sqrt(2) of 1, and log(m) is 2 atanh(s).
  const int exponent = static_cast<int>(bits - bit_cast<u32>(0.70710678F)) >> 23;
  const auto m = bit_cast<float>(bits - (static_cast<u32>(exponent) << 23));
  const float s = (m - 1) / (m + 1);
  const float q = s * s;
  const float tail = q * (1.0F / 3 + q * (1.0F / 5 + q * (1.0F / 7 + q * (1.0F / 9))));
  return static_cast<float>(exponent - boost) * 0.69314718F + 2 * (s + s * tail);
}

JITCCL_DEVICE float tanh(float x) {
  const detail::Exponential e = detail::split_exponential(2 * min(abs(x), 10.0F));
  const float scale = detail::power_of_two(e.exponent);
  const float less_one = scale * e.excess + (scale - 1);  // Stays accurate near zero.
  const u32 sign = bit_cast<u32>(x) & 0x80000000;
  return bit_cast<float>(bit_cast<u32>(less_one / (less_one + 2)) | sign);
}

JITCCL_DEVICE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
JITCCL_DEVICE float silu(float x) { return x / (1 + exp(-x)); }

/// x times the normal distribution at x, by formula 7.1.26 of Abramowitz and Stegun.
JITCCL_DEVICE float gelu(float x) {
  const float t = 1 / (1 + 0.3275911F * 0.70710678F * abs(x));
  const float high = 1.421413741F + t * (-1.453152027F + t * 1.061405429F);
  const float tail = 0.5F * t * (0.254829592F + t * (-0.284496736F + t * high)) * exp(-x * x / 2);
  return x * (x < 0 ? tail : 1 - tail);
}

/// The approximation x * (1 + tanh(u)) / 2, which is x * sigmoid(2 u).
JITCCL_DEVICE float gelu_tanh(float x) {
  return x / (1 + exp(-1.59576912F * x * (1 + 0.044715F * x * x)));
}

}  // namespace jitccl::custom
