#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace jitccl::cache {

// `path` is only for the text of the Failure that these throw.

/// Reads on from the position of a file or a pipe, until it ends or has given `limit` bytes.
std::string read_up_to(int fd, std::size_t limit, const std::filesystem::path& path);
/// Writes at the start of a file.
void write_start(int fd, std::string_view bytes, const std::filesystem::path& path);
/// Sets the modification time to now, if allowed.
void touch(int fd);

/// A name within an open folder.
struct FileName {
  int folder = -1;
  std::string name;
};

/// Whether a write waits for the disk. Without that, a power cut may leave the file damaged.
enum class Sync : std::uint8_t { no, yes };

/// Writes `bytes` to `fd`, which is the new file `draft`, and renames that to `target`. So readers
/// see the old file or all of the new one. After a failure, the caller removes the draft.
void write_atomically(int fd, const FileName& draft, const FileName& target, std::string_view bytes,
                      Sync sync, const std::filesystem::path& path);

enum class Lock : std::uint8_t { held, busy, unsupported };

/// Takes an exclusive flock, without waiting.
Lock try_lock(int fd);
/// Repeats `attempt` while the lock is busy, until `timeout` has passed or `give_up` returns true.
/// A blocking flock would have no deadline, and a stopped holder never lets go.
Lock wait_for_lock(const std::function<Lock()>& attempt, std::chrono::milliseconds timeout,
                   const std::function<bool()>& give_up = {});

}  // namespace jitccl::cache
