#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace jitccl::cache {

inline constexpr std::size_t kWordBytes = 8;

inline std::string to_word(std::uint64_t value) {
  std::string word(kWordBytes, '\0');
  for (std::size_t i = 0; i < kWordBytes; ++i) word[i] = static_cast<char>(value >> (8 * i));
  return word;
}

/// Reads the first word of `bytes`, which must hold one.
inline std::uint64_t from_word(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t i = 0; i < kWordBytes; ++i) {
    value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
  }
  return value;
}

}  // namespace jitccl::cache
