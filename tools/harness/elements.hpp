#pragma once

// Test data, and arithmetic on it that shares no code with the kernels.

#include <cstdint>
#include <jitccl/types.hpp>
#include <span>

namespace jitccl::harness {

/// One element's bits, in the low end.
using Bits = std::uint64_t;

/// The factor of every pre-multiplied sum. No float holds it exactly.
inline constexpr double kFactor = 0.3;

enum class Data {
  ordinary,  ///< Finite values of mixed sign and size, so that the order of addition shows.
  awkward,   ///< Also both zeros, subnormals, infinities, NaNs and the protocol's own words.
};

double to_double(Bits bits, DType dtype);
/// Rounds to nearest, ties to even.
Bits from_double(double value, DType dtype);
/// Rounds to e4m3, and saturates.
Bits to_e4m3(double value, bool fnuz);
/// Not for its NaN.
double from_e4m3(Bits bits, bool fnuz);
bool is_nan(Bits bits, DType dtype);

/// Element `index` of a rank's input: a pure function, so every rank knows every input.
Bits element(std::uint64_t seed, int rank, std::size_t index, DType dtype, Data data);
/// What the library promises for these ranks' elements.
Bits reduce(std::span<const Bits> by_rank, DType dtype, ReduceOp op);

}  // namespace jitccl::harness
