#include "runtime/bootstrap/processes.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <jitccl/error.hpp>
#include <mutex>
#include <tuple>

#include "jit/files.hpp"

namespace jitccl::bootstrap {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxFileBytes = 8 << 20;
// A label is the name of an empty memfd, which /proc shows as a link.
constexpr std::string_view kLabelPrefix = "jitccl-job-";
constexpr std::string_view kMemfdPrefix = "/memfd:";

fs::path folder_of(pid_t process) { return fmt::format("/proc/{}", process); }

/// The number that `text` starts with, else -1.
int leading_number(std::string_view text) {
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::string content_of(const fs::path& file) {
  try {
    return jit::read_file(file, kMaxFileBytes);
  } catch (const Error&) {
    return {};
  }
}

std::string target_of(const fs::path& link) {
  std::error_code ignored;
  return fs::read_symlink(link, ignored);
}

/// The parts of a file in which each ends with a zero byte.
std::vector<std::string> words_in(const fs::path& file) {
  const std::string content = content_of(file);
  std::vector<std::string> words;
  for (std::size_t at = 0; at < content.size(); at += words.back().size() + 1) {
    words.emplace_back(&content[at]);
  }
  return words;
}

std::vector<int> numbers_in(const fs::path& folder) {
  std::vector<int> numbers;
  std::error_code error;
  for (fs::directory_iterator item(folder, error), end; item != end; item.increment(error)) {
    const int number = leading_number(item->path().filename().native());
    if (number >= 0) numbers.push_back(number);
  }
  return numbers;
}

pid_t parent_of(pid_t process) {
  constexpr std::string_view kField = "\nPPid:\t";
  const std::string status = content_of(folder_of(process) / "status");
  const std::size_t at = status.find(kField);
  return at == std::string::npos ? 0 : leading_number(&status[at + kField.size()]);
}

pid_t own_number() { return leading_number(target_of("/proc/self")); }

struct Label {
  int fd = -1;
  std::string text;
};

Label find_label(const fs::path& process) {
  const std::string prefix = fmt::format("{}{}", kMemfdPrefix, kLabelPrefix);
  for (const int fd : numbers_in(process / "fd")) {
    const std::string target = target_of(process / "fd" / std::to_string(fd));
    if (!target.starts_with(prefix)) continue;
    return {fd, target.substr(prefix.size(), target.rfind(" (deleted)") - prefix.size())};
  }
  return {};
}

}  // namespace

std::string value_of(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  return found == variables.end() ? "" : found->second;
}

pid_t peer_process(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

std::vector<pid_t> neighbours() {
  if (own_number() != ::getpid()) return {};
  const std::string network = target_of("/proc/self/ns/net");
  std::vector<pid_t> processes = numbers_in("/proc");
  std::erase_if(processes, [&](pid_t process) {
    struct stat status{};
    return ::stat(folder_of(process).c_str(), &status) != 0 || status.st_uid != ::geteuid() ||
           target_of(folder_of(process) / "ns/net") != network;
  });
  return processes;
}

std::vector<pid_t> lineage(pid_t process) {
  std::vector<pid_t> line;
  // A number that is given out again during the walk could close a circle.
  for (; process > 0 && std::ranges::count(line, process) == 0; process = parent_of(process)) {
    line.push_back(process);
  }
  return line;
}

std::vector<pid_t> own_lineage() { return lineage(own_number()); }

Variables initial_variables(pid_t process) {
  Variables variables;
  for (const std::string& word : words_in(folder_of(process) / "environ")) {
    if (const std::size_t at = word.find('='); at != std::string::npos) {
      variables.emplace(word.substr(0, at), word.substr(at + 1));
    }
  }
  return variables;
}

std::string program_of(pid_t process) {
  const fs::path executable = target_of(folder_of(process) / "exe");
  if (!executable.filename().native().starts_with("python")) return executable;
  const std::vector<std::string> words = words_in(folder_of(process) / "cmdline");
  for (std::size_t i = 1; i < words.size() && words[i] != "-c"; ++i) {
    if (words[i - 1] == "-m" || words[i].ends_with(".py")) {
      return fmt::format("{} {}", executable.native(), fs::path(words[i]).filename().native());
    }
  }
  return executable;
}

void set_label(std::string_view text) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // The old one is looked up, not remembered, since the program may have closed and reused it.
  const UniqueFd old(find_label("/proc/self").fd);
  std::ignore = ::memfd_create(fmt::format("{}{}", kLabelPrefix, text).c_str(), MFD_CLOEXEC);
}

std::string label_of(pid_t process) { return find_label(folder_of(process)).text; }

}  // namespace jitccl::bootstrap
