// Ranks that are absent, disagree, or cannot reach each other.

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

Error failure_of_call(Rank& rank, Batch& batch, std::size_t call) {
  return error_of([&] {
    batch.enqueue(call, rank.stream);
    rank.comm.synchronize(rank.stream);
  });
}

class WithoutIpc : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  ExportedMemory export_memory(void* data, std::size_t bytes) override {
    ExportedMemory exported = DeviceProxy::export_memory(data, bytes);
    if (exported.handle.transport == Transport::ipc) throw Error(ErrorCode::device, "no IPC here");
    return exported;
  }
};

/// Maps a peer's memory, as far as the caller can tell, but its writes go elsewhere.
class DroppingWrites : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  Memory import_memory(const MemoryHandle& handle, int /*fd*/) override {
    return allocate(handle.allocation_bytes, Transport::vmm, MemoryUse::data);
  }
};

/// Is a GPU of its own. The driver's copies reach its peers, but perhaps its kernels do not.
class BehindALink : public Disguised {
 public:
  enum Fault { none, drops_stores, spoils_loads };

  BehindALink(const std::shared_ptr<Device>& real, int rank, Fault fault)
      : Disguised(real,
                  [=](DeviceInfo& info) {
                    info.uuid = {static_cast<char>(rank)};
                    info.links_to = [](auto peers) {
                      return std::vector(peers.size(), LinkKind::pcie_switch);
                    };
                  }),
        fault_(fault) {}

  /// Set-up launches nothing but its probe. That stores to each rank, and then loads from each.
  void launch(const Launch& probe) override {
    CopyWordsArgs args{};
    REQUIRE(probe.args.size() == sizeof args);
    std::memcpy(&args, probe.args.data(), sizeof args);
    const int world = probe.threads / 2;
    if (fault_ == drops_stores) args.to[0] = const_cast<u64*>(args.from[0]);
    if (fault_ == spoils_loads) args.from[world] = args.to[world];
    Launch changed = probe;
    changed.args = std::as_bytes(std::span(&args, 1));
    Disguised::launch(changed);
  }

 private:
  Fault fault_;
};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("a rank that never calls is named, under every algorithm, and the device lives on") {
  NEEDS_DEVICE();
  Setup ranks = partitioned(with_short_deadline(setup(3)));
  ranks.settings.workspace_bytes = 16 * kMiB;  // So that each call is one launch, on any grid.
  for (const Algorithm algorithm : algorithms()) {
    harness::run_ranks(ranks, [&](Rank& rank) {
      Batch batch(rank, {{.count = 20'000, .algorithm = algorithm}});
      expect_none(batch.run(1));
      if (rank.index() != 1) {
        // Only the first of these waits out the deadline.
        for (int queued = 0; queued < 20; ++queued) batch.enqueue(0, rank.stream);
        expect_none(batch.verify_poison());
      }
      rank.barrier();
      // The absent rank learns of it too, when it comes.
      const Error error = failure_of_call(rank, batch, 0);
      CHECK(error.code() == ErrorCode::timeout);
      CHECK(error.rank() == 1);
      CHECK_MESSAGE(mentions(error, "waited 1 s for rank 1 (call 2)"), std::string(error.what()));
      expect_none(batch.verify_poison());
      CHECK(error_of([&] { rank.comm.allocate(16); }).rank() == 1);
    });
  }
  expect_right(setup(3), {{.count = 100}});
}

TEST_CASE("a rank that passes another count, dtype, reduction, algorithm or buffer is named") {
  NEEDS_DEVICE();
  const Call pushed{.count = 4096, .algorithm = Algorithm::push};
  const Call pulled{
      .count = 40'000, .algorithm = Algorithm::two_stage, .buffers = Buffers::registered};
  const std::vector<std::vector<Call>> quarrels{
      {pushed, {.count = 4097, .algorithm = Algorithm::push}},
      {pushed, {.count = 0, .algorithm = Algorithm::push}},
      {pushed, {.count = 4096, .dtype = DType::f16, .algorithm = Algorithm::push}},
      {pushed, pulled},
      {pulled, pushed},
      {pulled, pulled},
      {pulled, {.count = 40'000, .algorithm = Algorithm::two_stage}},
      {{.count = 64, .dtype = DType::i32, .algorithm = Algorithm::push_two_stage},
       {.count = 64,
        .dtype = DType::i32,
        .reduce = ReduceOp::max,
        .algorithm = Algorithm::push_two_stage}},
  };
  for (const auto& calls : quarrels) {
    harness::run_ranks(setup(3), [&](Rank& rank) {
      Batch batch(rank, calls);
      expect_none(batch.run(1));
      const Error error = failure_of_call(rank, batch, rank.index() == 2 ? 1 : 0);
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
      CHECK((error.rank() == 2) == (rank.index() != 2));
    });
  }
}

TEST_CASE("a call that one rank had refused does not pair its next call with the others' first") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    Batch batch(rank, {{.count = 4096}});
    expect_none(batch.run(1));
    if (rank.index() == 2) {
      CHECK_THROWS(rank.comm.all_reduce(nullptr, nullptr, 4096, DType::bf16, rank.stream));
    }
    CHECK(failure_of_call(rank, batch, 0).code() == ErrorCode::mismatch);
  });
}

TEST_CASE("ranks that want different kernels at first use are told which") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    const DType dtype = rank.index() == 1 ? DType::f32 : DType::bf16;
    const Error error =
        error_of([&] { rank.comm.all_reduce(nullptr, nullptr, 0, dtype, rank.stream); });
    CHECK(error.code() == ErrorCode::mismatch);
    CHECK((error.rank() == 1) == (rank.index() != 1));
    CHECK((mentions(error, "_f32_") && mentions(error, "_bf16_")));
    CHECK_THROWS_AS(rank.comm.check(), Error);
  });
}

TEST_CASE("a rank that is absent at first use is named") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    if (rank.index() == 2) return;
    CHECK(error_of([&] { rank.comm.prepare(Op::all_reduce, DType::bf16); }).rank() == 2);
  });
}

TEST_CASE("when a transport fails on one rank, all fall back together") {
  NEEDS_DEVICE();
  Setup ranks = with_fault<WithoutIpc>(setup(3), 1);
  harness::run_ranks(ranks, [](Rank& rank) {
    CHECK(rank.comm.transport() == Transport::vmm);
    expect_right(rank, {{.count = 999, .algorithm = Algorithm::two_stage}});
  });
  ranks.settings.transport = Transport::ipc;
  CHECK(mentions(error_of([&] { harness::run_ranks(ranks, [](Rank&) {}); }), "no IPC here"));
}

TEST_CASE("dropped writes fail the set-up, which names the pair") {
  NEEDS_DEVICE();
  Setup ranks = with_fault<DroppingWrites>(setup(3), 2);
  ranks.settings.transport = Transport::vmm;
  const Error error = error_of([&] { harness::run_ranks(ranks, [](Rank&) {}); });
  CHECK_MESSAGE(mentions(error, "rank 2 writes to rank 0 does not arrive"), error.what());
}

TEST_CASE("between GPUs, set-up proves that kernels can store to each peer and load from it") {
  NEEDS_DEVICE();
  const auto set_up = [](BehindALink::Fault fault) {
    Setup ranks = setup(3);
    ranks.settings.transport = Transport::vmm;
    ranks.intercept = [=](int rank, const std::shared_ptr<Device>& real) {
      return std::make_shared<BehindALink>(real, rank, rank == 2 ? fault : BehindALink::none);
    };
    harness::run_ranks(ranks, [](Rank&) {});
  };
  set_up(BehindALink::none);
  CHECK(mentions(error_of([&] { set_up(BehindALink::drops_stores); }), "rank 2 writes to rank 0"));
  CHECK(mentions(error_of([&] { set_up(BehindALink::spoils_loads); }), "rank 2 reads from rank 0"));
}

TEST_CASE("ranks with different workspaces, or no device, fail together") {
  NEEDS_DEVICE();
  const std::string group = Communicator::unique_group();
  harness::run_threads(2, [&](int rank) {
    const Error sizes = error_of(
        [&] { Communicator::join(group, rank, 2, {.workspace_bytes = (rank + 2) * kMiB}); });
    CHECK(mentions(sizes, "same workspace size"));
    const Error device =
        error_of([&] { Communicator::join(group, rank, 2, {.device_index = rank * 999}); });
    CHECK(mentions(device, "no device 999"));
  });
}

TEST_CASE("bad arguments are refused, and the communicator goes on") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    const Buffer buffer = rank.comm.allocate(1024);
    char* const data = static_cast<char*>(buffer.data());
    const auto refusal = [&](void* in, void* out, std::size_t count, DType dtype = DType::f32,
                             ReduceOptions options = {}) {
      const Error error =
          error_of([&] { rank.comm.all_reduce(in, out, count, dtype, rank.stream, options); });
      CHECK(error.code() == ErrorCode::invalid_argument);
      return error;
    };
    CHECK(mentions(refusal(nullptr, data, 1), "input is a null pointer"));
    CHECK(mentions(refusal(data, data + 514, 1), "not aligned"));
    CHECK(mentions(refusal(data, data + 16, 8), "overlap"));
    CHECK(mentions(refusal(data, data, ~std::size_t{0}), "limit"));
    // NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange)
    CHECK(mentions(refusal(data, data, 1, static_cast<DType>(77)), "77 is no dtype"));
    CHECK(mentions(refusal(data, data, 1, DType::f32, {static_cast<ReduceOp>(9)}), "no reduction"));
    // NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange)
    CHECK_THROWS_AS(rank.comm.allocate(~std::size_t{0}), Error);
    expect_right(rank, {{.count = 100}});
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
