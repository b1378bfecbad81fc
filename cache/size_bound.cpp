#include "cache/size_bound.hpp"

#include <algorithm>

#include "cache/file_io.hpp"
#include "cache/little_endian.hpp"
#include "cache/locked_file.hpp"

namespace jitccl::cache {
namespace {

/// A holder may be stopped, and an inexact tally is better than a stalled caller.
constexpr std::chrono::milliseconds kLongestWait = std::chrono::seconds(2);
/// This share of the bound is stored between scans, and is freed by one that finds the root full.
constexpr std::uint64_t kSlackDivisor = 8;

struct Tally {
  std::uint64_t scanned = 0;
  std::uint64_t added = 0;

  [[nodiscard]] std::string encode() const { return seal(to_word(scanned) + to_word(added)); }
};

class TallyFile {
 public:
  TallyFile(const Root& root, const Config& config)
      : file_(root.folder(), "tally", std::min(config.lock_timeout, kLongestWait)) {}

  [[nodiscard]] std::optional<Tally> read() const {
    const std::string bytes = read_up_to(file_.fd(), Tally{}.encode().size(), file_.path());
    const auto envelope = unseal(bytes);
    if (!envelope || envelope->version != kFormatVersion) return std::nullopt;
    if (envelope->body.size() != 2 * kWordBytes) return std::nullopt;
    return Tally{from_word(envelope->body), from_word(envelope->body.substr(kWordBytes))};
  }

  /// Unless this succeeds the file is removed, so an empty root is left with no files.
  void write(const Tally& tally) {
    if (tally.scanned == 0 && tally.added == 0) return;
    write_start(file_.fd(), tally.encode(), file_.path());
    file_.keep();
  }

 private:
  LockedFile file_;
};

struct Trim {
  std::uint64_t if_over = 0;
  std::uint64_t down_to = 0;
  std::string_view spare;  ///< A key that stays.
};

struct Trimmed {
  Removed removed;
  std::uint64_t bytes_left = 0;
};

Trimmed scan_and_trim(const Root& root, const Trim& trim, Failures& failures) {
  std::vector<StoredFile> files = root.scan(failures);
  Trimmed result;
  for (const StoredFile& file : files) result.bytes_left += file.info.bytes;
  if (result.bytes_left <= trim.if_over) return result;

  std::ranges::sort(files, {}, [](const StoredFile& file) { return file.info.modified; });
  for (const StoredFile& file : files) {
    if (result.bytes_left <= trim.down_to) break;
    if (file.key == trim.spare) continue;
    failures.attempt([&] {
      evict(root, file, result.removed);
      result.bytes_left -= file.info.bytes;
    });
  }
  return result;
}

}  // namespace

Removed admit(const Root& root, const Config& config, const std::string& key, std::uint64_t bytes,
              Failures& failures) {
  const std::uint64_t slack = config.max_bytes / kSlackDivisor;
  TallyFile file(root, config);
  if (auto tally = file.read()) {
    tally->added += bytes;
    if (tally->added <= slack && tally->scanned + tally->added <= config.max_bytes) {
      file.write(*tally);
      return {};
    }
  }
  const Trimmed trimmed = scan_and_trim(
      root, {.if_over = config.max_bytes, .down_to = config.max_bytes - slack, .spare = key},
      failures);
  failures.attempt([&] { file.write({.scanned = trimmed.bytes_left}); });
  return trimmed.removed;
}

Removed shrink(const Root& root, const Config& config, Failures& failures) {
  // A full disk may have no room for a tally, and is when entries most need removing.
  std::optional<TallyFile> file;
  failures.attempt([&] { file.emplace(root, config); });
  const Trimmed trimmed =
      scan_and_trim(root, {.if_over = config.max_bytes, .down_to = config.max_bytes}, failures);
  if (file) failures.attempt([&] { file->write({.scanned = trimmed.bytes_left}); });
  return trimmed.removed;
}

void evict(const Root& root, const StoredFile& file, Removed& removed) {
  if (!root.remove(file.key)) return;
  ++removed.entries;
  removed.bytes += file.info.bytes;
}

}  // namespace jitccl::cache
