#include "cache/root.hpp"

#include <fcntl.h>

#include <algorithm>

#include "cache/file_io.hpp"
#include "cache/locked_file.hpp"

namespace jitccl::cache {
namespace {

using namespace std::chrono_literals;

constexpr const char* kTopFolder = "jitccl-entries";
constexpr const char* kWorkFolder = "work";
constexpr const char* kEntrySuffix = ".entry";
constexpr const char* kLockSuffix = ".lock";
constexpr const char* kTemporarySuffix = ".tmp";
constexpr std::size_t kShardDigits = 3;
constexpr std::size_t kDigestDigits = 32;
constexpr std::size_t kKeyLength = (2 * kDigestDigits) + 1;
constexpr int kWriteAttempts = 8;
/// Without locks, only its age says that a file's writer is gone.
constexpr auto kAbandonedAfter = 1h;

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_key_name(std::string_view name, std::string_view suffix) {
  return name.size() == kKeyLength + suffix.size() && name.ends_with(suffix) &&
         is_hex(name.substr(0, kDigestDigits), kDigestDigits) && name[kDigestDigits] == '-' &&
         is_hex(name.substr(kDigestDigits + 1, kDigestDigits), kDigestDigits);
}

bool is_work_name(std::string_view name) {
  return is_key_name(name, kLockSuffix) || (is_hex(name.substr(0, kDigestDigits), kDigestDigits) &&
                                            name.substr(kDigestDigits) == kTemporarySuffix);
}

std::string shard_name(const std::string& key) { return key.substr(0, kShardDigits); }

std::vector<std::string> keys_in(const Folder& shard, std::string_view prefix) {
  std::vector<std::string> keys;
  for (const std::string& name : shard.names()) {
    if (name.starts_with(prefix) && is_key_name(name, kEntrySuffix)) {
      keys.push_back(name.substr(0, kKeyLength));
    }
  }
  return keys;
}

}  // namespace

std::optional<Root> Root::open(const std::filesystem::path& path, bool trust_group) {
  const auto outer = Folder::open(path, trust_group);
  auto top = outer ? outer->open_child(kTopFolder) : std::nullopt;
  if (!top) return std::nullopt;
  return Root(std::move(*top));
}

Root Root::create(const Config& config) {
  if (!config.directory) throw Failure("no cache folder is set (JITCCL_CACHE_DIR)", {}, ENOENT);
  return Root(Folder::create(*config.directory, config.trust_group).create_child(kTopFolder));
}

std::optional<bool> Root::names_content(const std::filesystem::path& path, const Digest& content) {
  const std::string prefix = content.hex();
  std::error_code error;
  for (std::filesystem::directory_iterator item(path / kTopFolder / shard_name(prefix), error), end;
       item != end; item.increment(error)) {
    if (item->path().filename().native().starts_with(prefix)) return true;
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) return std::nullopt;
  return false;
}

Decoded Root::read(const std::string& key, Use use) const {
  const auto shard = open_shard(key);
  if (!shard) return {Condition::absent};
  const std::string name = key + kEntrySuffix;
  const std::filesystem::path path = shard->path() / name;
  // Without O_NONBLOCK, opening a FIFO would wait for ever.
  const UniqueFd fd(::openat(shard->fd(), name.c_str(),
                             O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (!fd && (errno == ENOENT || errno == ESTALE)) return {Condition::absent};
  if (!fd && (errno == ELOOP || errno == ENXIO)) return {Condition::damaged};
  struct stat status{};
  if (!fd || ::fstat(fd.get(), &status) != 0) fail("read", path, errno);

  const auto size = static_cast<std::uint64_t>(status.st_size);
  if (!S_ISREG(status.st_mode) || size > kMaxEntryBytes) return {Condition::damaged};
  shard->require_trusted(status, path);
  Decoded decoded = decode_entry(key, read_up_to(fd.get(), size, path));
  if (use == Use::record && decoded.condition == Condition::good) touch(fd.get());
  return decoded;
}

void Root::write(const std::string& key, std::string_view file) const {
  for (int attempt = 1;; ++attempt) {
    try {
      const Folder work = work_folder();
      // The lock tells a sweep that the writer is alive.
      const LockedFile temporary(work, temporary_name(), 1s);
      const Folder shard = create_folder(shard_name(key));
      // What a power cut spoils, the checksum catches, so this need not wait for the disk.
      write_atomically(temporary.fd(), {work.fd(), temporary.name()},
                       {shard.fd(), key + kEntrySuffix}, file, Sync::no, path_of(key));
      return;
    } catch (const Failure& failure) {
      // Someone who emptied the shard may have just removed it, or a folder has the entry's name.
      if ((failure.error() != ENOENT && failure.error() != EISDIR) || attempt == kWriteAttempts)
        throw;
      if (failure.error() == EISDIR) create_folder(shard_name(key)).discard(key + kEntrySuffix);
    }
  }
}

bool Root::remove(const std::string& key) const {
  const auto shard = open_shard(key);
  if (!shard || !shard->discard(key + kEntrySuffix)) return false;
  // Succeeds only if it is empty. Empty shards would take space and slow a small cache's scans.
  ::unlinkat(folder_.fd(), shard_name(key).c_str(), AT_REMOVEDIR);
  return true;
}

std::vector<std::string> Root::keys_of(const Digest& content) const {
  const std::string prefix = content.hex();
  const auto shard = open_shard(prefix);
  if (!shard) return {};
  auto keys = keys_in(*shard, prefix);
  std::ranges::sort(keys);
  return keys;
}

std::vector<StoredFile> Root::scan(Failures& failures) const {
  std::vector<StoredFile> files;
  for (const std::string& name : folder_.names()) {
    if (!is_hex(name, kShardDigits)) continue;
    failures.attempt([&] {
      const auto shard = open_shard(name);
      if (!shard) return;
      for (std::string& key : keys_in(*shard, name)) {
        if (auto info = shard->info(key + kEntrySuffix)) files.push_back({std::move(key), *info});
      }
    });
  }
  return files;
}

void Root::sweep(std::chrono::seconds min_age, Failures& failures) const {
  const Folder work = work_folder();
  for (const std::string& name : work.names()) {
    if (!is_work_name(name)) continue;
    failures.attempt([&] {
      const auto info = work.info(name);
      if (!info || abs(info->age()) < min_age) return;
      LockedFile file(work, name, 0ms);
      file.keep();  // Removed below instead, where a failure can be reported.
      if (file.lock() == Lock::held ||
          (file.lock() == Lock::unsupported && info->age() > kAbandonedAfter)) {
        work.discard(name);
      }
    });
  }
}

std::filesystem::path Root::path_of(const std::string& key) const {
  return folder_.path() / shard_name(key) / (key + kEntrySuffix);
}

Folder Root::work_folder() const { return create_folder(kWorkFolder); }

std::string Root::lock_name(const std::string& key) { return key + kLockSuffix; }

std::string Root::temporary_name() { return unique_name() + kTemporarySuffix; }

std::optional<Folder> Root::open_shard(const std::string& key) const {
  try {
    return folder_.open_child(shard_name(key));
  } catch (const Failure& failure) {
    if (failure.error() != ENOTDIR) throw;
    return std::nullopt;
  }
}

Folder Root::create_folder(const std::string& name) const {
  try {
    return folder_.create_child(name);
  } catch (const Failure& failure) {
    if (failure.error() != ENOTDIR) throw;
    ::unlinkat(folder_.fd(), name.c_str(), 0);  // Damage: a file has the folder's name.
    return folder_.create_child(name);
  }
}

}  // namespace jitccl::cache
