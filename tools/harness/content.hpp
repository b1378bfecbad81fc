#pragma once

// What buffers hold, as functions, so that gigabytes need not be kept on the host.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "tools/harness/elements.hpp"

namespace jitccl::harness {

/// Writes the part of a buffer that starts `offset` bytes in.
using Content = std::function<void(std::size_t offset, std::span<std::byte> part)>;

/// Repeats `elements`, each `size` bytes, for ever.
Content repeating(const std::vector<Bits>& elements, std::size_t size);

/// The first `row_bytes` of each part in turn, then the next `row_bytes` of each, and so on.
Content interleaved(std::vector<Content> parts, std::size_t row_bytes);
/// The reverse: part `index` of `parts`.
Content part_of(Content whole, int index, int parts, std::size_t row_bytes);

}  // namespace jitccl::harness
