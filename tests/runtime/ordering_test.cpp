// Ranks that run apart, and calls that could run into each other.

#include <thread>

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

using std::chrono::milliseconds;

/// Each rank in turn is late for a call, and the others reuse their inputs straight after it.
void run_with_stragglers(Rank& rank, Batch& batch) {
  batch.load(7);
  for (std::size_t call = 0; call < batch.size(); ++call) {
    if (call / 2 % rank.world() == static_cast<std::size_t>(rank.index())) {
      rank.comm.synchronize(rank.stream);
      std::this_thread::sleep_for(milliseconds(3));
    }
    batch.enqueue(call, rank.stream);
    batch.scribble(call, rank.stream);
  }
  expect_none(batch.verify());
}

void set_call_count(Rank& rank, u32 calls) {
  rank.engine.device->fill(&rank.engine.workspace.signals(rank.index())->calls, calls,
                           2 * kMaxBlocks, rank.stream);
  rank.comm.synchronize(rank.stream);
  rank.barrier();
}

class SlowToClear : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  void fill(void* to, std::uint32_t word, std::size_t words, Stream stream) override {
    std::this_thread::sleep_for(milliseconds(100));
    DeviceProxy::fill(to, word, words, stream);
  }
};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("inputs may be overwritten as soon as a call ends, though a peer is slow") {
  NEEDS_DEVICE();
  harness::run_ranks(partitioned(setup(3)), [](Rank& rank) {
    Batch batch(rank, every_way({.count = 40'000}));
    expect_none(batch.run(1));
    run_with_stragglers(rank, batch);
  });
}

TEST_CASE("the call count crosses 2^31 and 2^32 with a slow peer") {
  NEEDS_DEVICE();
  harness::run_ranks(partitioned(setup(3)), [](Rank& rank) {
    Batch batch(rank, every_way({.count = 9001}));
    expect_none(batch.run(1));
    for (const u32 calls : {0x7FFF'FFFCU, 0xFFFF'FFFCU}) {
      set_call_count(rank, calls);
      run_with_stragglers(rank, batch);
    }
  });
}

TEST_CASE("calls on several streams are ordered, even when a stream has been destroyed") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    Batch batch(rank, every_way({.count = 30'000}));
    auto other = rank.comm.make_stream();
    const auto third = rank.comm.make_stream();
    expect_none(batch.run(1));
    batch.load(2);
    // The ranks do not even agree on which call goes to which stream.
    for (std::size_t call = 0; call + 1 < batch.size(); ++call) {
      const bool on_other = call % (rank.index() + 2) == 0 || call + 2 == batch.size();
      batch.enqueue(call, on_other ? other.get() : third.get());
    }
    rank.barrier();
    other.reset();
    batch.enqueue(batch.size() - 1, rank.stream);
    expect_none(batch.verify());
  });
}

TEST_CASE("threads may start on new streams at the same moment, and run ahead of a peer") {
  NEEDS_DEVICE();
  const Call call{.count = 4000, .algorithm = Algorithm::two_stage, .buffers = Buffers::registered};
  // It takes a race in the driver to go wrong; see FirstLaunches.
  for (int round = 0; round < 20; ++round) {
    harness::run_ranks(setup(3), [&](Rank& rank) {
      Batch batch(rank, {call, call});
      expect_none(batch.run(1));
      // The second stream is likely to get the handle of the first.
      for (const int seed : {2, 3}) {
        batch.load(seed);
        const auto fresh = rank.comm.make_stream();
        rank.barrier();
        if (rank.index() == 2) std::this_thread::sleep_for(milliseconds(3));
        batch.enqueue(0, fresh.get());
        batch.enqueue(1, fresh.get());
        rank.comm.synchronize(fresh.get());
        expect_none(batch.verify());
      }
    });
  }
}

TEST_CASE("calls on two streams of one capture are ordered") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    Batch batch(rank, every_way({.count = 30'000}));
    const auto side = rank.comm.make_stream();
    const Queue::Replay replay = rank.queue->capture([&] {
      rank.engine.device->order(rank.stream, side.get());
      for (std::size_t call = 0; call < batch.size(); ++call) {
        batch.enqueue(call, call % 2 == 0 ? rank.stream : side.get());
      }
      rank.engine.device->order(side.get(), rank.stream);
    });
    batch.load(3);
    replay();
    expect_none(batch.verify());
    rank.barrier();
  });
}

TEST_CASE("a replay that runs into a call on another stream is an error, not a hang") {
  NEEDS_DEVICE();
  harness::run_ranks(with_short_deadline(setup(2)), [](Rank& rank) {
    Batch batch(rank, std::vector(2, Call{.count = 64}));
    const auto side = rank.comm.make_stream();
    const Queue::Replay replay = rank.queue->capture([&] { batch.enqueue(0, rank.stream); });
    batch.load(1);
    // Rank 1 stays away, so that both of rank 0's kernels are sure to be running at once.
    if (rank.index() == 0) {
      replay();
      batch.enqueue(1, side.get());
      rank.engine.device->synchronize(side.get());
      rank.engine.device->synchronize(rank.stream);
    }
    rank.barrier();
    if (rank.index() == 0) CHECK(mentions(error_of([&] { rank.comm.check(); }), "ran at once"));
  });
}

TEST_CASE("two communicators interleave on their own streams") {
  NEEDS_DEVICE();
  const Setup ranks = setup(3);
  const std::string second_group = Communicator::unique_group();
  harness::run_ranks(ranks, [&](Rank& first) {
    Rank second(std::make_shared<Engine>(bootstrap::Membership{second_group, first.index(), 3},
                                         ranks.settings, [&] { return first.engine.device; }));
    Batch one(first, every_way({.count = 50'000}));
    Batch two(second, every_way({.count = 777}));
    expect_none(one.run(1));
    expect_none(two.run(2));
    one.load(3);
    two.load(4);
    for (std::size_t call = 0; call < one.size(); ++call) {
      // Independence means that the order between the two need not match across ranks.
      if (first.index() == 0) two.enqueue(call, second.stream);
      one.enqueue(call, first.stream);
      if (first.index() != 0) two.enqueue(call, second.stream);
    }
    expect_none(one.verify());
    expect_none(two.verify());
  });
}

TEST_CASE("a rank that is slow in set-up loses no signal") {
  NEEDS_DEVICE();
  harness::run_ranks(with_fault<SlowToClear>(setup(3), 2), [](Rank& rank) {
    rank.comm.all_reduce(nullptr, nullptr, 0, DType::bf16, rank.stream);
    rank.comm.synchronize(rank.stream);
    expect_right(rank, {{.count = 100}});
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
