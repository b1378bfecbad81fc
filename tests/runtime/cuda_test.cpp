#include "runtime/device/cuda_api.hpp"
#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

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
