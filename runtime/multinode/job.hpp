#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/memory/workspace.hpp"

namespace jitccl::multinode {

/// The steps that all nodes take together, through the caller's all-gather.
class Job {
 public:
  Job(int world, const bootstrap::AllGather& all_gather) : world_(world), all_gather_(all_gather) {}

  /// Runs `work` on every rank, and returns what each made. If it throws on one, this throws on
  /// all.
  template <class Work>
  auto gather(Work work) const {
    struct Outcome {
      decltype(work()) result;
      bool has_failed;
      bool is_unreachable;
      ErrorCode code = ErrorCode::peer_failed;
      int culprit;
      std::array<char, 2048> reason;
    };
    Outcome mine{};
    const auto note = [&](ErrorCode code, int culprit, std::string_view reason) {
      mine = {.has_failed = true, .code = code, .culprit = culprit};
      reason.copy(mine.reason.data(), mine.reason.size() - 1);
    };
    try {
      mine.result = work();
    } catch (const Error& error) {
      note(error.code(), error.rank(), error.what());
      mine.is_unreachable = dynamic_cast<const Unreachable*>(&error) != nullptr;
    } catch (const std::exception& error) {
      note(ErrorCode::system, -1, error.what());
    }
    std::vector<Outcome> all(world_);
    all_gather_(&mine, all.data(), sizeof mine);

    // The cause comes before the ranks that only heard of it, and before a mere lack of reach.
    const auto worst = std::ranges::max_element(all, {}, [](const Outcome& one) {
      return std::tuple(one.has_failed, !one.is_unreachable, one.code != ErrorCode::peer_failed);
    });
    if (worst->has_failed) {
      const auto reporter = static_cast<int>(worst - all.begin());
      const Error error(worst->code,
                        fmt::format("set-up failed on rank {}: {}", reporter, worst->reason.data()),
                        worst->culprit >= 0 ? worst->culprit : reporter);
      if (worst->is_unreachable) throw Unreachable(error);
      throw Error(error);
    }
    std::vector<decltype(work())> results(all.size());
    std::ranges::transform(all, results.begin(), &Outcome::result);
    return results;
  }

  void together(const std::function<void()>& work) const {
    gather([&] {
      work();
      return 0;
    });
  }

 private:
  int world_;
  const bootstrap::AllGather& all_gather_;
};

}  // namespace jitccl::multinode
