// Results of all-reduce. Every one is compared bit for bit with one reference, so all algorithms,
// sizes, ranks and families are shown to give the same bits as each other.

#include <random>

#include "runtime/dispatch/registry.hpp"
#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("device");

TEST_CASE("1 to 8 ranks work over both transports, eagerly and in graphs") {
  NEEDS_DEVICE();
  for (int world = 1; world <= kMaxRanks; ++world) {
    for (const Transport transport : {Transport::ipc, Transport::vmm}) {
      Setup ranks = setup(world);
      ranks.settings.transport = transport;
      harness::run_ranks(ranks, [&](Rank& rank) {
        CHECK(rank.comm.transport() == transport);
        Batch batch(rank, every_way({.count = 10007}));
        expect_none(batch.run(1));
        expect_none(batch.run(2, /*in_graph=*/true));
      });
    }
  }
}

TEST_CASE(
    "every usual dtype and reduction handles zeros, subnormals, infinities, NaNs and poison") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  const Operation& op = operation(Op::all_reduce);
  std::size_t turn = 0;
  for (const DType dtype : kUsualDTypes) {
    for (const ReduceOp reduce : kUsualReductions) {
      const Algorithm algorithm = op.algorithms[turn++ % op.algorithms.size()].algorithm;
      for (const Data data : {Data::ordinary, Data::awkward}) {
        calls.push_back({.count = 4099,
                         .dtype = dtype,
                         .reduce = reduce,
                         .algorithm = algorithm,
                         .data = data});
      }
    }
    // These two send the data through slots in which some of its words mean "empty".
    for (const Algorithm algorithm : {Algorithm::push, Algorithm::push_two_stage}) {
      calls.push_back(
          {.count = 4099, .dtype = dtype, .algorithm = algorithm, .data = Data::awkward});
    }
  }
  calls.push_back({.count = 4099,
                   .dtype = DType::i32,
                   .reduce = ReduceOp::max,
                   .algorithm = Algorithm::push_two_stage,
                   .data = Data::awkward});
  expect_right(setup(3), calls);
}

TEST_CASE("odd counts and unaligned pointers work, in place or not, and spare the guard bytes") {
  NEEDS_DEVICE();
  for (const auto& [world, dtype] : {std::pair(8, DType::bf16), {3, DType::i32}}) {
    std::vector<Call> calls;
    for (const std::size_t count : {0, 1, 2, 7, 8, 9, 65, 4099}) {
      append(calls, every_way({.count = count, .dtype = dtype, .in_place = count % 3 == 0}));
    }
    for (const bool in_place : {false, true}) {
      append(calls, every_way({.count = 1021, .dtype = dtype, .in_place = in_place, .offset = 1}));
    }
    expect_right(setup(world), calls);
  }
}

TEST_CASE("a message larger than the workspace goes through it in pieces") {
  NEEDS_DEVICE();
  Setup ranks = setup(3);
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  std::vector<Call> calls;
  for (const Algorithm algorithm : algorithms()) {
    calls.push_back(
        {.count = 600'011, .algorithm = algorithm, .in_place = algorithm == Algorithm::write});
  }
  expect_right(ranks, calls);
}

TEST_CASE("plain, VMM-backed and half-registered buffers work, eagerly and in a graph") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Algorithm algorithm : algorithms()) {
    for (const Buffers buffers :
         {Buffers::plain_vmm, Buffers::registered_input, Buffers::registered_output}) {
      calls.push_back({.count = 5003, .algorithm = algorithm, .buffers = buffers});
    }
  }
  expect_right(setup(4), calls);
  expect_right(setup(4), calls, /*in_graph=*/true);
}

TEST_CASE("large and small messages alternate across algorithms and grids") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Call& large : every_way({.count = 70'001})) {
    for (const Algorithm algorithm : {Algorithm::push, Algorithm::two_stage}) {
      calls.push_back(large);
      calls.push_back({.count = 24, .algorithm = algorithm});
    }
  }
  expect_right(setup(4), calls);
}

TEST_CASE("tickets cover every tile once, call after call, whichever rank has the last") {
  NEEDS_DEVICE();
  for (const int world : {2, 3, 8}) {
    std::vector<Call> calls;
    for (const std::size_t more : {0, 8, 2051, 4096, 6152}) {
      calls.push_back({.count = kTicketBytes / size_of(DType::bf16) + more,
                       .buffers = Buffers::registered,
                       .in_place = more != 8});
    }
    harness::run_ranks(setup(world), [&](Rank& rank) {
      use_tickets(rank);
      expect_right(rank, calls);
      expect_right(rank, calls, /*in_graph=*/true);
    });
  }
}

TEST_CASE("tickets are drawn for a long message in registered memory, and for no other") {
  NEEDS_DEVICE();
  const std::size_t count = kTicketBytes / size_of(DType::bf16);
  for (const int world : {2, 3, 8}) {
    harness::run_ranks(setup(world), [&](Rank& rank) {
      use_tickets(rank);
      Device& device = *rank.engine.device;
      u64* const counter = &rank.engine.workspace.signals(rank.index())->tickets;
      // A ticket is the counter's low half, and the last one clears the whole.
      const auto draws = [&](const Call& call) {
        u64 word = u64{1} << 32;
        device.copy(counter, &word, sizeof word, rank.stream);
        expect_right(rank, {call});
        device.copy(&word, counter, sizeof word, rank.stream);
        rank.comm.synchronize(rank.stream);
        return word == 0;
      };
      CHECK(draws({.count = count, .buffers = Buffers::registered}));
      CHECK_FALSE(draws({.count = count / 4, .buffers = Buffers::registered}));
      CHECK_FALSE(draws({.count = count}));
    });
  }
}

TEST_CASE("64 calls back to back each see their own data") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(4), [](Rank& rank) {
    for (const Algorithm algorithm : algorithms()) {
      expect_right(rank, std::vector(64, Call{.count = 1500, .algorithm = algorithm}));
    }
  });
}

TEST_CASE("seeded random sequences of calls give right results") {
  NEEDS_DEVICE();
  for (std::uint64_t seed = 1; seed <= 4; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const auto any = [&](const auto& values) { return values[random() % values.size()]; };
    const Operation& op = operation(Op::all_reduce);
    Setup ranks = setup(2 + static_cast<int>(random() % 7));
    ranks.settings.max_blocks = 1 + static_cast<int>(random() % 12);
    ranks.partition = seed % 2 == 0;
    // Few kernels, as each is compiled, but many calls.
    std::vector<Call> kinds(3);
    for (Call& kind : kinds) {
      kind.dtype = any(op.dtypes);
      kind.reduce = any(op.reductions_of(kind.dtype));
      kind.algorithm = any(op.algorithms).algorithm;
    }
    std::vector<Call> calls(40);
    for (Call& call : calls) {
      call = any(kinds);
      call.count = random() % (std::size_t{2} << random() % 16);
      call.buffers = static_cast<Buffers>(random() % 5);
      call.in_place = random() % 3 == 0;
      call.offset = random() % 4 == 0 ? random() % 9 : 0;
      call.data = random() % 2 == 0 ? Data::ordinary : Data::awkward;
    }
    expect_right(ranks, calls, /*in_graph=*/seed > 2);
  }
}

TEST_SUITE_END();

// Too large for anything but a GPU.
TEST_SUITE_BEGIN("hardware");

TEST_CASE("the shapes of real models work with the dispatcher's own choices") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const std::size_t count :
       {7168, 2 * 7168, 16 * 4096, 96 * 4096, 128 * 8192, 512 * 8192, 1024 * 7168, 4096 * 8192}) {
    calls.push_back({.count = count});
    calls.push_back({.count = count, .buffers = Buffers::registered, .in_place = count % 7 == 0});
  }
  for (const int world : {2, 6, 8}) expect_right({world, settings_for({})}, calls);
}

TEST_CASE("every family's thresholds and launch shapes work on this GPU") {
  NEEDS_DEVICE();
  for (const int world : {2, 4, 8}) {
    harness::run_ranks({world, settings_for({})}, [](Rank& rank) {
      for (const jit::Family family : jit::kFamilies) {
        const RuleTable table = operation(Op::all_reduce).rules({family});
        rank.engine.topology.tuned_rules[&operation(Op::all_reduce)] =
            std::vector<TunedRule>(table.rules.begin(), table.rules.end());
        std::vector<Call> calls;
        for (const Rule& rule : table.rules) {
          const std::size_t count = std::min(rule.max_bytes, 12 * kMiB) / size_of(DType::bf16);
          calls.push_back({.count = count});
          calls.push_back({.count = count, .buffers = Buffers::registered});
          calls.push_back({.count = count, .buffers = Buffers::registered, .in_place = true});
        }
        expect_right(rank, calls);
      }
    });
  }
}

TEST_CASE("more than 2^31 elements work") {
  NEEDS_DEVICE();
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 13;
  expect_right({2, settings_for({})},
               {{.count = kCount, .in_place = true},
                {.count = kCount, .buffers = Buffers::registered, .in_place = true}});
}

TEST_SUITE_END();

}  // namespace jitccl::test
