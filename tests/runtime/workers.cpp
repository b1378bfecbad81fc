#include "tests/runtime/workers.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/device/backend.hpp"

namespace jitccl::test {

std::vector<int> run_workers(int world, const std::string& test_case,
                             const std::vector<std::string>& more_variables) {
  const std::string run = Communicator::unique_group();
  std::vector<pid_t> children(world);
  for (int rank = 0; rank < world; ++rank) {
    std::vector<std::string> variables{"RANK=" + std::to_string(rank),
                                       "LOCAL_RANK=" + std::to_string(rank),
                                       "WORLD_SIZE=" + std::to_string(world),
                                       "LOCAL_WORLD_SIZE=" + std::to_string(world),
                                       "MASTER_ADDR=127.0.0.1",
                                       "MASTER_PORT=29500",
                                       "TORCHELASTIC_RUN_ID=none",
                                       "JITCCL_JOB=" + run};
    variables.insert(variables.end(), more_variables.begin(), more_variables.end());
    for (char* const* entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
    std::vector<std::string> words{"worker", "--no-skip", "--minimal", "--test-suite=worker",
                                   "--test-case=" + test_case};
    const auto pointers = [](std::vector<std::string>& strings) {
      std::vector<char*> list(strings.size() + 1);
      std::ranges::transform(strings, list.begin(), [](std::string& text) { return text.data(); });
      return list;
    };
    REQUIRE(::posix_spawn(&children[rank], "/proc/self/exe", nullptr, nullptr,
                          pointers(words).data(), pointers(variables).data()) == 0);
  }
  std::vector<int> statuses(world);
  for (int rank = 0; rank < world; ++rank) ::waitpid(children[rank], &statuses[rank], 0);
  return statuses;
}

Rank join_process(const std::string& group, int rank, const Setup& ranks) {
  const auto open = [&] {
    const BackendChoice choice = choose_backend(ranks.settings.device, ranks.settings);
    const auto device = choice.backend->open({.family = choice.family, .local_rank = rank});
    return ranks.intercept ? ranks.intercept(rank, device) : device;
  };
  return Rank(std::make_shared<Engine>(bootstrap::Membership{group, rank, ranks.world},
                                       ranks.settings, open));
}

}  // namespace jitccl::test
