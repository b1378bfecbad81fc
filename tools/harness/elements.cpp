#include "tools/harness/elements.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "runtime/base/dtypes.hpp"

namespace jitccl::harness {
namespace {

/// An IEEE 754 binary format.
struct Format {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] Bits sign() const { return Bits{1} << (exponent_bits + fraction_bits); }
  [[nodiscard]] Bits implicit_one() const { return Bits{1} << fraction_bits; }
  [[nodiscard]] Bits infinity() const { return sign() - implicit_one(); }
};

Format format_of(DType dtype) {
  if (dtype == DType::f16) return {5, 10};
  if (dtype == DType::bf16) return {8, 7};
  if (dtype == DType::f64) return {11, 52};
  return {8, 23};
}

bool is_real(DType dtype) { return facts_of(dtype).kind == DTypeFacts::real; }
Bits all_ones(DType dtype) { return ~Bits{0} >> (64 - 8 * size_of(dtype)); }

/// SplitMix64's finaliser.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58'476D'1CE4'E5B9;
  x = (x ^ x >> 27) * 0x94D0'49BB'1331'11EB;
  return x ^ x >> 31;
}

Bits ordinary(std::uint64_t random, DType dtype) {
  if (!is_real(dtype)) return random & all_ones(dtype);
  const Format format = format_of(dtype);
  const auto exponent = static_cast<Bits>(format.bias() - 12 + (random >> 32) % 20);
  return (random & (format.sign() | (format.implicit_one() - 1))) | exponent
                                                                        << format.fraction_bits;
}

Bits awkward(std::uint64_t kind, std::uint64_t random, std::size_t index, DType dtype) {
  // An integer's extremes are the patterns of a float of its width that has no fraction.
  const int width = static_cast<int>(8 * size_of(dtype));
  const Format format = is_real(dtype) || width == 32 ? format_of(dtype) : Format{width - 1, 0};
  const Bits sign = random & format.sign();
  const auto part_of = [&](Bits word) {
    return (word << 32 | word) >> index * width % 32 & all_ones(dtype);
  };
  const std::array<Bits, 10> choices{
      sign,
      format.sign(),
      sign | (random & (format.implicit_one() - 1)),
      sign | format.infinity(),
      sign | (format.infinity() - 1),
      sign | format.infinity() | 1,
      part_of(kEmptyWord - (random >> 40) % 2),
      part_of(kEmptyWord ^ kMailboxScramble),
      part_of((kEmptyWord - (random >> 40) % 3) ^ kMailboxScramble),
      ordinary(random, dtype),
  };
  return choices[kind % choices.size()];
}

Bits reduce_integers(std::span<const Bits> by_rank, DType dtype, ReduceOp op) {
  __extension__ using Wide = __int128;
  const bool is_signed =
      dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 || dtype == DType::i64;
  const Bits mask = all_ones(dtype);
  const auto value = [&](Bits bits) {
    return is_signed && bits > mask / 2 ? Wide{bits} - mask - 1 : Wide{bits};
  };
  Wide total = value(by_rank.front());
  for (const Bits bits : by_rank.subspan(1)) {
    if (op == ReduceOp::sum || op == ReduceOp::avg) total += value(bits);
    if (op == ReduceOp::max) total = std::max(total, value(bits));
    if (op == ReduceOp::min) total = std::min(total, value(bits));
    if (op == ReduceOp::product) total = Bits{static_cast<Bits>(total) * bits};
    if (op == ReduceOp::bit_and) total &= bits;
    if (op == ReduceOp::bit_or) total |= bits;
    if (op == ReduceOp::bit_xor) total ^= bits;
  }
  if (op == ReduceOp::avg) total /= std::ssize(by_rank);
  return dtype == DType::boolean ? static_cast<Bits>(total != 0) : static_cast<Bits>(total) & mask;
}

/// `Real` is the type that the arithmetic is done in.
template <class Real>
Bits reduce_reals(std::span<const Bits> by_rank, DType dtype, ReduceOp op) {
  const auto factor = static_cast<Real>(op == ReduceOp::premul_sum ? kFactor : 1);
  // It is volatile, so that no compiler fuses the product with the sum.
  const auto value = [&](Bits bits) -> Real {
    const volatile Real term = static_cast<Real>(to_double(bits, dtype)) * factor;
    return term;
  };
  if (op == ReduceOp::max || op == ReduceOp::min) {
    const auto nan = std::ranges::find_if(by_rank, [&](Bits bits) { return is_nan(bits, dtype); });
    if (nan != by_rank.end()) return *nan;
    const auto order = [&](Bits bits) {
      return std::pair(value(bits), !std::signbit(value(bits)));
    };
    return op == ReduceOp::max ? std::ranges::max(by_rank, {}, order)
                               : std::ranges::min(by_rank, {}, order);
  }
  Real total = value(by_rank.front());
  for (const Bits bits : by_rank.subspan(1)) {
    total = op == ReduceOp::product ? total * value(bits) : total + value(bits);
  }
  if (op == ReduceOp::avg) total /= static_cast<Real>(by_rank.size());
  return from_double(total, dtype);
}

}  // namespace

double to_double(Bits bits, DType dtype) {
  if (dtype == DType::f64) return std::bit_cast<double>(bits);
  if (dtype == DType::f32) return std::bit_cast<float>(static_cast<u32>(bits));
  if (dtype == DType::bf16) return std::bit_cast<float>(static_cast<u32>(bits << 16));
  const Format format = format_of(dtype);
  const Bits magnitude = bits & (format.sign() - 1);
  const auto exponent = static_cast<int>(magnitude >> format.fraction_bits);
  const Bits fraction = magnitude % format.implicit_one();
  double value = std::ldexp(exponent == 0 ? fraction : fraction + format.implicit_one(),
                            std::max(exponent, 1) - format.bias() - format.fraction_bits);
  if (magnitude == format.infinity()) value = std::numeric_limits<double>::infinity();
  if (magnitude > format.infinity()) value = std::numeric_limits<double>::quiet_NaN();
  return magnitude == bits ? value : -value;
}

Bits from_double(double value, DType dtype) {
  if (dtype == DType::f64) return std::bit_cast<Bits>(value);
  const Format format = format_of(dtype);
  const Bits sign = std::signbit(value) ? format.sign() : 0;
  if (std::isnan(value)) return format.sign() - 1;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(std::ilogb(value), 1 - format.bias());
  const double steps = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  // A fraction that rounds up to the next power of two carries into the exponent.
  const double magnitude = std::ldexp(exponent + format.bias() - 1, format.fraction_bits) + steps;
  return sign | static_cast<Bits>(std::min<double>(magnitude, format.infinity()));
}

Bits to_e4m3(double value, bool fnuz) {
  if (std::isnan(value)) return fnuz ? 0x80 : 0x7F;
  const int bias = fnuz ? 8 : 7;
  const double magnitude = std::min(std::abs(value), fnuz ? 240.0 : 448.0);
  const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
  const auto code = static_cast<Bits>((exponent + bias - 1) * 8 +
                                      std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return std::signbit(value) && (!fnuz || code != 0) ? code | 0x80 : code;
}

double from_e4m3(Bits bits, bool fnuz) {
  const auto exponent = static_cast<int>(bits >> 3 & 15);
  const double magnitude =
      std::ldexp((bits & 7) + (exponent != 0 ? 8 : 0), std::max(exponent, 1) - (fnuz ? 11 : 10));
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

bool is_nan(Bits bits, DType dtype) { return is_real(dtype) && std::isnan(to_double(bits, dtype)); }

Bits element(std::uint64_t seed, int rank, std::size_t index, DType dtype, Data data) {
  const std::uint64_t random = mix(mix(seed * kMaxRanks + rank + 1) + index);
  if (dtype == DType::boolean) return random >> 63;
  if (data == Data::ordinary) return ordinary(random, dtype);
  // A kind lasts a whole pack. Half the time all ranks have the same, or NaNs would win every sum.
  const std::uint64_t shared = mix(mix(~seed) + index * size_of(dtype) / kPackBytes);
  return awkward(shared % 2 == 0 ? shared / 2 : mix(shared + rank), random, index, dtype);
}

Bits reduce(std::span<const Bits> by_rank, DType dtype, ReduceOp op) {
  if (!is_real(dtype)) return reduce_integers(by_rank, dtype, op);
  return dtype == DType::f64 ? reduce_reals<double>(by_rank, dtype, op)
                             : reduce_reals<float>(by_rank, dtype, op);
}

}  // namespace jitccl::harness
