#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace jitccl::cache {

/// An XXH3-128 hash.
struct Digest {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  [[nodiscard]] std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

/// Hashes a list of fields. Their lengths count too, so {"ab", "c"} and {"a", "bc"} differ.
Digest digest(std::span<const std::string_view> fields);
inline Digest digest(std::initializer_list<std::string_view> fields) {
  return digest(std::span(fields.begin(), fields.size()));
}

/// Names an entry. It has two halves so that a host without the producer can still find what any
/// producer made of the same content.
struct Key {
  Digest content;
  Digest producer;

  [[nodiscard]] std::string hex() const;
  auto operator<=>(const Key&) const = default;
};

}  // namespace jitccl::cache
