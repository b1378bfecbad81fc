// All-gather, reduce-scatter, all-to-all, broadcast and barrier, and all operations mixed.

#include <atomic>
#include <numeric>
#include <random>
#include <thread>

#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"

namespace jitccl::test {
namespace {

constexpr std::array kSplitting{Op::all_gather, Op::reduce_scatter, Op::all_to_all};
constexpr std::array kMoving{Op::all_gather, Op::all_to_all, Op::broadcast, Op::send_recv};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("every operation works with 1, 2, 3 and 8 ranks, eagerly and in graphs") {
  NEEDS_DEVICE();
  for (const int world : {1, 2, 3, 8}) {
    Setup ranks = setup(world);
    ranks.settings.transport = world % 2 == 0 ? Transport::ipc : Transport::vmm;
    harness::run_ranks(ranks, [&](Rank& rank) {
      Batch batch(rank, one_of_each(world));
      expect_none(batch.run(1));
      expect_none(batch.run(2, /*in_graph=*/true));
    });
  }
}

TEST_CASE("any dimension can be joined or split, whatever the rows' length and alignment") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Op op : kSplitting) {
    for (const auto& [rows, columns] : {std::pair<std::size_t, std::size_t>(1, 0),
                                        {1, 1},
                                        {1, 1345},
                                        {65, 1},
                                        {7, 13},
                                        {5, 72}}) {
      const Call call{
          .op = op, .count = rows * columns * 3, .in_place = columns % 2 == 1, .rows = rows};
      append(calls, every_way(call));
    }
    append(calls, every_way({.op = op, .count = 3 * 1024, .in_place = true}));
    append(calls, every_way({.op = op, .count = 4 * 3 * 64, .offset = 1, .rows = 4}));
  }
  expect_right(setup(3), calls);
}

TEST_CASE("data that is only moved keeps every bit, in any dtype") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Op op : kMoving) {
    int peer = 0;
    for (const DType dtype : {DType::f8_e4m3, DType::bf16, DType::f32, DType::f64}) {
      append(
          calls,
          every_way(
              {.op = op, .count = 3 * 528, .dtype = dtype, .data = Data::awkward, .peer = peer++}));
    }
    append(calls, every_way({.op = op,
                             .count = 3 * 77,
                             .dtype = DType::u8,
                             .in_place = true,
                             .offset = 3,
                             .data = Data::awkward}));
  }
  expect_right(setup(3), calls);
}

TEST_CASE("reduce-scatter takes the other dtypes and reductions") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const auto& [dtype, reduce] : {std::pair(DType::i32, ReduceOp::avg),
                                      {DType::f32, ReduceOp::min},
                                      {DType::f16, ReduceOp::avg}}) {
    append(calls, every_way({.op = Op::reduce_scatter,
                             .count = 2 * 3 * 404,
                             .dtype = dtype,
                             .reduce = reduce,
                             .data = Data::awkward,
                             .rows = 2}));
  }
  expect_right(setup(3), calls);
}

TEST_CASE("parts larger than the workspace go in pieces, by rows and within a row") {
  NEEDS_DEVICE();
  Setup ranks = setup(3);
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  std::vector<Call> calls;
  for (const Op op :
       {Op::all_gather, Op::reduce_scatter, Op::all_to_all, Op::broadcast, Op::send_recv}) {
    for (const Algorithm algorithm : algorithms(op)) {
      for (const std::size_t rows : {2, 30}) {
        const std::size_t count = op == Op::all_gather ? 120'000 : 360'000;
        calls.push_back({.op = op, .count = count, .algorithm = algorithm, .rows = rows});
      }
    }
  }
  expect_right(ranks, calls);
}

TEST_CASE("only the root of a broadcast needs a plain input, though the output is registered") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    std::vector<std::uint32_t> words(1001);
    std::iota(words.begin(), words.end(), 7);
    const DeviceArray input(rank, words, /*skew=*/1);
    words.resize(1100);  // What lies behind the message must stay as it is.
    const Buffer output = rank.comm.allocate(words.size() * 4);
    for (const Algorithm algorithm : algorithms(Op::broadcast)) {
      rank.engine.device->fill(output.data(), 0, words.size(), rank.stream);
      rank.comm.broadcast(rank.index() == 1 ? input.data() : nullptr, output.data(), 1001,
                          DType::i32, 1, rank.stream, {.algorithm = algorithm});
      rank.comm.synchronize(rank.stream);
      std::vector<std::uint32_t> got(words.size());
      rank.comm.copy(got.data(), output.data(), output.size(), rank.stream);
      rank.comm.synchronize(rank.stream);
      CHECK(got == words);
    }
    rank.barrier();
  });
}

TEST_CASE("a barrier holds every stream until the last rank comes") {
  NEEDS_DEVICE();
  std::atomic<bool> last_has_come = false;
  harness::run_ranks(setup(3), [&](Rank& rank) {
    rank.comm.prepare(Op::barrier, DType::u8);
    if (rank.index() == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      last_has_come = true;
    }
    rank.comm.barrier(rank.stream);
    rank.comm.synchronize(rank.stream);
    CHECK(last_has_come);
  });
}

TEST_CASE("seeded random sequences of all operations give right results") {
  NEEDS_DEVICE();
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const auto any = [&](const auto& values) { return values[random() % values.size()]; };
    Setup ranks = setup(std::array{2, 3, 8}[seed % 3]);
    ranks.settings.max_blocks = 1 + static_cast<int>(random() % 12);
    std::vector<Call> calls(50);
    for (Call& call : calls) {
      const Operation& op = *any(operations(Kind::collective));
      call = {.op = op.id,
              .algorithm = any(op.algorithms).algorithm,
              .rows = 1 + random() % 2 * (random() % 6)};
      if (!op.signature.has_dtype && !op.dtypes.empty()) call.dtype = any(op.dtypes);
      const std::size_t step = harness::is_norm(op.id) || random() % 2 == 0 ? 8 : 1;
      call.count =
          call.rows * ranks.world * step * (1 + random() % (std::size_t{1} << random() % 8));
      call.buffers = static_cast<Buffers>(random() % 5);
      call.in_place = random() % 3 == 0;
      call.offset = random() % 4 == 0 ? random() % 9 : 0;
      call.data = random() % 2 == 0 ? Data::ordinary : Data::awkward;
      call.peer = static_cast<int>(random() % 8);
      call.fp8 = static_cast<harness::Fp8>(random() % 3);
    }
    expect_right(ranks, calls, /*in_graph=*/seed == 3);
  }
}

TEST_CASE("a rank that passes another operation, root or dimension is named") {
  NEEDS_DEVICE();
  const std::vector<std::vector<Call>> quarrels{
      {{.op = Op::all_gather, .count = 96}, {.op = Op::all_to_all, .count = 96}},
      {{.op = Op::all_gather, .count = 96}, {.op = Op::all_gather, .count = 96, .rows = 2}},
      {{.op = Op::all_gather, .count = 96},
       {.op = Op::all_gather, .count = 96, .dtype = DType::f16}},
      {{.op = Op::broadcast, .count = 96}, {.op = Op::broadcast, .count = 96, .peer = 2}},
      {{.op = Op::barrier}, {.count = 0}},
      {{.op = Op::all_reduce_rmsnorm, .count = 4096},
       {.op = Op::all_reduce_rmsnorm, .count = 4096, .rows = 2}},
  };
  for (const auto& calls : quarrels) {
    harness::run_ranks(setup(3), [&](Rank& rank) {
      Batch batch(rank, calls);
      expect_none(batch.run(1));
      batch.enqueue(rank.index() == 2 ? 1 : 0, rank.stream);
      const Error error = error_of([&] { rank.comm.synchronize(rank.stream); });
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
      CHECK((error.rank() == 2) == (rank.index() != 2));
    });
  }
}

TEST_CASE("bad shapes, roots and dtypes are refused with the valid values") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    const Buffer buffer = rank.comm.allocate(4096);
    char* const in = static_cast<char*>(buffer.data());
    char* const out = in + 2048;
    Communicator& comm = rank.comm;
    const auto refused = [](std::string_view text, const std::function<void()>& call) {
      const Error error = error_of(call);
      CHECK(error.code() == ErrorCode::invalid_argument);
      CHECK_MESSAGE(mentions(error, text), error.what());
    };
    refused("-2 to 1",
            [&] { comm.all_gather(in, out, {2, 4}, DType::u8, rank.stream, {.dim = 2}); });
    refused("share evenly",
            [&] { comm.all_to_all(in, out, {2, 3}, DType::u8, rank.stream, {.dim = -1}); });
    refused("limit",
            [&] { comm.all_gather(in, out, {kAnySize, kAnySize}, DType::u8, rank.stream); });
    refused("overlap",
            [&] { comm.all_gather(in, in, {2, 4}, DType::u8, rank.stream, {.dim = 1}); });
    refused("f32, f16, bf16, i32",
            [&] { comm.reduce_scatter(in, out, 8, DType::f8_e4m3, rank.stream); });
    refused("0 to 1", [&] { comm.broadcast(in, out, 8, DType::u8, 2, rank.stream); });
    refused("write, push", [&] {
      comm.all_gather(in, out, 8, DType::u8, rank.stream, {.algorithm = Algorithm::two_stage});
    });
    expect_right(rank, {{.op = Op::all_gather, .count = 100}});
  });
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("hardware");

TEST_CASE("the other operations work at real sizes with 4 to 8 ranks") {
  NEEDS_DEVICE();
  for (const int world : {4, 5, 6, 7, 8}) {
    std::vector<Call> calls = one_of_each(world);
    for (const Buffers buffers : {Buffers::plain, Buffers::registered}) {
      calls.push_back({.op = Op::all_gather, .count = 65 * 7168, .buffers = buffers});
      calls.push_back({.op = Op::all_gather, .count = 65 * 32320, .buffers = buffers, .rows = 65});
      for (const Op op : {Op::reduce_scatter, Op::all_to_all, Op::broadcast, Op::send_recv}) {
        calls.push_back({.op = op, .count = std::size_t{1680} * 8192, .buffers = buffers});
      }
    }
    expect_right({world, settings_for({})}, calls);
  }
}

TEST_CASE("a gathered tensor may pass 4 GiB") {
  NEEDS_DEVICE();
  expect_right({2, settings_for({})}, {{.op = Op::all_gather,
                                        .count = 3 * (std::size_t{360} << 20),
                                        .buffers = Buffers::registered_output,
                                        .rows = 3}});
}

TEST_SUITE_END();

}  // namespace jitccl::test
