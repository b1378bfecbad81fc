#pragma once

// The bytes of stored files. A word is 8 bytes, little-endian. Every file has the same envelope:
//
//   magic      8 bytes, "jitccl\r\n"
//   version    word
//   body
//   checksum   two words, high then low: digest({all that comes before})
//
// No version may change the envelope. That is how a file of a newer version, which must be left
// alone, is told from one whose version word is damaged.
//
// In version 1, an entry's body is a list of fields, each a word of length and that many bytes:
//
//   key        as Key::hex(), so that an entry under the wrong name is noticed
//   bytes
//   labels     a name and a value for each

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cache/store.hpp"

namespace jitccl::cache {

inline constexpr std::uint64_t kFormatVersion = 1;
/// No larger file is written or read.
inline constexpr std::uint64_t kMaxEntryBytes = std::uint64_t{256} << 20;

struct Envelope {
  std::uint64_t version = 0;
  std::string_view body;
};

std::string seal(std::string_view body, std::uint64_t version = kFormatVersion);
/// Nothing if the file is damaged, or larger than kMaxEntryBytes.
std::optional<Envelope> unseal(std::string_view file);

enum class Condition : std::uint8_t { absent, good, damaged, newer };

struct Decoded {
  Condition condition = Condition::absent;
  Entry entry;  ///< Empty unless good.
};

std::string encode_entry(std::string_view key, const Entry& entry);
Decoded decode_entry(std::string_view key, std::string_view file);

}  // namespace jitccl::cache
