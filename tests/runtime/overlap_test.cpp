// The callbacks copy rows that the test has made, so that every result is known bit for bit.

#include <set>
#include <thread>

#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl::test {
namespace {

using Words = std::vector<std::uint16_t>;
constexpr DType kType = DType::bf16;
constexpr std::uint16_t kPoison = 0x7B7B;

Words data_of(int rank, std::size_t count, std::uint64_t seed) {
  Words words(count);
  for (std::size_t i = 0; i < count; ++i)
    words[i] = harness::element(seed, rank, i, kType, Data::ordinary);
  return words;
}

Words joined(int world, std::size_t count, std::uint64_t seed) {
  Words all;
  for (int rank = 0; rank < world; ++rank) {
    std::ranges::copy(data_of(rank, count, seed), std::back_inserter(all));
  }
  return all;
}

Words share_of_sum(const Rank& rank, std::size_t count, std::uint64_t seed) {
  Words sums(count / rank.world());
  std::vector<harness::Bits> terms(rank.world());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    for (int of = 0; of < rank.world(); ++of) {
      terms[of] = harness::element(seed, of, rank.index() * sums.size() + i, kType, Data::ordinary);
    }
    sums[i] = harness::reduce(terms, kType, ReduceOp::sum);
  }
  return sums;
}

/// Has `check(seed, run)` load its inputs, call `run` and compare: eagerly, and in two replays.
void eagerly_and_in_a_graph(Rank& rank, const std::function<void()>& enqueue,
                            const std::function<void(std::uint64_t, const Queue::Replay&)>& check) {
  check(1, enqueue);
  const Queue::Replay replay = rank.queue->capture(enqueue);
  check(2, replay);
  check(3, replay);
  rank.barrier();
}

void expect_scatter(Rank& rank, GemmShape shape, const OverlapOptions& options, std::size_t skew) {
  const std::size_t count = shape.m * shape.n;
  const DeviceArray product(rank, Words(count));
  const DeviceArray output(rank, Words(count / rank.world()), skew);
  std::size_t covered = 0;
  const ChunkWork gemm = [&](const Chunk& chunk) {
    covered += chunk.rows * chunk.columns;
    rank.engine.device->copy_rows({chunk.output, chunk.columns * 2,
                                   product.data() + chunk.first_row * shape.n + chunk.first_column,
                                   shape.n * 2, chunk.columns * 2, chunk.rows},
                                  chunk.stream);
  };
  const auto enqueue = [&] {
    // Twice, so that the second call's chunks must not overtake the first's sums.
    for (int call = 0; call < 2; ++call) {
      rank.comm.overlap_gemm_reduce_scatter(output.data(), shape, kType, rank.stream, gemm,
                                            options);
    }
  };
  eagerly_and_in_a_graph(rank, enqueue, [&](std::uint64_t seed, const Queue::Replay& run) {
    product.write(data_of(rank.index(), count, seed));
    output.write(Words(count / rank.world(), kPoison));
    run();
    CHECK(output.read() == share_of_sum(rank, count, seed));
  });
  CHECK(covered == 4 * count);
}

enum class Input { registered, plain, in_place };

void expect_gather(Rank& rank, GemmShape shape, Input kind, bool registers_gathered) {
  const std::size_t count = shape.m * shape.k;
  const std::size_t shard = count / rank.world();
  const DeviceArray own(rank, Words(shard), kind == Input::plain ? 1 : 0);
  const DeviceArray gathered(rank, Words(count), registers_gathered ? 0 : 1);
  const DeviceArray seen(rank, Words(count));
  const DeviceArray junk(rank, Words(shard, kPoison));
  std::uint16_t* const input =
      kind == Input::in_place ? gathered.data() + rank.index() * shard : own.data();
  const auto enqueue = [&] {
    if (input != own.data()) rank.comm.copy(input, own.data(), shard * 2, rank.stream);
    rank.comm.overlap_all_gather_gemm(
        input, gathered.data(), shape, kType, rank.stream, [&](const Chunk& chunk) {
          CHECK(chunk.columns == shape.n);
          rank.comm.copy(seen.data() + chunk.first_row * shape.k, chunk.input,
                         chunk.rows * shape.k * 2, chunk.stream);
        });
    rank.comm.copy(own.data(), junk.data(), shard * 2, rank.stream);
  };
  eagerly_and_in_a_graph(rank, enqueue, [&](std::uint64_t seed, const Queue::Replay& run) {
    own.write(data_of(rank.index(), shard, seed));
    gathered.write(Words(count, kPoison));
    run();
    CHECK(seen.read() == joined(rank.world(), shard, seed));
    CHECK(gathered.read() == joined(rank.world(), shard, seed));
  });
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("an overlapped GEMM and reduce-scatter gives the bits of the plain collective") {
  NEEDS_DEVICE();
  for (const int world : {1, 2, 3, 4}) {
    harness::run_ranks(setup(world), [&](Rank& rank) {
      const std::size_t m = std::size_t{3} * world;
      expect_scatter(rank, {m, 72, 1}, {.schedule = Schedule::ring}, world % 2);
      expect_scatter(rank, {m, 72, 1},
                     {.schedule = Schedule::pipeline, .chunks = 4, .multiprocessors = 1},
                     world % 2);
      if (world != 2) return;
      expect_scatter(rank, {m, 16, 1}, {Schedule::pipeline, 64}, 0);
      expect_scatter(rank, {m, 776, 1}, {Schedule::pipeline, 3}, 0);
      expect_scatter(rank, {0, 16, 1}, {}, 0);
    });
  }
}

TEST_CASE("an overlapped all-gather hands every rank's rows to the GEMM, from any memory") {
  NEEDS_DEVICE();
  for (const int world : {1, 2, 3, 4}) {
    harness::run_ranks(setup(world), [&](Rank& rank) {
      for (const Input kind : {Input::registered, Input::plain, Input::in_place}) {
        expect_gather(rank, {std::size_t{3} * world, 40, 37}, kind, true);
        expect_gather(rank, {std::size_t{3} * world, 40, 37}, kind, false);
      }
      expect_gather(rank, {0, 8, 8}, Input::plain, true);
    });
  }
}

TEST_CASE("on a mesh, an overlap's copies to and from all peers can run at once") {
  NEEDS_DEVICE();
  struct Spy : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
      streams.insert(stream);
      DeviceProxy::copy(to, from, bytes, stream);
    }
    std::set<Stream> streams;
  };
  constexpr int kWorld = 3;
  harness::run_ranks(with_fault<Spy>(setup(kWorld), 0), [](Rank& rank) {
    rank.engine.topology.placement = Placement::separate;
    rank.engine.topology.link = LinkKind::xgmi;
    auto* const spy = dynamic_cast<Spy*>(rank.engine.device.get());
    const auto expect_a_stream_each = [&] {
      if (spy == nullptr) return;
      for (int peer = 1; peer < kWorld; ++peer)
        CHECK(spy->streams.erase(rank.engine.link_queue(peer).stream()) == 1);
    };
    expect_scatter(rank, {6, 72, 1}, {.schedule = Schedule::ring}, 0);
    expect_a_stream_each();
    expect_gather(rank, {6, 8, 40}, Input::registered, true);
    expect_a_stream_each();
  });
}

TEST_CASE("a collective runs beside unrelated work, within its budget") {
  NEEDS_DEVICE();
  static constexpr std::size_t kCount = 3 * 4096;
  struct OneBlockOnly : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    void launch(const Launch& launch) override {
      CHECK(launch.blocks == 1);
      DeviceProxy::launch(launch);
    }
  };
  harness::run_ranks(with_fault<OneBlockOnly>(setup(3), 0), [&](Rank& rank) {
    const DeviceArray input(rank, Words(kCount));
    const DeviceArray gathered(rank, Words(3 * kCount));
    const DeviceArray sums(rank, Words(kCount / 3));
    const DeviceArray copy(rank, Words(kCount));
    const ChunkWork work = [&](const Chunk& chunk) {
      CHECK(chunk.multiprocessors == rank.engine.device->info().usable_multiprocessors - 1);
      rank.comm.copy(copy.data(), input.data(), kCount * 2, chunk.stream);
    };
    const auto enqueue = [&] {
      const OverlapOptions one{.multiprocessors = 1};
      rank.comm.overlap_all_gather(input.data(), gathered.data(), kCount, kType, rank.stream, work,
                                   one);
      rank.comm.overlap_reduce_scatter(input.data(), sums.data(), kCount, kType, rank.stream, work,
                                       one);
    };
    eagerly_and_in_a_graph(rank, enqueue, [&](std::uint64_t seed, const Queue::Replay& run) {
      input.write(data_of(rank.index(), kCount, seed));
      run();
      CHECK(gathered.read() == joined(3, kCount, seed));
      CHECK(sums.read() == share_of_sum(rank, kCount, seed));
      CHECK(copy.read() == input.read());
    });
  });
}

TEST_CASE("a callback that throws, or calls a collective, leaves the communicator usable") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [&](Rank& rank) {
    const DeviceArray output(rank, Words(16));
    const auto call = [&](const ChunkWork& gemm, const OverlapOptions& options = {}) {
      rank.comm.overlap_gemm_reduce_scatter(output.data(), {4, 8, 8}, kType, rank.stream, gemm,
                                            options);
    };
    const ChunkWork nested = [&](const Chunk& chunk) { rank.comm.barrier(chunk.stream); };
    CHECK(mentions(error_of([&] { call(nested); }), "may call only"));
    CHECK(mentions(error_of([&] { call({}); }), "callback is empty"));
    CHECK(mentions(error_of([&] { call(nested, {.chunks = 0}); }), "from 1 to 64"));
    const ChunkWork throws = [](const Chunk&) { throw std::domain_error("mine"); };
    rank.queue->capture([&] { CHECK_THROWS_AS(call(throws), std::domain_error); });
    expect_right(rank, {{.count = 100}});
  });
}

TEST_CASE("the copies of a ring that a callback has ended do not reach the next call") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [&](Rank& rank) {
    const DeviceArray product(rank, data_of(rank.index(), 32, 1));
    const DeviceArray junk(rank, Words(16, kPoison));
    const DeviceArray output(rank, Words(16));
    const auto call = [&](Schedule schedule, const ChunkWork& gemm) {
      rank.comm.overlap_gemm_reduce_scatter(output.data(), {4, 8, 8}, kType, rank.stream, gemm,
                                            {schedule});
    };
    const ChunkWork throws_at_own_rows = [&](const Chunk& chunk) {
      if (std::cmp_equal(chunk.first_row / 2, rank.index())) throw std::domain_error("mine");
      std::this_thread::sleep_for(std::chrono::milliseconds(200 * rank.index()));
      rank.comm.copy(chunk.output, junk.data(), 32, chunk.stream);
    };
    CHECK_THROWS_AS(call(Schedule::ring, throws_at_own_rows), std::domain_error);
    call(Schedule::pipeline, [&](const Chunk& chunk) {
      rank.comm.copy(chunk.output, product.data(), 64, chunk.stream);
    });
    CHECK(output.read() == share_of_sum(rank, 32, 1));
  });
}

TEST_CASE("ranks that overlap different shapes are told so") {
  NEEDS_DEVICE();
  harness::run_ranks(with_short_deadline(setup(2)), [&](Rank& rank) {
    const DeviceArray gathered(rank, Words(256));
    const DeviceArray input(rank, Words(128));
    const std::size_t k = rank.index() == 0 ? 8 : 16;
    rank.comm.overlap_all_gather_gemm(input.data(), gathered.data(), {4, 8, k}, kType, rank.stream,
                                      [](const Chunk&) {});
    const Error error = error_of([&] { rank.comm.synchronize(rank.stream); });
    CHECK(error.code() == ErrorCode::mismatch);
    CHECK(error.rank() == 1 - rank.index());
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
