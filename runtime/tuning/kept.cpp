#include "runtime/tuning/kept.hpp"

#include <fmt/core.h>

#include "runtime/base/log.hpp"
#include "runtime/tuning/file.hpp"

namespace jitccl::tuning {

namespace fs = std::filesystem;

KeptRules::KeptRules(const cache::Config& cache, const cache::Digest& build,
                     std::string_view device, const Topology& topology)
    : cache_(cache),
      file_(fmt::format("jitccl-tuning/{}-{}-{}.json", name(topology.link), topology.max_blocks,
                        build.hex().substr(0, 8))),
      machine_(Machine::of(device, topology)) {}

std::vector<TunedRule> KeptRules::rules_in(const Tuning& tuning, const Operation& op) const {
  const Profile* const profile = tuning.find(machine_);
  if (profile == nullptr || !profile->rules.contains(&op)) return {};
  return profile->rules.at(&op);
}

std::vector<TunedRule> KeptRules::load(const Operation& op) const {
  std::vector<fs::path> folders = cache_.read_only;
  if (cache_.directory) folders.insert(folders.begin(), *cache_.directory);
  for (const fs::path& folder : folders) {
    try {
      std::vector<TunedRule> rules = rules_in(tuning::load({folder / file_}), op);
      if (rules.empty()) continue;
      log(LogLevel::info, fmt::format("{} is tuned by {}", op.name, (folder / file_).string()));
      return rules;
    } catch (const Error& error) {
      log(LogLevel::warning, fmt::format("passing over earlier timings: {}", error.what()));
    }
  }
  return {};
}

void KeptRules::store(const Operation& op, std::span<const Finding> findings) const {
  if (!cache_.directory) return;
  const fs::path path = *cache_.directory / file_;
  const auto merged = [&](std::string_view bytes) {
    try {
      return merge(bytes, path.string(), machine_, op, findings);
    } catch (const Error&) {  // `load` has warned of it.
      return merge("", path.string(), machine_, op, findings);
    }
  };
  try {
    // A cache that its group can write would be passed over.
    if (fs::create_directories(*cache_.directory) && !cache_.trust_group) {
      fs::permissions(*cache_.directory, fs::perms::group_write | fs::perms::others_write,
                      fs::perm_options::remove);
    }
    update(path, merged);
    log(LogLevel::info, fmt::format("tuned {}, and wrote {}", op.name, path.string()));
  } catch (const std::exception& error) {
    log(LogLevel::warning,
        fmt::format("the next run will time {} again: {}", op.name, error.what()));
  }
}

std::vector<TunedRule> KeptRules::rules_of(const Operation& op,
                                           std::span<const Finding> findings) const {
  const std::string source = file_.string();
  return rules_in(parse_tuning(merge("", source, machine_, op, findings), source), op);
}

}  // namespace jitccl::tuning
