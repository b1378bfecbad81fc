#include "tools/harness/elements.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "templates/abi.cuh"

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
  return {8, 23};
}

/// SplitMix64's finaliser.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58'476D'1CE4'E5B9;
  x = (x ^ x >> 27) * 0x94D0'49BB'1331'11EB;
  return x ^ x >> 31;
}

Bits ordinary(std::uint64_t random, DType dtype) {
  if (dtype == DType::i32) return static_cast<Bits>(random);
  const Format format = format_of(dtype);
  const auto exponent = static_cast<Bits>(format.bias() - 12 + (random >> 32) % 20);
  return (random & (format.sign() | (format.implicit_one() - 1))) | exponent
                                                                        << format.fraction_bits;
}

Bits awkward(std::uint64_t kind, std::uint64_t random, std::size_t index, DType dtype) {
  const Format format = format_of(dtype);
  const Bits sign = random & format.sign();
  const auto part_of = [&](Bits word) {
    return size_of(dtype) == 4 ? word : word >> 16 * (index % 2) & 0xFFFF;
  };
  const std::array<Bits, 10> choices{
      sign,
      format.sign(),
      sign | static_cast<Bits>(random & (format.implicit_one() - 1)),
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

Bits reduce_integers(std::span<const Bits> by_rank, ReduceOp op) {
  const auto as_signed = [](Bits bits) { return static_cast<std::int32_t>(bits); };
  if (op == ReduceOp::max) return std::ranges::max(by_rank, {}, as_signed);
  if (op == ReduceOp::min) return std::ranges::min(by_rank, {}, as_signed);
  std::int64_t sum = 0;
  for (const Bits bits : by_rank) sum += as_signed(bits);
  return static_cast<Bits>(op == ReduceOp::avg ? sum / std::ssize(by_rank) : sum);
}

}  // namespace

double to_double(Bits bits, DType dtype) {
  if (dtype == DType::f32) return std::bit_cast<float>(bits);
  if (dtype == DType::bf16) return std::bit_cast<float>(bits << 16);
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

bool is_nan(Bits bits, DType dtype) {
  return dtype != DType::i32 && std::isnan(to_double(bits, dtype));
}

Bits element(std::uint64_t seed, int rank, std::size_t index, DType dtype, Data data) {
  const std::uint64_t random = mix(mix(seed * kMaxRanks + rank + 1) + index);
  if (data == Data::ordinary) return ordinary(random, dtype);
  // A kind lasts a whole pack. Half the time all ranks have the same, or NaNs would win every sum.
  const std::uint64_t shared = mix(mix(~seed) + index * size_of(dtype) / kPackBytes);
  return awkward(shared % 2 == 0 ? shared / 2 : mix(shared + rank), random, index, dtype);
}

Bits reduce(std::span<const Bits> by_rank, DType dtype, ReduceOp op) {
  if (dtype == DType::i32) return reduce_integers(by_rank, op);
  const auto value = [&](Bits bits) { return static_cast<float>(to_double(bits, dtype)); };
  if (op == ReduceOp::max || op == ReduceOp::min) {
    const auto nan = std::ranges::find_if(by_rank, [&](Bits bits) { return is_nan(bits, dtype); });
    if (nan != by_rank.end()) return *nan;
    const auto order = [&](Bits bits) {
      return std::pair(value(bits), !std::signbit(value(bits)));
    };
    return op == ReduceOp::max ? std::ranges::max(by_rank, {}, order)
                               : std::ranges::min(by_rank, {}, order);
  }
  float sum = value(by_rank.front());
  for (const Bits bits : by_rank.subspan(1)) sum += value(bits);
  if (op == ReduceOp::avg) sum /= static_cast<float>(by_rank.size());
  return from_double(sum, dtype);
}

}  // namespace jitccl::harness
