// Ranks as processes.

#include <algorithm>
#include <cstring>

#include "tests/runtime/gemm_test.hpp"
#include "tests/runtime/workers.hpp"

namespace jitccl::test {
namespace {

void expect_rank_sum(Communicator& comm) {
  const Buffer buffer = comm.allocate(sizeof(int));
  int value = comm.rank() + 1;
  comm.copy(buffer.data(), &value, sizeof value, nullptr);
  comm.all_reduce(buffer.data(), buffer.data(), 1, DType::i32, nullptr);
  comm.copy(&value, buffer.data(), sizeof value, nullptr);
  comm.synchronize(nullptr);
  CHECK(value == comm.world_size() * (comm.world_size() + 1) / 2);
}

}  // namespace

TEST_SUITE("worker" * doctest::skip()) {
  TEST_CASE("every size") {
    NEEDS_DEVICE();
    const auto job = bootstrap::from_launcher(environment_variable);
    bootstrap::Group everyone(job, std::chrono::minutes(5));
    for (int world = 1; world <= job.world; ++world) {
      for (const Transport transport : {Transport::ipc, Transport::vmm}) {
        everyone.together("next", [] {});
        if (job.rank >= world) continue;
        Setup ranks = setup(world);
        ranks.settings.transport = transport;
        Rank rank = join_process(job.group + "/some", job.rank, ranks);
        std::vector<Call> calls = every_way({.count = 4104});
        // Processes that share a GPU take turns on it, so the rest is tried at two sizes only.
        if (world == 2 || world == 3) append(calls, one_of_each(world));
        Batch batch(rank, calls);
        expect_none(batch.run(1));
        expect_none(batch.run(2, /*in_graph=*/true));
      }
    }
    everyone.together("end", [] {});
  }

  TEST_CASE("fused GEMMs") {
    NEEDS_DEVICE();
    const auto job = bootstrap::from_launcher(environment_variable);
    for (const Transport transport : {Transport::ipc, Transport::vmm}) {
      Setup ranks = setup(job.world);
      ranks.settings.transport = transport;
      Rank rank = join_process(job.group + (transport == Transport::ipc ? "/ipc" : "/vmm"),
                               job.rank, ranks);
      std::vector<Call> calls(kFusedOps.size());
      std::ranges::transform(kFusedOps, calls.begin(),
                             [](Op op) { return gemm_call(op, {6, 72, 24}); });
      expect_right(rank, calls, /*in_graph=*/transport == Transport::vmm);
    }
  }

  TEST_CASE("public constructors") {
    auto first = Communicator::from_env();
    auto second = Communicator::from_env({.transport = Transport::vmm});
    // The caller's own all-gather, made here of an all-reduce over zeros.
    const auto all_gather = [&](const void* mine, void* all, std::size_t bytes) {
      std::vector<char> words((bytes * first.world_size() + 3) / 4 * 4);
      std::memcpy(&words[bytes * first.rank()], mine, bytes);
      const Buffer buffer = first.allocate(words.size());
      first.copy(buffer.data(), words.data(), words.size(), nullptr);
      first.all_reduce(buffer.data(), buffer.data(), words.size() / 4, DType::i32, nullptr);
      first.copy(all, buffer.data(), bytes * first.world_size(), nullptr);
      first.synchronize(nullptr);
    };
    auto third = Communicator::from_all_gather(first.rank(), first.world_size(), all_gather);
    for (Communicator* comm : {&first, &second, &third}) expect_rank_sum(*comm);
  }
}

TEST_SUITE_BEGIN("device");

TEST_CASE("1 to 8 processes work over both transports, eagerly and in graphs") {
  NEEDS_DEVICE();
  CHECK(run_workers(8, "every size") == std::vector(8, 0));
}

TEST_CASE("processes meet through a launcher's variables or the caller's all-gather") {
  NEEDS_DEVICE();
  CHECK(run_workers(3, "public constructors") == std::vector(3, 0));
}

TEST_SUITE_END();

TEST_CASE("processes run the fused GEMMs over both transports" * doctest::test_suite("gemm")) {
  NEEDS_DEVICE();
  CHECK(run_workers(2, "fused GEMMs") == std::vector(2, 0));
}

}  // namespace jitccl::test
