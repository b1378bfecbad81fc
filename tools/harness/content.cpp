#include "tools/harness/content.hpp"

#include <algorithm>
#include <cstring>

namespace jitccl::harness {
namespace {

/// Cuts a range at multiples of `length`, and calls `write(run, offset within it, piece)`.
template <class Write>
Content in_runs(std::size_t length, const Write& write) {
  return [=](std::size_t offset, std::span<std::byte> part) {
    while (!part.empty()) {
      const std::size_t size = std::min(part.size(), length - offset % length);
      write(offset / length, offset % length, part.first(size));
      part = part.subspan(size);
      offset += size;
    }
  };
}

}  // namespace

Content repeating(const std::vector<Bits>& elements, std::size_t size) {
  std::vector<std::byte> period(elements.size() * size);
  for (std::size_t i = 0; i < elements.size(); ++i)
    std::memcpy(&period[i * size], &elements[i], size);
  return in_runs(period.size(), [period](std::size_t, std::size_t at, std::span<std::byte> piece) {
    std::memcpy(piece.data(), &period[at], piece.size());
  });
}

Content interleaved(std::vector<Content> parts, std::size_t row_bytes) {
  return in_runs(row_bytes, [parts = std::move(parts), row_bytes](std::size_t run, std::size_t at,
                                                                  auto piece) {
    parts[run % parts.size()](run / parts.size() * row_bytes + at, piece);
  });
}

Content part_of(Content whole, int index, int parts, std::size_t row_bytes) {
  return in_runs(row_bytes,
                 [=, whole = std::move(whole)](std::size_t row, std::size_t at, auto piece) {
                   whole((row * parts + index) * row_bytes + at, piece);
                 });
}

}  // namespace jitccl::harness
