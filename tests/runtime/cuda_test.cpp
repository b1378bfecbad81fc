#include <future>

#include "runtime/device/cuda_api.hpp"
#include "runtime/device/first_launches.hpp"
#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

TEST_CASE("first launches on a GPU take turns, but never wait for good" *
          doctest::test_suite("host")) {
  FirstLaunches mine(0);
  FirstLaunches neighbour(0);
  FirstLaunches elsewhere(1);
  const auto locks = [](FirstLaunches& theirs, std::uint64_t stream) {
    return std::async(std::launch::async, [&] { return theirs.take(stream).owns_lock(); }).get();
  };
  {
    const auto turn = mine.take(0);
    CHECK(turn.owns_lock());
    CHECK_FALSE(locks(neighbour, 1));
    CHECK(locks(elsewhere, 2));
  }
  CHECK_FALSE(mine.take(0).owns_lock());
  CHECK(locks(neighbour, 3));
}

TEST_CASE("the caller's current context is left as it was" * doctest::test_suite("cuda")) {
  NEEDS_DEVICE();
  const cuda::Api api(read_settings());
  const auto current = [&] {
    gpu::Handle context = nullptr;
    api.get_context(&context);
    return context;
  };
  for (const bool partition : {false, true}) {
    Setup ranks = setup(2);
    ranks.partition = partition;
    harness::run_ranks(ranks, [&](Rank& rank) {
      expect_right(rank, every_way({.count = 1000}));
      CHECK(current() == nullptr);
      gpu::Handle primary = nullptr;
      api.primary_retain(&primary, 0);
      api.push_context(primary);
      expect_right(rank, every_way({.count = 1000}), /*in_graph=*/true);
      CHECK(current() == primary);
      api.pop_context(&primary);
      api.primary_release(0);
    });
  }
}

}  // namespace jitccl::test
