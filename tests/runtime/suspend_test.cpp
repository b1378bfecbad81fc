#include <future>

#include "tests/runtime/gemm_test.hpp"

namespace jitccl::test {
namespace {

Setup over(Transport transport, int world) {
  Setup ranks = setup(world);
  ranks.settings.transport = transport;
  return ranks;
}

TEST_SUITE_BEGIN("device");

TEST_CASE("a graph and eager calls on two streams work again after each suspension") {
  NEEDS_DEVICE();
  harness::run_ranks(over(Transport::vmm, 3), [](Rank& rank) {
    Batch batch(rank, {{.count = 1001, .algorithm = Algorithm::push},
                       {.count = 5000, .algorithm = Algorithm::pull_two_stage},
                       {.op = Op::all_reduce_rmsnorm, .count = 48, .rows = 3},
                       {.op = Op::send_recv, .count = 96},
                       gemm_call(Op::gemm_reduce_scatter, {6, 72, 24})});
    expect_none(batch.run(1));
    const Queue::Replay replay = rank.queue->capture([&] { batch.enqueue(); });
    const auto side = rank.comm.make_stream();
    for (const std::uint64_t seed : {2, 4}) {
      rank.comm.suspend();
      rank.comm.suspend();
      CHECK(mentions(error_of([&] { batch.enqueue(0, rank.stream); }), "call resume first"));
      rank.comm.resume();
      rank.comm.resume();
      batch.load(seed);
      for (std::size_t call = 0; call < batch.size(); ++call) {
        batch.enqueue(call, call % 2 == 0 ? rank.stream : side.get());
      }
      expect_none(batch.verify());
      batch.load(seed + 1);
      replay();
      expect_none(batch.verify());
    }
  });
}

TEST_CASE("a suspended communicator can be aborted and closed") {
  NEEDS_DEVICE();
  harness::run_ranks(over(Transport::vmm, 2), [](Rank& rank) {
    expect_right(rank, {{.count = 8}});
    rank.comm.suspend();
    rank.barrier();
    if (rank.index() == 0) rank.comm.abort();
    CHECK(mentions(error_of([&] { rank.comm.resume(); }), "rank 0 aborted"));
  });
}

TEST_CASE("a call that one rank made while suspended does not pair with a later one") {
  NEEDS_DEVICE();
  harness::run_ranks(over(Transport::vmm, 2), [](Rank& rank) {
    rank.comm.suspend();
    if (rank.index() == 0) error_of([&] { rank.comm.barrier(rank.stream); });
    CHECK(error_of([&] { rank.comm.resume(); }).code() == ErrorCode::mismatch);
  });
}

TEST_CASE("after a failure, closing does not wait for a peer that is suspended") {
  NEEDS_DEVICE();
  const std::string group = Communicator::unique_group();
  std::promise<void> closed;
  harness::run_threads(2, [&](int rank) {
    std::optional comm = Communicator::join(
        group, rank, 2,
        {.device_index = 0, .transport = Transport::vmm, .workspace_bytes = 4 * kMiB});
    comm->suspend();
    if (rank == 1) {
      CHECK(closed.get_future().wait_for(std::chrono::minutes(1)) == std::future_status::ready);
      return;
    }
    comm->abort();
    comm.reset();
    closed.set_value();
  });
}

TEST_CASE("over IPC handles, suspend says what it needs and changes nothing") {
  NEEDS_DEVICE();
  harness::run_ranks(over(Transport::ipc, 2), [](Rank& rank) {
    const Error error = error_of([&] { rank.comm.suspend(); });
    CHECK(error.code() == ErrorCode::unsupported);
    CHECK(mentions(error, "vmm"));
    expect_right(rank, {{.count = 8}});
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::test
