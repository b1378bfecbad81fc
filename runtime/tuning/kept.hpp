#pragma once

#include "cache/store.hpp"
#include "runtime/tuning/merge.hpp"

namespace jitccl::tuning {

/// The rules that `prepare` has found on machines of one kind. They are a tuning file beside the
/// cache, and like the cache they can be made again, so no trouble with them is an error.
class KeptRules {
 public:
  KeptRules(const cache::Config& cache, const cache::Digest& build, std::string_view device,
            const Topology& topology);

  /// Those of the first cache that has some.
  [[nodiscard]] std::vector<TunedRule> load(const Operation& op) const;
  void store(const Operation& op, std::span<const Finding> findings) const;
  /// What `load` would give after `store`.
  [[nodiscard]] std::vector<TunedRule> rules_of(const Operation& op,
                                                std::span<const Finding> findings) const;

 private:
  [[nodiscard]] std::vector<TunedRule> rules_in(const Tuning& tuning, const Operation& op) const;

  const cache::Config& cache_;
  std::filesystem::path file_;  ///< Within a cache's folder.
  Machine machine_;
};

}  // namespace jitccl::tuning
