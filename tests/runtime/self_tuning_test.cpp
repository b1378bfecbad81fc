#include "runtime/ops/self_tuning.hpp"

#include <atomic>
#include <fstream>

#include "tests/runtime/device_test.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::test {
namespace {

namespace fs = std::filesystem;

/// No built-in rule picks it.
constexpr Choice kFastest{Algorithm::read_push, 256};
constexpr std::size_t kBytes = 20 * kKiB;

/// Says that kFastest is, up to a size at which its time runs out.
struct Script final : BudgetedStopwatch {
  bool begin(BufferKind /*buffer_kind*/, std::size_t bytes,
             std::size_t /*searches_left*/) override {
    return bytes <= 64 * kKiB;
  }
  void load(std::size_t /*bytes*/) override {}
  double time(const Choice& choice, tuning::Effort /*effort*/) override {
    if (choice.algorithm != kFastest.algorithm) return 3;
    return choice.threads == kFastest.threads ? 1 : 2;
  }
  bool gives_right_results(const Choice& /*choice*/) override { return true; }
};

/// Gives every replay the same time, since the simulator has none.
class WithAClock : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  std::unique_ptr<Queue> make_queue() override {
    return std::make_unique<Clocked>(DeviceProxy::make_queue());
  }

 private:
  struct Clocked final : Queue {
    explicit Clocked(std::unique_ptr<Queue> queue) : real(std::move(queue)) {}
    [[nodiscard]] Stream stream() const override { return real->stream(); }
    void follow(Stream earlier) override { real->follow(earlier); }
    void lead(Stream later) override { real->lead(later); }
    Replay capture(const std::function<void()>& enqueue) override { return real->capture(enqueue); }
    std::size_t stamp() override { return 0; }
    double elapsed_us(std::size_t /*from*/, std::size_t /*to*/) override { return 1; }
    std::unique_ptr<Queue> real;
  };
};

/// Ranks that write to a cache of their own, and read that of the other tests too.
Setup with_own_cache(const TempDir& folder, int world = 2) {
  Setup ranks = partitioned(setup(world));
  cache::Config& cache = ranks.settings.jit.cache;
  if (cache.directory) cache.read_only.push_back(*cache.directory);
  cache.directory = folder / "cache";
  return ranks;
}

void act_as_separate_gpus(Rank& rank) {
  rank.engine.topology.placement = Placement::separate;
  rank.engine.topology.tunes_itself = true;
}

/// Prepares a bf16 all-reduce, and returns whether that took timings.
bool prepare(Rank& rank) {
  act_as_separate_gpus(rank);
  bool has_timed = false;
  prepare_within_node(rank.engine, Op::all_reduce, DType::bf16, {});
  tune_if_due(rank.engine, Op::all_reduce, DType::bf16, {}, [&](const Specialization&) {
    has_timed = true;
    return std::make_unique<Script>();
  });
  return has_timed;
}

bool picks_fastest(const Rank& rank, std::size_t bytes, DType dtype = DType::bf16) {
  const Plan chosen =
      plan_call(rank.engine, {Op::all_reduce, {}, dtype, ReduceOp::sum, rank.world()}, {bytes});
  return chosen.method->algorithm == kFastest.algorithm && chosen.threads == kFastest.threads;
}

fs::path kept_file(const TempDir& folder) {
  return fs::directory_iterator(folder / "cache/jitccl-tuning")->path();
}

TEST_SUITE_BEGIN("device");

TEST_CASE("prepare tunes once, and later runs find its rules beside the cache") {
  NEEDS_DEVICE();
  const TempDir folder;
  const auto run = [&](int world, bool times) {
    harness::run_ranks(with_own_cache(folder, world), [&](Rank& rank) {
      CHECK(prepare(rank) == times);
      CHECK_FALSE(prepare(rank));
      CHECK(picks_fastest(rank, 1));
      CHECK(picks_fastest(rank, 64 * kKiB));
      CHECK_FALSE(picks_fastest(rank, 64 * kKiB + 1));
      CHECK_FALSE(picks_fastest(rank, kBytes, DType::f32));  // That would take a compile.
      expect_right(rank, {{.count = kBytes / 2}, {.count = kBytes / 4, .dtype = DType::f32}});
    });
  };
  run(2, true);
  run(2, false);
  std::ofstream(kept_file(folder)) << "{ damaged";
  run(2, true);
  run(2, false);
}

TEST_CASE("tuning needs no compiler, and leaves a communicator that has graphs alone") {
  NEEDS_DEVICE();
  const TempDir folder;
  Setup ranks = with_own_cache(folder);
  ranks.settings.jit.cache.read_only.clear();
  harness::run_ranks(ranks, [](Rank& rank) {
    expect_right(rank, {{.count = 100}}, /*in_graph=*/true);
    CHECK_FALSE(prepare(rank));
  });
  ranks.settings.jit.may_compile = false;
  harness::run_ranks(ranks, [](Rank& rank) {
    CHECK(prepare(rank));
    CHECK_FALSE(picks_fastest(rank, kBytes));
    expect_right(rank, {{.count = kBytes / 2}});
  });
}

TEST_CASE("trials follow the calls that are under way, and leave no memory or graph behind") {
  NEEDS_DEVICE();
  const TempDir folder;
  Setup ranks = with_own_cache(folder);
  ranks.intercept = [](int /*rank*/, const std::shared_ptr<Device>& real) {
    return std::make_shared<WithAClock>(real);
  };
  harness::run_ranks(ranks, [](Rank& rank) {
    act_as_separate_gpus(rank);
    Batch batch(rank, {{.count = 1000}});
    expect_none(batch.run(1));
    const std::size_t buffers = rank.engine.buffers.own_memory().size();
    for (const Op op : {Op::all_to_all, Op::broadcast, Op::all_reduce_rmsnorm}) {
      batch.enqueue();
      tune_if_due(rank.engine, op, DType::bf16, {}, [&](const Specialization& kernel) {
        return std::make_unique<TrialStopwatch>(rank.engine, kernel, 8 * kKiB,
                                                std::chrono::milliseconds(200));
      });
      CHECK_FALSE(tuned_rules(operation(op), rank.engine.topology).empty());
    }
    CHECK(rank.engine.buffers.own_memory().size() == buffers);
    expect_none(batch.run(2));
  });
}

TEST_CASE("only separate, real GPUs with no tuning file tune themselves") {
  NEEDS_DEVICE();
  const TempDir folder;
  const auto tunes_itself = [](const TuningFile& file, bool is_separate) {
    Setup ranks = setup(2);
    ranks.settings.tuning = file;
    ranks.intercept = [=](int rank, const std::shared_ptr<Device>& real) {
      return std::make_shared<Disguised>(real, [=](DeviceInfo& info) {
        info.name = "Some GPU";
        info.target = jit::parse_target("sm90");
        info.uuid = {static_cast<char>(is_separate ? rank : 0)};
        info.links_to = nullptr;
      });
    };
    std::atomic<int> ranks_that_do = 0;
    harness::run_ranks(
        ranks, [&](Rank& rank) { ranks_that_do += rank.engine.topology.tunes_itself ? 1 : 0; });
    return ranks_that_do == 2;
  };
  std::ofstream(folder / "tuning.json") << R"({"version": 1, "profiles": [{"device": "Some GPU",
      "family": "sm90", "placement": "separate", "world": 2, "operations": {}}]})";
  CHECK(tunes_itself({}, true));
  CHECK_FALSE(tunes_itself({}, false));
  CHECK_FALSE(tunes_itself(parse_tuning_file("off", "the option"), true));
  CHECK_FALSE(tunes_itself({folder / "tuning.json"}, true));
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("hardware");

TEST_CASE("every collective is right with the rules that prepare has timed") {
  NEEDS_DEVICE();
  const TempDir folder;
  harness::run_ranks(with_own_cache(folder, 3), [](Rank& rank) {
    act_as_separate_gpus(rank);
    // The caller may be capturing a graph.
    rank.queue->capture([&] { rank.comm.prepare(Op::all_reduce, DType::bf16); });
    std::vector<Call> calls;
    for (const Op op : {Op::all_reduce, Op::all_gather, Op::reduce_scatter, Op::all_to_all,
                        Op::broadcast, Op::all_reduce_rmsnorm}) {
      rank.comm.prepare(op, DType::bf16);
      CHECK_FALSE(tuned_rules(operation(op), rank.engine.topology).empty());
      for (const std::size_t rows : {3, 48, 300}) {
        calls.push_back(
            {.op = op, .count = rows * 1024, .rows = op == Op::all_reduce_rmsnorm ? rows : 1});
      }
    }
    expect_right(rank, calls);
    expect_right(rank, calls, /*in_graph=*/true);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::test
