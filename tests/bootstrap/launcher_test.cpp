#include <array>
#include <barrier>
#include <cstring>

#include "runtime/bootstrap/socket.hpp"
#include "tests/bootstrap/ranks.hpp"

namespace jitccl::bootstrap {
namespace {

using test::error_of;
using test::expect;

/// `outer` with `inner` set over it; an empty value unsets.
Variables operator+(Variables outer, const Variables& inner) {
  for (const auto& [name, value] : inner) outer[name] = value;
  return outer;
}

/// `ancestry` has what the process, its parent and so on were started with.
Membership read(const Variables& variables, const std::vector<Variables>& ancestry = {}) {
  const auto lookup = [&](const char* name) {
    const std::string value = value_of(variables, name);
    return value.empty() ? std::nullopt : std::optional(value);
  };
  return from_launcher(lookup, [&] { return ancestry; });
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

/// For a process that was given `inner` by one that had `outer`.
Membership read_nested(const Variables& outer, const Variables& inner) {
  return read(outer + inner, {outer + inner, outer, {}});
}

void expect_last_of(int world, const Variables& outer, const Variables& inner = {}) {
  const Membership membership = read_nested(outer, inner);
  CAPTURE(membership.group);
  CHECK(membership.world == world);
  CHECK(membership.rank == world - 1);
  CHECK(membership.local_rank == world - 1);
}

TEST_CASE("each launcher is understood, on its own and inside srun") {
  for (const Variables& outer : {Variables{}, kBatch, kSrun}) {
    expect_last_of(2, outer, kTorchrun);
    expect_last_of(2, outer, kScript);
    expect_last_of(3, outer, kOpenMpi);
    expect_last_of(4, outer, kHydra);
    expect_last_of(5, outer, kSrun);
  }
  expect_last_of(1, {{"RANK", "0"}, {"WORLD_SIZE", "1"}});
}

TEST_CASE("the innermost launcher counts") {
  expect_last_of(2, kOpenMpi + kTorchrun);
  expect_last_of(3, kScript, kOpenMpi);
  expect_last_of(2, kOpenMpi, kScript);
  expect_last_of(2, kHydra, kScript);
  expect_last_of(5, kOpenMpi, kSrun);
  expect_last_of(3, kOpenMpi, {{"RANK", "0"}});
  // A process that sets the variables itself is the innermost launcher of all.
  CHECK(read(kOpenMpi + kScript, {kOpenMpi}).world == 2);
  expect_last_of(5, kSrun + Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}});
}

TEST_CASE("launchers that disagree are refused if neither is known to be the inner") {
  const Variables both = kOpenMpi + kScript;
  for (const auto& ancestry : {std::vector<Variables>{}, {both, {}}, {both, both}}) {
    const Error error = error_of([&] { read(both, ancestry); });
    expect(error, ErrorCode::invalid_argument, -1, "RANK=1 and WORLD_SIZE=2");
    expect(error, ErrorCode::invalid_argument, -1, "OMPI_COMM_WORLD_SIZE=3");
  }
}

TEST_CASE("a script that renames or reorders a launcher's ranks stays in that launcher's job") {
  const auto group = [](const Variables& outer, const char* rank) {
    const Membership membership = read_nested(outer, {{"RANK", rank}, {"WORLD_SIZE", "3"}});
    CHECK(std::to_string(membership.rank) == rank);
    return membership.group;
  };
  CHECK(group(kOpenMpi, "2") == group(kOpenMpi, "0"));
  CHECK(group(kOpenMpi, "2") != group(kOpenMpi + Variables{{"PMIX_NAMESPACE", "7"}}, "2"));
  CHECK(group(kOpenMpi, "2") ==
        read(kOpenMpi + Variables{{"RANK", "2"}, {"WORLD_SIZE", "3"}}).group);
}

TEST_CASE("torchrun's folder tells launches and attempts apart") {
  const auto with = [](const char* file) {
    return read(kTorchrun + Variables{{"TORCHELASTIC_ERROR_FILE", file}});
  };
  const Membership first = with("/tmp/none_k3/attempt_0/1/error.json");
  CHECK(first.unnamed_job.empty());
  CHECK(first.group == with("/tmp/none_k3/attempt_0/0/error.json").group);
  CHECK(first.group != with("/tmp/none_x9/attempt_0/1/error.json").group);
  // A file that the program chose says nothing of the launch, and may differ between ranks.
  CHECK(with("/logs/rank1/own/error.json").group == with("").group);
  CHECK_FALSE(with("").unnamed_job.empty());
}

TEST_CASE("JITCCL_JOB names a job, and then no port is needed") {
  const Variables named = kScript + Variables{{"JITCCL_JOB", "a"}, {"MASTER_PORT", ""}};
  CHECK(read(named).group != read(named + Variables{{"JITCCL_JOB", "b"}}).group);
  CHECK(read(named).unnamed_job.empty());
  CHECK(read(kOpenMpi).unnamed_job.empty());
  CHECK(read(kSrun).unnamed_job.empty());
  CHECK(read(kScript).unnamed_job.at("MASTER_PORT") == "29500");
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
