#include "cache/maintenance.hpp"

#include <algorithm>

#include "cache/file_io.hpp"
#include "cache/locked_file.hpp"
#include "cache/root.hpp"
#include "cache/size_bound.hpp"

namespace jitccl::cache {
namespace {

using namespace std::chrono_literals;

/// Reads an entry without counting that as a use. One that is refused is as good as damaged.
Decoded inspect(const Root& root, const std::string& key) {
  try {
    return root.read(key, Root::Use::peek);
  } catch (const Failure& failure) {
    if (failure.error() != EACCES && failure.error() != EIO) throw;
    return {Condition::damaged};
  }
}

void list_root(const Root& root, bool read_only, std::vector<Listed>& listed) {
  Failures failures;
  std::vector<StoredFile> files = root.scan(failures);
  std::ranges::sort(files, {}, &StoredFile::key);
  for (const StoredFile& file : files) {
    failures.attempt([&] {
      Decoded decoded = inspect(root, file.key);
      if (decoded.condition == Condition::absent) return;
      listed.push_back({.key = file.key,
                        .path = root.path_of(file.key),
                        .bytes = file.info.bytes,
                        .labels = std::move(decoded.entry.labels),
                        .read_only = read_only,
                        .damaged = decoded.condition == Condition::damaged});
    });
  }
  failures.throw_if_any();
}

Removed remove_where(const Config& config, bool (*unwanted)(const Root&, const std::string& key)) {
  const auto root =
      config.directory ? Root::open(*config.directory, config.trust_group) : std::nullopt;
  if (!root) return {};
  Removed removed;
  Failures failures;
  // What this scan cannot reach, the one in shrink reports.
  Failures reported_later;
  for (const StoredFile& file : root->scan(reported_later)) {
    failures.attempt([&] {
      if (unwanted(*root, file.key)) evict(*root, file, removed);
    });
  }
  failures.attempt([&] { root->sweep(0s, failures); });
  const Removed evicted = shrink(*root, config, failures);
  failures.throw_if_any();
  return {removed.entries + evicted.entries, removed.bytes + evicted.bytes};
}

}  // namespace

std::vector<Listed> list(const Config& config) {
  std::vector<Listed> listed;
  const auto add = [&](const std::filesystem::path& path, bool read_only) {
    try {
      if (const auto root = Root::open(path, config.trust_group)) {
        list_root(*root, read_only, listed);
      }
    } catch (const Failure& failure) {
      if (config.warn) config.warn(failure.what());
    }
  };
  if (config.directory) add(*config.directory, false);
  for (const auto& path : config.read_only) {
    if (path != config.directory) add(path, true);
  }
  return listed;
}

Removed prune(const Config& config) {
  return remove_where(config, [](const Root& root, const std::string& key) {
    return inspect(root, key).condition == Condition::damaged;
  });
}

Removed clear(const Config& config) {
  return remove_where(config, [](const Root&, const std::string&) { return true; });
}

std::optional<std::string> root_problem(const Config& config) {
  try {
    const Folder work = Root::create(config).work_folder();
    const LockedFile probe(work, Root::temporary_name(), 1s);
    write_start(probe.fd(), "probe", work.path());
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

}  // namespace jitccl::cache
