#include <array>
#include <barrier>
#include <cstring>
#include <map>

#include "runtime/bootstrap/socket.hpp"
#include "tests/bootstrap/ranks.hpp"

namespace jitccl::bootstrap {
namespace {

using test::error_of;
using test::expect;
using Variables = std::map<std::string, std::string>;

/// `outer` with `inner` set over it; an empty value unsets.
Variables operator+(Variables outer, const Variables& inner) {
  for (const auto& [name, value] : inner) outer[name] = value;
  return outer;
}

Membership read(const Variables& variables) {
  return from_launcher([&](const char* name) -> std::optional<std::string> {
    const auto found = variables.find(name);
    if (found == variables.end() || found->second.empty()) return {};
    return found->second;
  });
}

Error refusal(const Variables& variables) {
  return error_of([&] { read(variables); });
}

const Variables kScript{
    {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "29500"}};
const Variables kTorchrun = kScript + Variables{{"LOCAL_RANK", "1"},
                                                {"LOCAL_WORLD_SIZE", "2"},
                                                {"TORCHELASTIC_RUN_ID", "none"},
                                                {"TORCHELASTIC_RESTART_COUNT", "0"}};
const Variables kOpenMpi{{"OMPI_COMM_WORLD_RANK", "2"},
                         {"OMPI_COMM_WORLD_SIZE", "3"},
                         {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                         {"PMIX_NAMESPACE", "2072969217"},
                         {"PMIX_SERVER_URI2", "2072969216.0;tcp4://127.0.0.1:33197"}};
const Variables kHydra{
    {"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "3"}, {"MPI_LOCALNRANKS", "4"}};
const Variables kBatch{
    {"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}, {"SLURM_NTASKS", "16"}};
const Variables kSrun = kBatch + Variables{{"SLURM_PROCID", "4"},
                                           {"SLURM_LOCALID", "4"},
                                           {"SLURM_STEP_ID", "0"},
                                           {"SLURM_STEP_NUM_TASKS", "5"},
                                           {"SLURM_STEP_NUM_NODES", "1"}};

void expect_last_of(int world, const Variables& variables) {
  const Membership membership = read(variables);
  CAPTURE(membership.group);
  CHECK(membership.world == world);
  CHECK(membership.rank == world - 1);
  CHECK(membership.local_rank == world - 1);
}

TEST_CASE("each launcher is understood, on its own and inside srun") {
  for (const Variables& outer : {Variables{}, kBatch, kSrun}) {
    expect_last_of(2, outer + kTorchrun);
    expect_last_of(2, outer + kScript);
    expect_last_of(3, outer + kOpenMpi);
    expect_last_of(4, outer + kHydra);
    expect_last_of(5, outer + kSrun);
  }
  expect_last_of(1, {{"RANK", "0"}, {"WORLD_SIZE", "1"}});
}

TEST_CASE("the innermost launcher counts") {
  expect_last_of(2, kOpenMpi + kTorchrun);
  expect_last_of(3, kScript + kOpenMpi);
  expect_last_of(5, kSrun + Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}});
}

TEST_CASE("the ranks of a job share a group, and jobs do not") {
  const auto changes_group = [](const Variables& job, const char* name, const char* value) {
    return read(job).group != read(job + Variables{{name, value}}).group;
  };
  CHECK_FALSE(changes_group(kTorchrun, "RANK", "0"));
  CHECK_FALSE(changes_group(kOpenMpi, "OMPI_COMM_WORLD_RANK", "0"));
  CHECK_FALSE(changes_group(kSrun, "SLURM_PROCID", "0"));
  CHECK(changes_group(kTorchrun, "MASTER_PORT", "29501"));
  CHECK(changes_group(kTorchrun, "TORCHELASTIC_RUN_ID", "other"));
  CHECK(changes_group(kTorchrun, "TORCHELASTIC_RESTART_COUNT", "1"));
  CHECK(changes_group(kScript, "MASTER_PORT", "29501"));
  CHECK(changes_group(kOpenMpi, "PMIX_NAMESPACE", "prterun-host-5907@1"));
  CHECK(changes_group(kOpenMpi, "PMIX_SERVER_URI2", "2072969216.0;tcp4://127.0.0.1:40000"));
  CHECK(changes_group(kSrun, "SLURM_JOB_ID", "78"));
  CHECK(changes_group(kSrun, "SLURM_STEP_ID", "1"));
}

TEST_CASE("a Hydra job is known by its proxy, even behind a wrapper") {
  const auto ends = socket_pair();
  const Variables job = kHydra + Variables{{"PMI_FD", std::to_string(ends.first.get())}};
  const std::string other_job = read(kHydra).group;
  test::Child wrapper([&] {
    const std::string group = read(job).group;
    return group != other_job && test::Child([&] { return read(job).group == group; }).succeeded();
  });
  CHECK(wrapper.succeeded());
}

TEST_CASE("a job that spans hosts is unsupported") {
  const Variables two_nodes = kSrun + Variables{{"SLURM_STEP_NUM_NODES", "2"}};
  for (const Variables& job :
       {kTorchrun + Variables{{"WORLD_SIZE", "16"}},
        kOpenMpi + Variables{{"OMPI_COMM_WORLD_SIZE", "6"}}, kHydra + Variables{{"PMI_SIZE", "8"}},
        two_nodes, two_nodes + kScript + Variables{{"RANK", "4"}, {"WORLD_SIZE", "5"}}}) {
    expect(refusal(job), ErrorCode::unsupported, -1, "spans several hosts");
  }
  expect(refusal(kScript + Variables{{"WORLD_SIZE", "9"}}), ErrorCode::unsupported, -1, "1 to 8");
}

TEST_CASE("a missing or bad variable is named") {
  const auto names = [](const Variables& variables, const char* words) {
    expect(refusal(variables), ErrorCode::invalid_argument, -1, words);
  };
  for (const char* marker :
       {"TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS"})
    names({}, marker);
  names(kBatch, "no launcher");
  names(kScript + Variables{{"MASTER_PORT", ""}}, "MASTER_PORT is not");
  names(kScript + Variables{{"WORLD_SIZE", ""}}, "WORLD_SIZE is not");
  names(kTorchrun + Variables{{"WORLD_SIZE", "two"}}, "WORLD_SIZE");
  names(kHydra + Variables{{"PMI_RANK", "4"}}, "PMI_RANK");
}

TEST_CASE("an all-gather gives every rank the same fresh group") {
  constexpr int kWorld = 3;
  std::array<const void*, kWorld> parts{};
  std::barrier meet(kWorld);
  std::array<std::array<std::string, 2>, kWorld> groups;
  test::in_threads(kWorld, [&](int rank) {
    const auto all_gather = [&](const void* mine, void* all, std::size_t bytes) {
      parts[rank] = mine;
      meet.arrive_and_wait();
      for (int peer = 0; peer < kWorld; ++peer)
        std::memcpy(static_cast<char*>(all) + peer * bytes, parts[peer], bytes);
      meet.arrive_and_wait();
    };
    for (std::string& group : groups[rank]) group = from_all_gather(rank, kWorld, all_gather).group;
  });
  CHECK(groups[0][0] != groups[0][1]);
  for (const auto& seen : groups) CHECK(seen == groups[0]);
}

TEST_CASE("an all-gather that does not gather is reported") {
  const auto copy_own = [](const void* mine, void* all, std::size_t bytes) {
    std::memcpy(all, mine, bytes);
  };
  expect(error_of([&] { from_all_gather(0, 2, copy_own); }), ErrorCode::mismatch, 1, "rank order");
  expect(error_of([] { from_all_gather(0, 2, {}); }), ErrorCode::invalid_argument, -1, "empty");
}

}  // namespace
}  // namespace jitccl::bootstrap
