#include "cache/format.hpp"

#include "cache/little_endian.hpp"

namespace jitccl::cache {
namespace {

constexpr std::string_view kMagic = "jitccl\r\n";
constexpr std::size_t kHeaderBytes = kMagic.size() + kWordBytes;
constexpr std::size_t kChecksumBytes = 2 * kWordBytes;

std::string checksum(std::string_view bytes) {
  const Digest sum = digest({bytes});
  return to_word(sum.high) + to_word(sum.low);
}

void append_field(std::string& body, std::string_view field) {
  body.append(to_word(field.size())).append(field);
}

std::optional<std::string_view> take_field(std::string_view& body) {
  if (body.size() < kWordBytes || from_word(body) > body.size() - kWordBytes) return std::nullopt;
  const std::string_view field = body.substr(kWordBytes, from_word(body));
  body.remove_prefix(kWordBytes + field.size());
  return field;
}

}  // namespace

std::string seal(std::string_view body, std::uint64_t version) {
  std::string file;
  file.reserve(kHeaderBytes + body.size() + kChecksumBytes);
  file.append(kMagic).append(to_word(version)).append(body);
  file.append(checksum(file));
  return file;
}

std::optional<Envelope> unseal(std::string_view file) {
  if (file.size() < kHeaderBytes + kChecksumBytes || file.size() > kMaxEntryBytes ||
      !file.starts_with(kMagic)) {
    return std::nullopt;
  }
  const std::string_view covered = file.substr(0, file.size() - kChecksumBytes);
  if (!file.ends_with(checksum(covered))) return std::nullopt;
  return Envelope{from_word(file.substr(kMagic.size())), covered.substr(kHeaderBytes)};
}

std::string encode_entry(std::string_view key, const Entry& entry) {
  std::string body;
  append_field(body, key);
  append_field(body, entry.bytes);
  for (const auto& [name, value] : entry.labels) {
    append_field(body, name);
    append_field(body, value);
  }
  return seal(body);
}

Decoded decode_entry(std::string_view key, std::string_view file) {
  const auto envelope = unseal(file);
  if (!envelope || envelope->version < kFormatVersion) return {Condition::damaged};
  if (envelope->version > kFormatVersion) return {Condition::newer};

  std::string_view body = envelope->body;
  const auto stored_key = take_field(body);
  const auto bytes = take_field(body);
  if (stored_key != key || !bytes) return {Condition::damaged};
  Decoded decoded{Condition::good, {.bytes = std::string(*bytes)}};
  while (!body.empty()) {
    const auto name = take_field(body);
    const auto value = take_field(body);
    if (!name || !value) return {Condition::damaged};
    decoded.entry.labels.emplace(*name, *value);
  }
  return decoded;
}

}  // namespace jitccl::cache
