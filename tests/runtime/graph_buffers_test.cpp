// Captured calls share their plain buffers, and large eager ones are one launch.

#include <cstring>
#include <thread>

#include "templates/gemm_abi.cuh"
#include "templates/moe_abi.cuh"
#include "tests/runtime/gemm_test.hpp"
#include "tests/runtime/workers.hpp"

namespace jitccl::test {
namespace {

constexpr std::size_t kCount = 4096;
constexpr std::size_t kBytes = kCount * sizeof(int);
const ReduceOptions kTwoStage{.algorithm = Algorithm::two_stage};

/// Notes what a rank asks of its device.
class Watched : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;

  void launch(const Launch& launch) override {
    ++launches;
    last_args_.assign(launch.args.begin(), launch.args.end());
    DeviceProxy::launch(launch);
  }
  Memory import_memory(const MemoryHandle& handle, int fd) override {
    return noted(DeviceProxy::import_memory(handle, fd));
  }
  Memory import_side_by_side(std::span<const ExportedMemory> parts) override {
    return noted(DeviceProxy::import_side_by_side(parts));
  }
  AllocationRange allocation_of(const void* address) override {
    if (refuses) throw Error(ErrorCode::device, "this memory is of another kind");
    return DeviceProxy::allocation_of(address);
  }

  template <class Args>
  [[nodiscard]] Args args() const {
    Args copy;
    std::memcpy(&copy, last_args_.data(), sizeof copy);
    return copy;
  }
  [[nodiscard]] bool was_staged() const {
    const auto last = args<CollectiveArgs>();
    return last.sources.bank_packs != 0 && last.sinks.bank_packs != 0;
  }
  [[nodiscard]] std::size_t mappings() const {
    return std::ranges::count(imported, false, &std::weak_ptr<std::byte>::expired);
  }

  int launches = 0;
  bool refuses = false;
  std::vector<std::weak_ptr<std::byte>> imported;

 private:
  Memory noted(const Memory& memory) {
    imported.push_back(memory);
    return memory;
  }

  std::vector<std::byte> last_args_;
};

Setup watched(Setup ranks) {
  ranks.intercept = [](int, const auto& real) { return std::make_shared<Watched>(real); };
  return ranks;
}
Watched& watch(Rank& rank) { return dynamic_cast<Watched&>(*rank.engine.device); }

Memory plain_memory(Rank& rank) {
  return rank.engine.device->allocate(2 * kBytes, Transport::ipc, MemoryUse::data);
}

Queue::Replay capture_sum(Rank& rank, void* input, void* output, ReduceOptions how = kTwoStage) {
  return rank.queue->capture(
      [&] { rank.comm.all_reduce(input, output, kCount, DType::i32, rank.stream, how); });
}

/// For two ranks.
void expect_sum(Rank& rank, const Queue::Replay& replay, void* input, void* output, int seed) {
  std::vector<int> values(kCount, seed + rank.index());
  rank.comm.copy(input, values.data(), kBytes, rank.stream);
  rank.comm.synchronize(rank.stream);
  rank.barrier();
  replay();
  rank.comm.synchronize(rank.stream);
  rank.comm.copy(values.data(), output, kBytes, rank.stream);
  rank.comm.synchronize(rank.stream);
  CHECK(values == std::vector(kCount, 2 * seed + 1));
  rank.barrier();
}

bool comes_true(const std::function<bool()>& condition) {
  for (const Deadline deadline(std::chrono::seconds(20)); !condition();) {
    if (deadline.passed()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace

TEST_SUITE("worker" * doctest::skip()) {
  TEST_CASE("mappings of graphs") {
    NEEDS_DEVICE();
    const auto job = bootstrap::from_launcher(environment_variable);
    Rank rank = join_process(job.group, job.rank, watched(setup(2)));
    Watched& device = watch(rank);
    device.imported.clear();
    // The simulator holds on to a stream's last work.
    const auto drop = [&](Queue::Replay& replay) {
      replay = {};
      rank.comm.barrier(rank.stream);
      rank.comm.synchronize(rank.stream);
    };

    // Memory that is freed and allocated again often has the same address.
    for (int round = 0; round < 3; ++round) {
      Memory memory = plain_memory(rank);
      std::byte* const data = memory.get() + std::ptrdiff_t{48} * rank.index();
      Queue::Replay first = capture_sum(rank, data, data);
      Queue::Replay second = capture_sum(rank, data + 64, data + 64);
      CHECK_FALSE(device.was_staged());
      CHECK(std::ssize(device.imported) == round + 1);
      expect_sum(rank, first, data, data, round);
      drop(first);
      rank.comm.reclaim();
      CHECK(device.mappings() == 1);
      expect_sum(rank, second, data + 64, data + 64, 10 + round);
      drop(second);
      if (round != 0) memory.reset();
      CHECK(comes_true([&] {
        if (round == 0) rank.engine.graph_buffers.reclaim();
        return device.mappings() == 0;
      }));
      rank.barrier();
    }

    const Memory memory = plain_memory(rank);
    const Queue::Replay outliving = capture_sum(rank, memory.get(), memory.get());
    CHECK(device.mappings() == 1);
    rank.engine.close(/*collects=*/false);
    CHECK(device.mappings() == 0);
  }
}

TEST_SUITE_BEGIN("device");

TEST_CASE("a graph's mappings are made once, and last as long as some graph uses them") {
  NEEDS_DEVICE();
  CHECK(run_workers(2, "mappings of graphs") == std::vector(2, 0));
}

TEST_CASE("captured collectives and the norm copy no plain buffer") {
  NEEDS_DEVICE();
  using enum Algorithm;
  harness::run_ranks(watched(setup(3)), [](Rank& rank) {
    for (const auto& [op, algorithm] : {std::pair(Op::all_reduce, two_stage),
                                        {Op::all_reduce, pull_two_stage},
                                        {Op::all_gather, Algorithm::write},
                                        {Op::reduce_scatter, one_stage},
                                        {Op::all_to_all, Algorithm::write},
                                        {Op::broadcast, two_stage},
                                        {Op::all_reduce_rmsnorm, pull_two_stage}}) {
      for (const bool in_graph : {false, true}) {
        expect_right(rank, {{.op = op, .count = 3 * 520, .algorithm = algorithm}}, in_graph);
        CHECK_MESSAGE(watch(rank).was_staged() != in_graph, operation(op).name);
      }
    }
  });
}

TEST_CASE("ranks agree on a captured call where only one is in place, or cannot share") {
  NEEDS_DEVICE();
  harness::run_ranks(watched(setup(2)), [](Rank& rank) {
    const Memory memory = plain_memory(rank);
    std::byte* const input = memory.get();
    std::byte* const output = input + rank.index() * kBytes;
    expect_sum(rank, capture_sum(rank, input, output, {.algorithm = Algorithm::one_stage}), input,
               output, 1);
    CHECK(watch(rank).was_staged());

    std::byte* const skewed = input + rank.index() * sizeof(int);
    expect_sum(rank, capture_sum(rank, skewed, skewed), skewed, skewed, 2);
    CHECK(watch(rank).was_staged());

    for (const bool refuses : {true, false}) {
      watch(rank).refuses = refuses && rank.index() == 1;
      expect_sum(rank, capture_sum(rank, input, output), input, output, 3);
      CHECK(watch(rank).was_staged() == refuses);
    }
  });
}

TEST_CASE("a captured dispatch writes its peers' plain outputs, and a combine reads their inputs") {
  NEEDS_DEVICE();
  harness::run_ranks(watched(setup(3)), [](Rank& rank) {
    for (const auto& [op, algorithm] :
         {std::pair(Op::moe_dispatch, Algorithm::write), {Op::moe_combine, Algorithm::one_stage}}) {
      const Call call{.op = op,
                      .count = std::size_t{5} * 1064,
                      .algorithm = algorithm,
                      .rows = 5,
                      .moe = {.top_k = 2, .is_ragged = true, .has_scales = true}};
      for (const bool in_graph : {false, true}) {
        expect_right(rank, {call}, in_graph);
        CHECK((watch(rank).args<TileArgs>().data.bank_packs == 0) == in_graph);
      }
    }
  });
}

TEST_CASE("ranks may capture one after the other") {
  NEEDS_DEVICE();
  Setup ranks = watched(setup(2));
  ranks.settings.timeout = std::chrono::seconds(2);
  harness::run_ranks(ranks, [](Rank& rank) {
    const Memory memory = plain_memory(rank);
    rank.comm.prepare(Op::all_reduce, DType::i32, kTwoStage);
    if (rank.index() == 1) rank.barrier();
    const Queue::Replay replay = capture_sum(rank, memory.get(), memory.get());
    if (rank.index() == 0) rank.barrier();
    CHECK(watch(rank).was_staged());
    expect_sum(rank, replay, memory.get(), memory.get(), 1);
  });
}

TEST_CASE("a large call on plain memory is one launch, though it is many times the workspace") {
  NEEDS_DEVICE();
  Setup ranks = partitioned(watched(setup(3)));
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  harness::run_ranks(ranks, [](Rank& rank) {
    for (const Operation* op : operations(Kind::collective)) {
      if (op->id == Op::barrier) continue;
      Batch batch(rank,
                  {{.op = op->id,
                    .count = std::size_t{3} * 1000 * (op->id == Op::all_gather ? 64 : 96),
                    .dtype = DType::f32,
                    .algorithm = plan(*op, rank.engine.topology, {64 * kMiB}).method->algorithm,
                    .in_place = op->id == Op::all_to_all,
                    .rows = harness::takes_tokens(op->id) ? 96U : 1U,
                    .moe = {.top_k = 2}}});
      const int before = watch(rank).launches;
      expect_none(batch.run(1));
      CHECK_MESSAGE(watch(rank).launches == before + 1, op->name);
    }
  });
}

TEST_SUITE_END();

TEST_CASE("captured fused GEMMs write straight into their peers' plain tensors" *
          doctest::test_suite("gemm")) {
  NEEDS_DEVICE();
  harness::run_ranks(watched(setup(2)), [](Rank& rank) {
    for (const bool in_graph : {false, true}) {
      expect_right(rank, {gemm_call(Op::gemm_all_reduce, {6, 72, 24})}, in_graph);
      CHECK((watch(rank).args<GemmArgs>().staged_output == nullptr) == in_graph);
    }
  });
}

}  // namespace jitccl::test
