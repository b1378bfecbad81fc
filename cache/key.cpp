#include "cache/key.hpp"

#include <fmt/core.h>

// Compiled in, so that programs do not need libxxhash at run time.
#define XXH_INLINE_ALL
// GCC cannot honour its forced inlining at -Og.
#define XXH_NO_INLINE_HINTS 1
#include <xxhash.h>

#include "cache/little_endian.hpp"

namespace jitccl::cache {

std::string Digest::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

std::string Key::hex() const { return content.hex() + '-' + producer.hex(); }

Digest digest(std::span<const std::string_view> fields) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const std::string_view field : fields) {
    const std::string length = to_word(field.size());
    XXH3_128bits_update(&state, length.data(), length.size());
    if (!field.empty()) XXH3_128bits_update(&state, field.data(), field.size());
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {.high = hash.high64, .low = hash.low64};
}

}  // namespace jitccl::cache
