#pragma once

// What buffers hold, as functions, so that gigabytes need not be kept on the host.

#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

#include "tools/harness/elements.hpp"

namespace jitccl::harness {

/// It is a prime, so data that lands a whole number of packs, blocks or slices astray still shows.
inline constexpr std::size_t kPeriod = 30011;
/// What memory holds that no call has written. As any dtype it exceeds results of ordinary data.
inline constexpr std::byte kUntouched{0x7B};

/// Writes the part of a buffer that starts `offset` bytes in.
using Content = std::function<void(std::size_t offset, std::span<std::byte> part)>;

/// Repeats `elements`, each `size` bytes, for ever.
Content repeating(const std::vector<Bits>& elements, std::size_t size);

/// Repeats `values`, as they lie in memory.
template <class Value>
Content repeating(const std::vector<Value>& values) {
  std::vector<Bits> elements(values.size());
  for (std::size_t i = 0; i < values.size(); ++i)
    std::memcpy(&elements[i], &values[i], sizeof(Value));
  return repeating(elements, sizeof(Value));
}

/// Repeats `at(i)` after `count` elements or kPeriod, which makes gigabytes cheap to check.
Content periodic(std::size_t count, DType dtype, const std::function<Bits(std::size_t)>& at);

/// Cuts a range at multiples of `length`, and calls `write(run, offset within it, piece)`.
Content in_runs(std::size_t length,
                std::function<void(std::size_t, std::size_t, std::span<std::byte>)> write);

/// The first `row_bytes` of each part in turn, then the next `row_bytes` of each, and so on.
Content interleaved(std::vector<Content> parts, std::size_t row_bytes);
/// The reverse: part `index` of `parts`.
Content part_of(Content whole, int index, int parts, std::size_t row_bytes);

}  // namespace jitccl::harness
