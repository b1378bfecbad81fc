// Ranks whose kernels run side by side on one GPU, with no partition to keep them apart.

#include <thread>

#include "runtime/engine/barrier.hpp"
#include "tests/runtime/gemm_test.hpp"
#include "tests/support/skip.hpp"
#include "tests/support/temp_dir.hpp"
#include "tools/harness/cublas.hpp"

namespace jitccl::test {
namespace {

constexpr int kShare = 4;
constexpr std::size_t kManyBlocks = 15'000;  ///< So many elements fill a share in every family.

/// Claims to be one small GPU with the others, and lists its launches.
class Crowded : public Disguised {
 public:
  Crowded(const std::shared_ptr<Device>& real, int world)
      : Disguised(real, [=](DeviceInfo& info) {
          info.uuid = {};
          info.multiprocessors = info.usable_multiprocessors = kShare * world;
        }) {}

  void launch(const Launch& launch) override {
    launches.emplace_back(launch.function, launch.blocks);
    Disguised::launch(launch);
  }

  std::vector<std::pair<const void*, int>> launches;
};

Setup crowded(Setup ranks) {
  ranks.intercept = [world = ranks.world](int /*rank*/, const std::shared_ptr<Device>& real) {
    return std::make_shared<Crowded>(real, world);
  };
  return ranks;
}

/// Checks the call's result, and returns its launches.
auto launches_of(Rank& rank, const Call& call) {
  auto& launches = dynamic_cast<Crowded&>(*rank.engine.device).launches;
  launches.clear();
  expect_right(rank, {call});
  return launches;
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("on a shared GPU, a barrier waits in place of a large grid, and links are narrow") {
  NEEDS_DEVICE();
  harness::run_ranks(crowded(setup(3)), [](Rank& rank) {
    const void* const barrier = barrier_kernel(rank.engine).entry.get();
    for (const Op op : {Op::all_reduce, Op::all_gather, Op::broadcast}) {
      const auto launches = launches_of(rank, {.op = op, .count = kManyBlocks});
      REQUIRE(launches.size() == 2);
      CHECK(launches[0] == std::pair(barrier, 1));
      CHECK(launches[1].second == kShare);
    }
    CHECK(launches_of(rank, {.count = 8}).size() == 1);

    rank.comm.prepare(Op::send_recv, DType::u8);
    for (const bool is_batch : {false, true}) {
      const auto launches =
          launches_of(rank, {.op = Op::send_recv, .count = kManyBlocks, .has_counts = is_batch});
      REQUIRE(launches.size() == 1);
      CHECK(launches[0].second == 2);
    }
    expect_poison_after_abort(rank, {{.count = kManyBlocks}});
  });
}

TEST_CASE("the barrier of a large grid pairs neither with a small call nor with a barrier") {
  NEEDS_DEVICE();
  for (const std::size_t other : {1, 2}) {
    harness::run_ranks(crowded(setup(2)), [&](Rank& rank) {
      Batch batch(rank, {{.count = kManyBlocks}, {.count = 8}, {.op = Op::barrier}});
      expect_none(batch.run(1));
      const Error error = error_of([&] {
        batch.enqueue(rank.index() == 0 ? 0 : other, rank.stream);
        rank.comm.synchronize(rank.stream);
      });
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
      rank.barrier();
    });
  }
}

TEST_CASE("the barrier of a large grid names a rank that never calls") {
  NEEDS_DEVICE();
  harness::run_ranks(crowded(with_short_deadline(setup(3))), [](Rank& rank) {
    Batch batch(rank, {{.count = kManyBlocks}});
    expect_none(batch.run(1));
    if (rank.index() != 1) {
      batch.enqueue();
      expect_none(batch.verify_poison());
      const Error error = error_of([&] { rank.comm.check(); });
      CHECK(error.code() == ErrorCode::timeout);
      CHECK(error.rank() == 1);
    }
    rank.barrier();
  });
}

TEST_CASE("ranks on a shared GPU that cannot have the barrier keep their grids small") {
  NEEDS_DEVICE();
  const TempDir folder;
  const Call call{.count = kManyBlocks, .algorithm = Algorithm::push};
  Setup ranks = partitioned(with_cache(setup(2), folder));
  expect_right(disguised(ranks, [](DeviceInfo& info) { info.links_to = {}; }), {call});
  ranks.settings.jit.may_compile = false;
  harness::run_ranks(crowded(ranks), [&](Rank& rank) {
    const auto launches = launches_of(rank, call);
    REQUIRE(launches.size() == 1);
    CHECK(launches[0].second == 1);
  });
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("hardware");

TEST_CASE("ranks that wait leave room for a late peer's clusters of cuBLASLt") {
  NEEDS_DEVICE();
  for (const std::size_t world : {4, 8}) {
    harness::run_ranks(setup(static_cast<int>(world)), [&](Rank& rank) {
      if (!harness::CublasGemm::is_available(rank)) {
        skip("there is no cuBLASLt for this device");
        return;
      }
      // On an H200, 6 of cuBLASLt's 8 suggestions for this shape have clusters of 8 blocks.
      constexpr GemmShape kShape{128, 768, 8192};
      constexpr std::size_t kSuggestions = 8;
      const Buffer operands = rank.comm.allocate(2 * kShape.n * kShape.k);
      const Buffer product = rank.comm.allocate(2 * kShape.m * kShape.n);
      harness::CublasGemm gemm(rank, kShape, DType::bf16, WeightLayout::nk);
      gemm.warm_up(operands.data(), operands.data(), product.data());

      std::vector calls{gemm_call(Op::gemm_reduce_scatter, {128 * world, 1096, 520})};
      for (const Operation* op : operations(Kind::collective))
        calls.push_back({.op = op->id, .count = world * 8 * 4096, .rows = 8 * world});
      for (const Op op : {Op::send_recv, Op::all_to_all})
        calls.push_back({.op = op, .count = world * 8 * 4096, .has_counts = true});
      rank.comm.prepare(Op::send_recv, DType::u8);
      Batch batch(rank, calls);
      expect_none(batch.run(1));
      batch.load(2);
      for (std::size_t call = 0; call < batch.size(); ++call) {
        if (rank.index() == 0) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
          for (std::size_t suggestion = 0; suggestion < kSuggestions; ++suggestion) {
            gemm.choose(suggestion);
            gemm.enqueue(operands.data(), operands.data(), product.data());
          }
        }
        // In a ring of sends, it takes several calls until every rank waits.
        for (std::size_t round = 0; round < world; ++round) batch.enqueue(call, rank.stream);
        rank.comm.synchronize(rank.stream);
        rank.barrier();
      }
      expect_none(batch.verify());
    });
  }
}

TEST_SUITE_END();

}  // namespace jitccl::test
