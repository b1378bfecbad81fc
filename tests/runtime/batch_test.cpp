// Batches of sends and receives.

#include "tests/runtime/uneven_cases.hpp"

namespace jitccl::test {
namespace {

constexpr DType kType = DType::i32;

void run_prepared(Setup ranks, const std::function<void(Rank&)>& body) {
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  harness::run_ranks(ranks, [&](Rank& rank) {
    rank.comm.prepare(Op::send_recv, kType);
    body(rank);
  });
}

Error error_after(Rank& rank, const std::function<void()>& work) {
  return error_of([&] {
    work();
    rank.comm.synchronize(rank.stream);
  });
}

Ints contents(Rank& rank, const DeviceArray<int>& array, std::size_t count) {
  Ints values(count);
  rank.engine.device->synchronize(rank.stream);
  rank.engine.device->copy(values.data(), array.data(), count * sizeof(int), rank.stream);
  rank.engine.device->synchronize(rank.stream);
  return values;
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("in a batch all ranks send before they receive, whatever the sizes and the number") {
  NEEDS_DEVICE();
  run_prepared(setup(8), [](Rank& rank) { CHECK(all_send_then_receive(rank, 1, 50)); });
  run_prepared(setup(3), [](Rank& rank) {
    CHECK(all_send_then_receive(rank, 2, 30'000));  // These take up to four steps.
    expect_right(rank, every_way({.op = Op::send_recv, .count = 1000, .peer = 1}));
    CHECK(all_send_then_receive(rank, 27, 3));  // These take three launches.
  });
  harness::run_ranks(setup(2), [](Rank& rank) { CHECK(all_send_then_receive(rank, 1, 5)); });
}

TEST_CASE("a batch's links do not wait for each other, and peers may divide it otherwise") {
  NEEDS_DEVICE();
  constexpr std::size_t kCount = 40'000;
  run_prepared(setup(3), [&](Rank& rank) {
    const int me = rank.index();
    const DeviceArray own(rank, message(me, 0, kCount));
    const DeviceArray got(rank, Ints(3 * kCount));
    const Send send{own.data(), kCount, kType, 0};
    const auto receive = [&](int place, int from) {
      return Receive{got.data() + place * kCount, kCount, kType, from};
    };
    const auto batch = [&](const std::vector<Send>& sends, const std::vector<Receive>& receives) {
      rank.comm.send_recv_batch(sends, receives, rank.stream);
    };
    rank.barrier();
    // Rank 1 sends only once rank 2 has finished with rank 0.
    if (me == 0) batch({}, {receive(0, 1), receive(1, 2), receive(2, 2)});
    if (me == 1) batch({}, {receive(0, 2)});
    if (me != 0) batch({send}, {});
    if (me == 2) batch({send}, {});
    if (me == 2) batch({{own.data(), kCount, kType, 1}}, {});
    const Ints all = got.read();
    for (int place = 0; place < 3 && me == 0; ++place) {
      CHECK(std::ranges::equal(std::span(all).subspan(place * kCount, kCount),
                               message(place == 0 ? 1 : 2, 0, kCount)));
    }
  });
}

TEST_CASE("a batch can be replayed with new inputs") {
  NEEDS_DEVICE();
  run_prepared(setup(2), [](Rank& rank) {
    const int peer = 1 - rank.index();
    const DeviceArray input(rank, Ints(9));
    const DeviceArray output(rank, Ints(9));
    const auto replay = rank.queue->capture([&] {
      rank.comm.send_recv_batch(std::array{Send{input.data(), 9, kType, peer}},
                                std::array{Receive{output.data(), 9, kType, peer}}, rank.stream);
    });
    for (int round = 0; round < 3; ++round) {
      input.write(message(rank.index(), peer, 9, round));
      rank.barrier();
      replay();
      CHECK(output.read() == message(peer, rank.index(), 9, round));
    }
  });
}

TEST_CASE("a message of another size, or outside a batch, fails and poisons what was to come") {
  NEEDS_DEVICE();
  for (const bool is_plain_send : {false, true}) {
    run_prepared(with_short_deadline(setup(2)), [&](Rank& rank) {
      const DeviceArray data(rank, Ints(16));
      rank.barrier();
      const std::array receives{Receive{data.data(), 8, kType, 0},
                                Receive{data.data() + 8, 8, kType, 0}};
      const Error error = error_after(rank, [&] {
        if (rank.index() == 1) {
          rank.comm.send_recv_batch({}, receives, rank.stream);
        } else if (is_plain_send) {
          rank.comm.send(data.data(), 8, kType, 1, rank.stream);
        } else {
          rank.comm.send_recv_batch(
              std::array{Send{data.data(), 8, kType, 1}, Send{data.data(), 7, kType, 1}}, {},
              rank.stream);
        }
      });
      CHECK(error.code() == ErrorCode::mismatch);
      CHECK(contents(rank, data, 16) == Ints(16, rank.index() == 1 ? -1 : 0));
      rank.engine.device->fill(data.data(), 0, 16, rank.stream);
      error_after(rank, [&] { rank.comm.send_recv_batch({}, receives, rank.stream); });
      CHECK(contents(rank, data, 16) == Ints(16, -1));
    });
  }
}

TEST_CASE("a bad batch is refused, and its messages still count") {
  NEEDS_DEVICE();
  run_prepared(with_short_deadline(setup(2)), [](Rank& rank) {
    const int me = rank.index();
    const DeviceArray data(rank, Ints(16));
    const auto refusal = [&](const std::vector<Send>& sends, const std::vector<Receive>& receives) {
      return error_of([&] { rank.comm.send_recv_batch(sends, receives, rank.stream); });
    };
    CHECK(mentions(refusal({{data.data(), 1, kType, 2}}, {}), "0 to 1"));
    CHECK(mentions(refusal({{data.data(), 1, kType, me}}, {}), "itself"));
    CHECK(
        mentions(refusal({{data.data(), 9, kType, 1 - me}}, {{data.data() + 8, 8, kType, 1 - me}}),
                 "overlaps"));
    CHECK(all_send_then_receive(rank, 1, 5));

    if (me == 0) CHECK(mentions(refusal({{nullptr, 4, kType, 1}}, {}), "null"));
    const std::array send{Send{data.data(), 4, kType, 1}};
    const std::array receive{Receive{data.data(), 4, kType, 0}};
    rank.barrier();
    CHECK(error_after(rank, [&] {
            me == 0 ? rank.comm.send_recv_batch(send, {}, rank.stream)
                    : rank.comm.send_recv_batch({}, receive, rank.stream);
          }).code() == ErrorCode::mismatch);
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
