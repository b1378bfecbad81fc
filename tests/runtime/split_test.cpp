#include "tests/runtime/uneven_cases.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("device");

TEST_CASE("a split orders ranks by key, and its parts are set up only when they are used") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(4), [](Rank& rank) {
    const int me = rank.index();
    const DeviceArray all(rank, Ints(3, me));
    std::optional<Communicator> part = rank.comm.split(me == 1 ? kNoColor : 7, -me);
    REQUIRE(part.has_value() == (me != 1));
    if (part) {
      CHECK(part->world_size() == 3);
      CHECK(part->rank() == std::array{2, -1, 1, 0}.at(me));
      CHECK(part->device_name() == rank.comm.device_name());
      part->synchronize(rank.stream);
      rank.queue->capture([&] {
        CHECK(mentions(error_of([&] { part->barrier(rank.stream); }), "cannot be captured"));
      });
      CHECK(EngineAccess::if_set_up(*part) == nullptr);

      part->all_gather(all.data() + part->rank(), all.data(), 1, DType::i32, rank.stream);
      CHECK(all.read() == Ints{3, 2, 0});
      const std::optional<Communicator> alone = part->split(me);
      CHECK((alone && alone->world_size() == 1));
    }
    rank.barrier();
  });
}

TEST_CASE("a part fails apart from its parent, and a bad color is refused on all ranks") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    CHECK(error_of([&] { rank.comm.split(rank.index() == 1 ? -2 : 0); }).rank() == 1);
    std::optional<Communicator> part = rank.comm.split(0);
    REQUIRE(part);
    if (part && rank.index() == 0) {
      part->abort();
      CHECK(error_of([&] { part->check(); }).code() == ErrorCode::aborted);
    }
    const Error error = error_of([&] {
      if (!part) return;
      part->barrier(rank.stream);
      part->synchronize(rank.stream);
    });
    CHECK(error.rank() == 0);
    part.reset();
    rank.barrier();
    expect_right(rank, {{.count = 100}});
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
