#pragma once

// Keeps a root within max_bytes without looking at every entry on every store.
//
// The file `tally`, in the envelope of format.hpp, holds two words: the bytes found by the last
// scan, and the bytes stored since. A store scans only if their sum is over the bound, or if the
// second has reached an eighth of it; that mends the drift from killed writers, missing locks and
// files copied in by hand. A tally that is missing or damaged costs one scan.

#include <cstdint>
#include <string>

#include "cache/maintenance.hpp"
#include "cache/root.hpp"

namespace jitccl::cache {

/// Counts the entry just written under `key`, and evicts others if the root is now too large.
Removed admit(const Root& root, const Config& config, const std::string& key, std::uint64_t bytes,
              Failures& failures);

/// Scans, and evicts the least recently used entries beyond the bound.
Removed shrink(const Root& root, const Config& config, Failures& failures);

/// Removes one entry and adds it to `removed`, unless someone else got there first.
void evict(const Root& root, const StoredFile& file, Removed& removed);

}  // namespace jitccl::cache
