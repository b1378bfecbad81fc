#include <algorithm>
#include <numeric>

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

/// Numbers on the device, in a buffer that is registered or not.
class Numbers {
 public:
  Numbers(Rank& rank, std::size_t count, bool registered) : rank_(rank), count_(count) {
    if (registered)
      buffer_ = rank.comm.allocate(count * sizeof(int));
    else
      plain_ = rank.engine.device->allocate(count * sizeof(int), Transport::ipc, MemoryUse::data);
  }
  [[nodiscard]] void* data() const { return plain_ ? plain_.get() : buffer_.data(); }

  void count_from(int first) {
    std::vector<int> values(count_);
    std::iota(values.begin(), values.end(), first);
    rank_.comm.copy(data(), values.data(), count_ * sizeof(int), rank_.stream);
    rank_.comm.synchronize(rank_.stream);
  }

  bool counts_from(int first) {
    std::vector<int> values(count_);
    rank_.comm.synchronize(rank_.stream);
    rank_.comm.copy(values.data(), data(), count_ * sizeof(int), rank_.stream);
    rank_.comm.synchronize(rank_.stream);
    return std::ranges::all_of(values, [&](int value) { return value == first++; });
  }

 private:
  Rank& rank_;
  std::size_t count_;
  Buffer buffer_;
  Memory plain_;
};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("data passes down a pipeline, with only two ranks in each call") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(4), [](Rank& rank) {
    rank.comm.prepare(Op::send_recv, DType::i32);
    for (const std::size_t count : {5, 100'003}) {
      for (const bool registered : {false, true}) {
        Numbers numbers(rank, count, registered);
        numbers.count_from(1000 * rank.index());
        rank.barrier();
        // Rank 3 stays out of it.
        const int me = rank.index();
        if (me == 1 || me == 2)
          rank.comm.recv(numbers.data(), count, DType::i32, me - 1, rank.stream);
        if (me == 0 || me == 1)
          rank.comm.send(numbers.data(), count, DType::i32, me + 1, rank.stream);
        CHECK(numbers.counts_from(me == 3 ? 3000 : 0));
        expect_right(rank, {{.count = 100}});
      }
    }
  });
}

TEST_CASE("ranks meet pair by pair at their first send, or are told to prepare") {
  NEEDS_DEVICE();
  for (const int world : {2, 3}) {
    harness::run_ranks(setup(world), [&](Rank& rank) {
      Numbers out(rank, 50, true);
      Numbers in(rank, 50, true);
      out.count_from(rank.index());
      rank.barrier();
      const int from = (rank.index() + world - 1) % world;
      const auto shift = [&] {
        rank.comm.send_recv(out.data(), (rank.index() + 1) % world, in.data(), from, 50, DType::i32,
                            rank.stream);
      };
      if (world > 2 && rank.engine.topology.placement == Placement::shared) {
        CHECK(mentions(error_of(shift), "prepare(Op::send_recv)"));
        rank.comm.prepare(Op::send_recv, DType::i32);
      }
      shift();
      CHECK(in.counts_from(from));
    });
  }
}

TEST_CASE("a missing or different receive is an error that names the peer") {
  NEEDS_DEVICE();
  for (const bool absent : {false, true}) {
    harness::run_ranks(with_short_deadline(setup(3)), [&](Rank& rank) {
      rank.comm.prepare(Op::send_recv, DType::i32);
      const Numbers numbers(rank, 64, true);
      if (rank.index() == 2) rank.comm.send(numbers.data(), 64, DType::i32, 1, rank.stream);
      if (rank.index() == 1 && !absent)
        rank.comm.recv(numbers.data(), 32, DType::i32, 2, rank.stream);
      rank.engine.device->synchronize(rank.stream);
      rank.barrier();
      if (rank.index() != 2) return;
      const Error error = error_of([&] { rank.comm.check(); });
      CHECK(error.code() == (absent ? ErrorCode::timeout : ErrorCode::mismatch));
      CHECK(error.rank() == 1);
    });
  }
}

TEST_CASE("a send to nobody does nothing, and bad peers are refused") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    Numbers numbers(rank, 8, true);
    numbers.count_from(3);
    rank.comm.recv(numbers.data(), 8, DType::i32, kNoRank, rank.stream);
    CHECK(numbers.counts_from(3));
    CHECK(mentions(error_of([&] { rank.comm.send(numbers.data(), 8, DType::i32, 1, rank.stream); }),
                   "0 to 0"));
    CHECK(mentions(error_of([&] { rank.comm.send(numbers.data(), 8, DType::i32, 0, rank.stream); }),
                   "itself"));
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
