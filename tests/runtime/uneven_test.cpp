// The collectives with a count for each rank, and those with a root.

#include "tests/runtime/uneven_cases.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("device");

TEST_CASE("parts may differ in size, be empty or exceed the workspace, eagerly and in graphs") {
  NEEDS_DEVICE();
  for (const int world : {1, 3}) {
    Setup ranks = setup(world);
    ranks.settings.workspace_bytes = kMinWorkspaceBytes;
    harness::run_ranks(ranks, [](Rank& rank) {
      expect_uneven_collectives(rank, rank.world() == 1 ? 0 : 90'001);
      expect_uneven_collectives(rank, 7, /*in_graph=*/true);
    });
  }
}

TEST_CASE("a rank's own part of an uneven collective may stay where it is") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    const std::array<std::size_t, 3> counts{1, 0, 2};
    const int me = rank.index();
    const DeviceArray data(rank, Ints(3, me + 1));
    int* const own = data.data() + (me == 0 ? 0 : 1);
    rank.barrier();
    rank.comm.all_gather_v(own, data.data(), counts, DType::i32, rank.stream);
    CHECK(data.read() == Ints{1, 3, 3});
    rank.barrier();
    rank.comm.reduce_scatter_v(data.data(), own, counts, DType::i32, rank.stream);
    CHECK(data.read() == std::array{Ints{3, 3, 3}, Ints{1, 3, 3}, Ints{1, 9, 9}}.at(me));
  });
}

TEST_CASE("ranks that differ in their counts or their root fail, with poisoned outputs") {
  NEEDS_DEVICE();
  for (const int kind : {0, 1, 2}) {
    harness::run_ranks(with_short_deadline(setup(3)), [&](Rank& rank) {
      const DeviceArray input(rank, Ints(4, 1));
      const DeviceArray output(rank, Ints(4));
      const bool differs = rank.index() == 1;
      const std::array<std::size_t, 3> counts{differs ? 2U : 1U, 1, differs ? 1U : 2U};
      rank.barrier();
      const Error error = error_of([&] {
        Communicator& comm = rank.comm;
        if (kind == 0)
          comm.all_gather_v(input.data(), output.data(), counts, DType::i32, rank.stream);
        if (kind == 1)
          comm.reduce_scatter_v(input.data(), output.data(), counts, DType::i32, rank.stream);
        if (kind == 2)
          comm.scatter(input.data(), output.data(), 1, DType::i32, differs ? 1 : 0, rank.stream);
        comm.synchronize(rank.stream);
      });
      CHECK(error.code() == ErrorCode::mismatch);
      int first = 0;
      rank.engine.device->synchronize(rank.stream);
      rank.engine.device->copy(&first, output.data(), sizeof first, rank.stream);
      rank.engine.device->synchronize(rank.stream);
      CHECK(first == -1);
    });
  }
}

TEST_CASE("bad counts, roots and overlaps of the uneven collectives are refused") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    const DeviceArray data(rank, Ints(8));
    Communicator& comm = rank.comm;
    int* const at = data.data();
    const std::array<std::size_t, 1> two{2};
    const std::array<std::size_t, 1> three{3};
    CHECK(mentions(error_of([&] { comm.all_gather_v(at, at, {}, DType::i32, rank.stream); }),
                   "all_gather_v: it needs a count for each of the 1 ranks, and has 0"));
    CHECK(mentions(
        error_of([&] { comm.all_to_all_v(at, two, at + 4, three, DType::i32, rank.stream); }),
        "counts for itself"));
    CHECK(mentions(error_of([&] { comm.all_to_all_v(at, two, at, two, DType::i32, rank.stream); }),
                   "overlap"));
    CHECK(mentions(error_of([&] { comm.gather(at, at, 1, DType::i32, 1, rank.stream); }),
                   "gather: the root is rank 1"));
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
