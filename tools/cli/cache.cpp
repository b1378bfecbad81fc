#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cache/maintenance.hpp"
#include "jit/text.hpp"
#include "tools/cli/command.hpp"
#include "tools/cli/output.hpp"

namespace jitccl::cli {
namespace {

const std::filesystem::path& writable_directory(const Settings& settings) {
  if (settings.jit.cache.directory) return *settings.jit.cache.directory;
  throw Error(ErrorCode::not_found, "there is no writable cache; set JITCCL_CACHE_DIR or HOME");
}

std::string label(const cache::Listed& entry, const std::string& name) {
  const auto found = entry.labels.find(name);
  return found == entry.labels.end() ? "" : found->second;
}

Status path(const Arguments& arguments, const Settings& settings) {
  const std::string directory = writable_directory(settings).string();
  arguments.json() ? print_json({{"path", directory}}) : print(directory + '\n');
  return Status::done;
}

Json describe(const cache::Listed& entry) {
  Json json{
      {"key", entry.key},         {"path", entry.path.string()},  {"bytes", entry.bytes},
      {"op", label(entry, "op")}, {"arch", label(entry, "arch")}, {"read_only", entry.read_only},
      {"damaged", entry.damaged}};
  for (const auto& [name, value] : entry.labels) json.emplace(name, value);
  return json;
}

std::string listing(const std::vector<cache::Listed>& entries) {
  constexpr std::size_t kShortKey = 12;
  std::vector<Row> rows{{"KEY", "ARCH", "KERNEL", "SIZE"}};
  std::uint64_t bytes = 0;
  for (const cache::Listed& entry : entries) {
    rows.push_back({entry.key.substr(0, kShortKey), label(entry, "arch"),
                    entry.damaged ? "(damaged)" : label(entry, "kernel"),
                    text::format_size(entry.bytes), entry.read_only ? "read-only" : ""});
    bytes += entry.bytes;
  }
  return fmt::format("{}{}, {}\n", entries.empty() ? "" : table(rows, "lllr"),
                     count_of(entries.size(), "kernel"), text::format_size(bytes));
}

Status list(const Arguments& arguments, const Settings& settings) {
  std::vector<cache::Listed> entries = cache::list(settings.jit.cache);
  std::ranges::sort(entries, {}, [](const cache::Listed& entry) {
    return Row{label(entry, "arch"), label(entry, "kernel"), entry.key};
  });
  if (arguments.json()) {
    Json json = Json::array();
    for (const cache::Listed& entry : entries) json.push_back(describe(entry));
    print_json(json);
  } else {
    print(listing(entries));
  }
  return Status::done;
}

Status verify(const Arguments& arguments, const Settings& settings) {
  // A folder that could not be read has not been verified.
  std::vector<std::string> problems;
  cache::Config config = settings.jit.cache;
  config.warn = [&](const std::string& message) { problems.push_back(message); };
  const std::vector<cache::Listed> entries = cache::list(config);

  std::size_t damaged = 0;
  for (const cache::Listed& entry : entries) {
    if (!entry.damaged) continue;
    ++damaged;
    problems.push_back(fmt::format(
        "{} is damaged or not trusted; {}", entry.path.string(),
        entry.read_only ? "its cache is read-only here" : "`jitccl cache prune` removes it"));
  }
  if (arguments.json()) {
    print_json({{"entries", entries.size()}, {"damaged", damaged}, {"problems", problems}});
  } else {
    for (const std::string& problem : problems) print(problem + '\n');
    print(fmt::format("{} checked, {} damaged\n", count_of(entries.size(), "kernel"), damaged));
  }
  return problems.empty() ? Status::done : Status::failed;
}

auto removal(cache::Removed (*remove)(const cache::Config&)) {
  return [remove](const Arguments& arguments, const Settings& settings) {
    const std::string directory = writable_directory(settings).string();
    const auto [entries, bytes] = remove(settings.jit.cache);
    if (arguments.json()) {
      print_json({{"removed", entries}, {"bytes", bytes}});
    } else {
      print(fmt::format("Removed {} ({}) from {}\n", count_of(entries, "kernel"),
                        text::format_size(bytes), directory));
    }
    return Status::done;
  };
}

}  // namespace

Command cache_command() {
  return {.name = "cache",
          .help = "Inspect or shrink the cache of compiled kernels",
          .subcommands = {
              {"path", "Print the writable cache's folder", {}, path},
              {"list", "List the kernels in all caches", {}, list},
              {"verify", "Check every kernel's checksum; fails if any is damaged", {}, verify},
              {"prune",
               "Remove damaged kernels, and the least recently used beyond the size bound",
               {},
               removal(cache::prune)},
              {"clear", "Remove every kernel from the writable cache", {}, removal(cache::clear)},
          }};
}

}  // namespace jitccl::cli
