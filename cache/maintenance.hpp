#pragma once

// Looking after a cache as a whole. All of this is safe while others read and write it.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cache/store.hpp"

namespace jitccl::cache {

struct Listed {
  std::string key;
  std::filesystem::path path;
  std::uint64_t bytes = 0;                    ///< The size of the whole file.
  std::map<std::string, std::string> labels;  ///< Empty if damaged, or of a newer format.
  bool read_only = false;
  bool damaged = false;  ///< Also set for a file that is unreadable or not trusted.
};

struct Removed {
  std::uint64_t entries = 0;
  std::uint64_t bytes = 0;
};

/// The entries of all roots, with their checksums verified. A folder that is unreadable or not
/// trusted is left out, with a warning.
std::vector<Listed> list(const Config& config);

/// Removes from the writable root damaged entries, the leftovers of killed processes, and then the
/// least recently used entries beyond max_bytes. Touches only files that the cache made. If some
/// cannot be removed, it removes the rest and throws std::filesystem::filesystem_error.
Removed prune(const Config& config);

/// Like prune, but removes every entry.
Removed clear(const Config& config);

/// Why the writable root is unusable or not trusted, if it is. Finds out by trying, so it creates
/// the root as a store would.
std::optional<std::string> root_problem(const Config& config);

}  // namespace jitccl::cache
