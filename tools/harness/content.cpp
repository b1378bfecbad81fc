#include "tools/harness/content.hpp"

#include <algorithm>
#include <cstring>

namespace jitccl::harness {

Content in_runs(std::size_t length,
                std::function<void(std::size_t, std::size_t, std::span<std::byte>)> write) {
  return [length, write = std::move(write)](std::size_t offset, std::span<std::byte> part) {
    while (!part.empty()) {
      const std::size_t size = std::min(part.size(), length - offset % length);
      write(offset / length, offset % length, part.first(size));
      part = part.subspan(size);
      offset += size;
    }
  };
}

Content repeating(const std::vector<Bits>& elements, std::size_t size) {
  std::vector<std::byte> period(elements.size() * size);
  for (std::size_t i = 0; i < elements.size(); ++i)
    std::memcpy(&period[i * size], &elements[i], size);
  return in_runs(period.size(), [period](std::size_t, std::size_t at, std::span<std::byte> piece) {
    std::memcpy(piece.data(), &period[at], piece.size());
  });
}

Content periodic(std::size_t count, DType dtype, const std::function<Bits(std::size_t)>& at) {
  std::vector<Bits> period(std::min(count, kPeriod));
  for (std::size_t i = 0; i < period.size(); ++i) period[i] = at(i);
  return repeating(period, size_of(dtype));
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
