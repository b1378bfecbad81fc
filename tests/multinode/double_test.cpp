// Several nodes on the simulator, as threads, with a double of the network.

#include <latch>
#include <ranges>
#include <regex>
#include <thread>

#include "runtime/device/backend.hpp"
#include "runtime/multinode/assembly.hpp"
#include "runtime/multinode/multinode.hpp"
#include "tests/multinode/cases.hpp"
#include "tests/multinode/network_double.hpp"
#include "tests/runtime/uneven_cases.hpp"

namespace jitccl::test {
namespace {

/// Runs a rank for each letter of `nodes`, on the node of that name. A blank names none.
void run_job(Setup ranks, std::string_view nodes, const std::function<void(Rank&)>& body,
             bool has_network = true, bool shares_gpus = false) {
  const std::string group = Communicator::unique_group();
  const auto world = static_cast<int>(nodes.size());
  std::latch all_done(world);
  harness::run_threads(world, [&](int index) {
    Settings settings = ranks.settings;
    settings.workspace_bytes = kMinWorkspaceBytes;
    if (nodes[index] != ' ') settings.node = nodes[index];
    multinode::Sources sources{[&](int local_rank) {
      const BackendChoice choice = choose_backend(settings.device, settings);
      const int gpu = shares_gpus ? nodes[index] - 'a' : local_rank;
      const auto device = choice.backend->open({.family = choice.family, .local_rank = gpu});
      return ranks.intercept ? ranks.intercept(index, device) : device;
    }};
    if (has_network) sources.open_network = open_network_double;
    Rank rank(
        multinode::assemble(bootstrap::Membership{group, index, world, index}, settings, sources));
    CHECK_NOTHROW(body(rank));
    all_done.arrive_and_wait();
  });
}

/// Ranks 0 and 1 reach each other's memory, and so do 2 and 3.
Setup on_two_islands() {
  struct Islander : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    void enable_access_to(Device& peer) override {
      if (peer.info().index / 2 != info().index / 2)
        throw Error(ErrorCode::device, "no peer access");
    }
    Memory import_memory(const MemoryHandle& /*handle*/, int /*fd*/) override {
      throw Error(ErrorCode::device, "no peer access");
    }
  };
  Setup ranks = setup(4);
  ranks.intercept = [](int, const std::shared_ptr<Device>& real) {
    return std::make_shared<Islander>(real);
  };
  return ranks;
}

TEST_CASE("every collective works across nodes, however the ranks lie on them") {
  for (const auto& [nodes, size] : {std::pair("aabb", 2), {"abcabc", 2}, {"aab", 1}}) {
    CAPTURE(nodes);
    run_job(setup(0), nodes, [expected = size](Rank& rank) {
      CHECK(rank.comm.node_size() == expected);
      expect_right(rank, exact_calls(rank.world()));
    });
  }
}

TEST_CASE("large messages, float sums, epilogues, the norm and the GEMMs work across nodes") {
  run_job(setup(0), "aabb", [](Rank& rank) {
    expect_right(rank, large_calls(rank.world()));
    expect_one_sum(rank);
    expect_composites(rank);
  });
}

TEST_CASE("the node works on the next piece while one is on the rail") {
  struct Spy : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    void launch(const Launch& launch) override {
      // Only the two kernels around a step on the rail have one thread.
      if (launch.threads == 1) rail_streams.push_back(launch.stream);
      order_of_steps += launch.threads == 1 ? 'r' : 'n';
      DeviceProxy::launch(launch);
    }
    std::vector<Stream> rail_streams;
    std::string order_of_steps;
  };
  run_job(with_fault<Spy>(setup(0), 0), "aabb", [](Rank& rank) {
    const std::vector<Call> two_pieces{{.count = 140'000, .dtype = DType::i32}};
    expect_right(rank, two_pieces);
    auto* const spy = dynamic_cast<Spy*>(rank.engine.device.get());
    if (spy == nullptr) return;
    CHECK(std::ranges::count(spy->rail_streams | std::views::reverse | std::views::take(4),
                             rank.stream) == 0);
    // Both pieces are summed within the node before either is gathered.
    CHECK_MESSAGE(std::regex_search(spy->order_of_steps, std::regex("n+rrn+rrnnn+$")),
                  spy->order_of_steps);
  });
}

TEST_CASE("batches and the uneven collectives work across nodes") {
  run_job(setup(0), "abab", [](Rank& rank) {
    CHECK(all_send_then_receive(rank, 11, 9));
    expect_uneven_collectives(rank, 1001);
  });
}

TEST_CASE("all nodes defer a first use, and the call can then be made again") {
  run_job(setup(0), "aabb", [](Rank& rank) {
    const std::vector<Call> sum{{.count = 100, .dtype = DType::i32}};
    rank.engine.multinode->defer_loads(true);
    CHECK_THROWS_AS(rank.comm.all_reduce(nullptr, nullptr, 0, DType::i32, rank.stream),
                    LoadDeferred);
    rank.engine.multinode->defer_loads(false);
    expect_right(rank, sum);
    rank.engine.multinode->defer_loads(true);
    expect_right(rank, sum);
  });
}

TEST_CASE("a message of a batch that has another size on another node names its sender") {
  run_job(with_short_deadline(setup(0)), "abc", [](Rank& rank) {
    const DeviceArray data(rank, Ints(16));
    if (rank.index() != 0) {
      const std::array send{Send{data.data(), rank.index() == 1 ? 8U : 7U, DType::i32, 0}};
      rank.comm.send_recv_batch(send, {}, rank.stream);
      return;
    }
    const std::array receives{Receive{data.data(), 8, DType::i32, 1},
                              Receive{data.data() + 8, 8, DType::i32, 2}};
    const Error error = error_of([&] {
      rank.comm.send_recv_batch({}, receives, rank.stream);
      rank.comm.synchronize(rank.stream);
    });
    CHECK(error.code() == ErrorCode::mismatch);
    CHECK(error.rank() == 2);
  });
}

TEST_CASE("a split may have parts that span nodes, and parts that do not") {
  run_job(setup(0), "aabbcc", [](Rank& rank) {
    const int me = rank.index();
    const DeviceArray sum(rank, Ints{me});
    std::optional<Communicator> part = rank.comm.split(std::array{0, 0, 1, kNoColor, 1, 1}.at(me));
    REQUIRE(part.has_value() == (me != 3));
    if (!part) return;
    CHECK((EngineAccess::if_set_up(*part) != nullptr) == (me > 1));
    part->all_reduce(sum.data(), sum.data(), 1, DType::i32, rank.stream);
    CHECK(sum.read() == Ints{me < 2 ? 1 : 11});
  });
}

TEST_CASE("a node's ranks may share a GPU, though one is slow to load and to wait") {
  struct Slow : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    static void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }
    std::vector<Function> load(std::string_view image,
                               std::span<const std::string> names) override {
      dawdle();
      return DeviceProxy::load(image, names);
    }
    void synchronize_all() override {
      dawdle();
      DeviceProxy::synchronize_all();
    }
  };
  run_job(with_fault<Slow>(setup(0), 1), "aabb", expect_composites, /*has_network=*/true,
          /*shares_gpus=*/true);
}

TEST_CASE("ranks that give an epilogue different arguments are told so") {
  const Epilogue scale("[](float x, i64 i, float by) { return x * by; }");
  for (const int first_to_differ : {2, 3}) {
    run_job(with_short_deadline(setup(0)), "aabb", [&](Rank& rank) {
      const Buffer data = rank.comm.allocate(64);
      const Error error = error_of([&] {
        rank.comm.all_reduce(data.data(), data.data(), 32, DType::bf16, rank.stream,
                             {.epilogue = scale(rank.index() < first_to_differ ? 1.0F : 2.0F)});
        rank.comm.synchronize(rank.stream);
      });
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
    });
  }
}

TEST_CASE("ranks whose epilogues have different tensors are told so, within a node or not") {
  const Epilogue add("[](float x, i64 i, Tensor<float> bias) { return x + bias[i]; }");
  for (const int first_to_differ : {2, 3}) {
    run_job(setup(0), "aabb", [&](Rank& rank) {
      std::vector values(1001, 1.0F);
      const DeviceArray data(rank, values);
      const DeviceArray bias(rank, values);
      const auto call = [&] {
        rank.comm.all_reduce(data.data(), data.data(), values.size(), DType::f32, rank.stream,
                             {.epilogue = add(bias.ref())});
        rank.comm.synchronize(rank.stream);
      };
      call();
      if (rank.index() >= first_to_differ) values.back() = 2;
      bias.write(values);
      const Error error = error_of(call);
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, std::string(error.what()));
    });
  }
}

TEST_CASE("a refused send_recv with one side in the node counts on that side too") {
  run_job(setup(0), "aabb", [](Rank& rank) {
    rank.comm.prepare(Op::send_recv, DType::i32);
    const Buffer data = rank.comm.allocate(64);
    if (rank.index() == 0) {
      CHECK_THROWS(rank.comm.send_recv(data.data(), 1, data.data(), 2, 4, DType::i32, rank.stream));
    }
    if (rank.index() >= 2) return;
    const Error error = error_of([&] {
      rank.index() == 0 ? rank.comm.send(data.data(), 4, DType::i32, 1, rank.stream)
                        : rank.comm.recv(data.data(), 4, DType::i32, 0, rank.stream);
      rank.comm.synchronize(rank.stream);
    });
    CHECK(error.code() == ErrorCode::mismatch);
  });
}

TEST_CASE("a late rank is named on every node") {
  // A rail waits half as long again, in real time. The simulator's clock can lag by a second.
  Setup ranks = setup(0);
#ifdef __SANITIZE_THREAD__
  ranks.settings.timeout = std::chrono::seconds(20);  // There it lags by several.
#else
  ranks.settings.timeout = std::chrono::seconds(3);
#endif
  ranks.settings.max_blocks = 1;  // The lag grows with the threads simulated.
  for (const auto& [nodes, op] :
       {std::pair("aabbcc", Op::all_reduce), {"aabb", Op::all_gather}, {"aabb", Op::broadcast}}) {
    run_job(ranks, nodes, [which = op](Rank& rank) { expect_late_rank_named(rank, which); });
  }
}

TEST_CASE("a node or a rank that passes another count or dtype is named") {
  const auto expect = [](Op op, int first, bool differs_in_count) {
    run_job(with_short_deadline(setup(0)), "aabb",
            [&](Rank& rank) { expect_other_call_named(rank, op, first, differs_in_count); });
  };
  expect(Op::reduce_scatter, 2, false);
  expect(Op::all_reduce, 2, true);
  expect(Op::all_reduce, 3, true);
}

TEST_CASE("an abort reaches every node") { run_job(setup(0), "aabb", expect_abort_heard); }

TEST_CASE("no node times out while another loads its kernels") {
  struct Slow : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    std::vector<Function> load(std::string_view image,
                               std::span<const std::string> names) override {
      if (names[0].starts_with("broadcast_push"))
        std::this_thread::sleep_for(std::chrono::seconds(2));
      return DeviceProxy::load(image, names);
    }
  };
  run_job(with_fault<Slow>(with_short_deadline(setup(0)), 1), "ab",
          [](Rank& rank) { expect_right(rank, {{.op = Op::broadcast, .count = 8}}); });
}

TEST_CASE("GPUs that cannot reach each other form smaller nodes") {
  run_job(on_two_islands(), "    ", [](Rank& rank) {
    CHECK(rank.comm.node_size() == 2);
    expect_right(rank, {{.count = 100, .dtype = DType::i32}});
  });
  const Error error =
      error_of([] { run_job(on_two_islands(), "    ", [](Rank&) {}, /*has_network=*/false); });
  CHECK(mentions(error, "no peer access"));
  CHECK_MESSAGE(mentions(error, "NCCL cannot stand in"), error.what());
}

TEST_CASE("a missing NCCL or NVSHMEM is named, with the variable that points to it") {
  struct Nvidia : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    [[nodiscard]] const DeviceInfo& info() const override { return nvidia; }
    DeviceInfo nvidia{.backend = "cuda"};
  };
  Setup ranks = setup(2);
  ranks.settings.nccl = ranks.settings.nvshmem = "/no/such/library";
  const Error nccl =
      error_of([&] { multinode::open_nccl(std::make_shared<Nvidia>(nullptr), ranks.settings); });
  CHECK(nccl.code() == ErrorCode::not_found);
  CHECK(mentions(nccl, "JITCCL_NCCL"));
  ranks.settings.transport = Transport::nvshmem;
  const Error nvshmem = error_of([&] { harness::run_ranks(ranks, [](Rank&) {}); });
  CHECK(nvshmem.code() == ErrorCode::not_found);
  CHECK(mentions(nvshmem, "JITCCL_NVSHMEM"));
}

}  // namespace
}  // namespace jitccl::test
