#pragma once

// The files of one root. They all lie in one folder, so a root may hold other things too:
//
//   jitccl-entries/
//     3fa/KEY.entry    in one of 4096 shards, by the key's first digits; its mtime is its last use
//     work/KEY.lock    while the entry is being made
//     work/RANDOM.tmp  an entry being written, which is then renamed into its shard
//     tally            see size_bound.hpp

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/failure.hpp"
#include "cache/folder.hpp"
#include "cache/format.hpp"

namespace jitccl::cache {

struct StoredFile {
  std::string key;
  FileInfo info;
};

/// Keys are as Key::hex() gives them. Trouble throws Failure, or is added to a Failures.
class Root {
 public:
  enum class Use : std::uint8_t { peek, record };

  /// Nothing if no entry was ever stored there.
  static std::optional<Root> open(const std::filesystem::path& path, bool trust_group);
  /// The writable root of `config`.
  static Root create(const Config& config);

  /// Whether the root has an entry with this content, going by names alone and whoever may have
  /// written them. Nothing if its folders cannot be listed.
  static std::optional<bool> names_content(const std::filesystem::path& path,
                                           const Digest& content);

  /// Throws, with EACCES, if the entry is not trusted or may not be read.
  [[nodiscard]] Decoded read(const std::string& key, Use use) const;
  /// Readers see all of `file` or none of it.
  void write(const std::string& key, std::string_view file) const;
  /// False if it was already gone.
  [[nodiscard]] bool remove(const std::string& key) const;

  /// In order, so that all who ask choose alike.
  [[nodiscard]] std::vector<std::string> keys_of(const Digest& content) const;
  [[nodiscard]] std::vector<StoredFile> scan(Failures& failures) const;
  /// Removes what killed processes left in work/ at least `min_age` ago.
  void sweep(std::chrono::seconds min_age, Failures& failures) const;

  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;
  [[nodiscard]] const Folder& folder() const { return folder_; }
  [[nodiscard]] Folder work_folder() const;
  static std::string lock_name(const std::string& key);
  static std::string temporary_name();

 private:
  explicit Root(Folder folder) : folder_(std::move(folder)) {}

  [[nodiscard]] std::optional<Folder> open_shard(const std::string& key) const;
  [[nodiscard]] Folder create_folder(const std::string& name) const;

  Folder folder_;
};

}  // namespace jitccl::cache
