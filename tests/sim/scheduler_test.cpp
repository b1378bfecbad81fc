// The simulator's schedules, its waves and barriers, and what it says when nothing can run.

#include <algorithm>

#include "runtime/device/backend.hpp"
#include "tests/sim/rig.hpp"
#include "tools/harness/batch.hpp"

namespace jitccl::test {
namespace {

constexpr std::string_view kSource = R"(KERNEL(deadlock) {
  if (thread_index() == 0) while (load_acquire(args.words + 1 - args.device) == 0) pause();
  block_sync();
  store_relaxed(args.words + args.device, 1);
}

KERNEL(split_barrier) {
  if (thread_index() == 0) block_sync();
  else block_sync();
}

KERNEL(lonely_shuffle) { if (thread_index() != 5) shuffle_xor(0, 1); }

// Each block logs its number 100 times, with so much work between that it takes many turns.
KERNEL(race) {
  for (int step = 0; step < 100; ++step) {
    for (u64 i = 0; i < args.option; ++i) load(args.words);
    store(args.words + 1 + local_fetch_add(args.words, 1), args.device * 2 + block_index());
  }
}

KERNEL(wave_sum) {
  float sum = thread_index();
  for (u32 mask = 1; mask < kWaveSize; mask *= 2) sum += shuffle_xor(sum, mask);
  store(args.words + thread_index(), static_cast<u64>(sum));
}

KERNEL(vote) { store(args.words + thread_index(), u64{block_all(thread_index() != args.option)}); }

KERNEL(crowd) {
  if (thread_index() == 0) {
    local_fetch_add(args.words, 1);
    while (load_relaxed(args.words) != block_count()) pause();
  }
  block_sync();
}
)";

/// The blocks of two devices, numbered 0 to 3, in the order of their steps.
std::vector<u64> schedule(Rig& rig, u64 work = 100) {
  const std::vector<u64> words = rig.run("race", work, {.blocks = 2});
  return {words.begin() + 1, words.begin() + 401};
}

}  // namespace

TEST_SUITE_BEGIN("model");

TEST_CASE("a seed gives one schedule, and another seed gives another") {
  const auto schedules = [](u64 seed) {
    Rig rig(kSource, seed);
    std::vector<std::vector<u64>> all(5);
    std::ranges::generate(all, [&] { return schedule(rig); });
    return all;
  };
  const auto first = schedules(7);
  CHECK(schedules(7) == first);
  CHECK(schedules(8) != first);
  CHECK(first[0] != first[1]);
}

TEST_CASE("a seed replays a wrong result of ranks on threads of their own") {
  const auto mistakes = [](u64 seed) {
    harness::Setup setup{3, settings_for({.workspace_bytes = 4 * kMiB})};
    setup.settings.device = "sim:sm80";
    setup.settings.sim_seed = seed;
    setup.settings.jit.templates.at("arch/sim.cuh") += "#define fence_release()\n";
    std::vector<std::string> texts(setup.world);
    harness::run_ranks(setup, [&](harness::Rank& rank) {
      harness::Batch batch(rank, {{.count = 9000, .algorithm = Algorithm::two_stage}});
      for (const auto& mistake : batch.run(1)) texts[rank.index()] += mistake.text;
    });
    return texts;
  };
  const auto first = mistakes(7);
  CHECK_FALSE(std::ranges::max(first).empty());
  CHECK(mistakes(7) == first);
  CHECK(mistakes(8) != first);
}

TEST_CASE("blocks interleave, and any block or device may be starved while the others run") {
  Rig rig(kSource);
  // What has been held back for half of another's work, as a mask of blocks.
  std::set<u64> starved;
  bool interleaved = false;
  for (int run = 0; run < 40; ++run) {
    std::vector<u64> steps = schedule(rig, 2000);
    for (std::size_t start = 0; start + 100 <= steps.size(); ++start) {
      u64 running = 0;
      u64 unfinished = 0;
      for (std::size_t i = start; i < steps.size(); ++i) {
        (i < start + 100 ? running : unfinished) |= 1U << steps[i];
      }
      if ((running | unfinished) == 0b1111) starved.insert(running ^ 0b1111);
    }
    interleaved = interleaved || std::ranges::unique(steps).size() < 400 - 8;
  }
  CHECK(interleaved);
  for (const u64 victim : {0b0001, 0b0010, 0b0100, 0b1000, 0b0011, 0b1100}) {
    CAPTURE(victim);
    CHECK(starved.contains(victim));
  }
}

TEST_CASE("a deadlock is reported with its seed, and who waits for what") {
  const Error error = Rig(kSource, 42).failure("deadlock", 0, {.threads = 4});
  INFO(error.what());
  CHECK(error.code() == ErrorCode::timeout);
  CHECK(mentions(error, "JITCCL_SIM_SEED=42: deadlock"));
  CHECK(mentions(error,
                 "device 0, deadlock, block 0: thread 0 waits for a store to offset 8 of a buffer "
                 "of the call (4096 bytes) at rig.cuh:2"));
  CHECK(mentions(error, "device 1, deadlock, block 0: thread 0 waits for a store to offset 0 "));
  CHECK(mentions(error, "thread 1 (and 2 more) waits at the block barrier at rig.cuh:3"));
}

TEST_CASE("a split barrier, a shuffle that a lane misses and too large a grid are deadlocks") {
  const Error split = Rig(kSource).failure("split_barrier", 0, {.threads = 2});
  CHECK(mentions(split, "thread 0 waits at the block barrier at rig.cuh:8"));
  CHECK(mentions(split, "thread 1 waits at the block barrier at rig.cuh:9"));
  CHECK(mentions(Rig(kSource).failure("lonely_shuffle", 0, {.threads = 32}),
                 "(and 30 more) waits for the rest of the wave"));
  CHECK(Rig(kSource).run("crowd", 0, {.devices = 1, .blocks = 6, .threads = 1024})[0] == 6);
  CHECK(mentions(Rig(kSource).failure("crowd", 0, {.devices = 1, .blocks = 8, .threads = 1024}),
                 "2 blocks wait for room"));
}

TEST_CASE("shuffles span a wave of the family's width") {
  for (const jit::Family family : jit::kFamilies) {
    const u64 width = family == jit::Family::gfx942 || family == jit::Family::gfx950 ? 64 : 32;
    const auto sums = Rig(kSource, 1, family).run("wave_sum", 0, {.devices = 1, .threads = 128});
    for (u64 thread = 0; thread < 128; ++thread) {
      CHECK(sums[thread] == thread / width * width * width + width * (width - 1) / 2);
    }
  }
}

TEST_CASE("a block's vote reaches all its threads") {
  Rig rig(kSource);
  const Rig::Shape shape{.devices = 1, .threads = 512};
  CHECK(rig.run("vote", 512, shape) == std::vector<u64>(512, 1));
  CHECK(rig.run("vote", 300, shape) == std::vector<u64>(512, 0));
}

TEST_CASE("the simulator is chosen by name, and never by auto") {
  Settings settings = read_settings();
  settings.cuda_driver = settings.hip_runtime = "/nonexistent";
  for (const char* device : {"auto", "auto:sm90"}) {
    CHECK_THROWS_WITH_AS(choose_backend(device, settings),
                         doctest::Contains("choose the simulator by name"), Error);
  }
  CHECK_THROWS_WITH_AS(choose_backend("sim", settings), doctest::Contains("needs a family"), Error);
  const BackendChoice choice = choose_backend("sim:gfx942", settings);
  CHECK(choice.backend->open({choice.family})->info().target.name() == "sim:gfx942");
}

TEST_SUITE_END();

}  // namespace jitccl::test
