// The HIP back end's host code, driven through the communicator with ranks as threads.

#include <fmt/core.h>

#include <barrier>
#include <cstring>
#include <utility>

#include "runtime/device/backend.hpp"
#include "runtime/dispatch/plan.hpp"
#include "runtime/dispatch/registry.hpp"
#include "runtime/engine/engine.hpp"
#include "templates/abi.cuh"
#include "tests/drivers/fixture.hpp"

namespace jitccl::test {
namespace {

void nothing(Communicator& /*comm*/) {}

/// Collective: runs `look` on one rank while the others keep still.
void in_a_pause(std::barrier<>& meeting, const Communicator& comm,
                const std::function<void()>& look) {
  meeting.arrive_and_wait();
  if (comm.rank() == 0) look();
  meeting.arrive_and_wait();
}

CollectiveArgs args_of(const fake::KernelLaunch& launch) {
  CollectiveArgs args{};
  REQUIRE(launch.args.size() == sizeof args);
  std::memcpy(&args, launch.args.data(), sizeof args);
  return args;
}

/// What a program that uses HIP has allocated by itself.
std::shared_ptr<void> hip_malloc(const FakeHip& hip, std::size_t bytes) {
  void* data = nullptr;
  hip.api.allocate(&data, bytes);
  return {data, [&hip](void* owned) { hip.api.free(owned); }};
}

void all_reduce_once(Communicator& comm) {
  const Buffer buffer = comm.allocate(8 * kMiB);
  comm.all_reduce(buffer.data(), buffer.data(), 4 * kMiB, DType::bf16, nullptr);
}

}  // namespace

TEST_SUITE_BEGIN("hip");

TEST_CASE("signals are uncached over both transports, where the release can do that") {
  struct Row {
    Transport transport;
    int version;
    std::string kind;
  };
  for (const Row& row : {Row{Transport::ipc, kRocm6, "uncached memory"},
                         Row{Transport::vmm, kRocm6, "cached handle"},
                         Row{Transport::vmm, 70'051'831, "uncached handle"},
                         Row{Transport::vmm, 70'100'000, "uncached handle"},
                         Row{Transport::vmm, 71'400'000, "uncached handle"}}) {
    CAPTURE(row.version);
    FakeHip hip;
    hip.state.version = row.version;
    hip.options.transport = row.transport;
    std::barrier meeting(8);
    hip.threads(8, [&](Communicator& comm) {
      CHECK(comm.transport() == row.transport);
      CHECK(comm.device_name() == fmt::format("Stand-in {} (gfx942)", comm.rank()));
      in_a_pause(meeting, comm, [&] { CHECK(hip.count(row.kind) == 8); });
    });
  }
}

TEST_CASE("buffers are uncached on request") {
  for (const bool is_asked : {false, true}) {
    FakeHip hip;
    hip.options.transport = Transport::ipc;
    if (is_asked) ::setenv("JITCCL_UNCACHED_BUFFERS", "on", 1);
    hip.threads(1, [&](Communicator& comm) {
      const Buffer buffer = comm.allocate(64);
      CHECK(hip.count("uncached memory") == (is_asked ? 2 : 1));
    });
    ::unsetenv("JITCCL_UNCACHED_BUFFERS");
  }
}

TEST_CASE("the process's other GPUs can reach a buffer of VMM memory") {
  FakeHip hip;
  hip.options.transport = Transport::vmm;
  hip.threads(2, [&](Communicator& comm) {
    const Buffer buffer = comm.allocate(64);
    const gpu::Location other{.id = comm.rank() + 2};
    std::uint64_t access = 0;
    hip.api.vmm_get_access(&access, &other, buffer.data());
    CHECK(access == gpu::kAccessReadWrite);
  });
}

TEST_CASE("the communicators of a device share a module until the last one has ended") {
  if (!can_compile("gfx942")) return;
  FakeHip hip;
  const auto alone_on = [&](int device) {
    hip.options.device_index = device;
    auto comm = Communicator::join(Communicator::unique_group(), 0, 1, hip.options);
    comm.barrier(nullptr);
    return comm;
  };
  std::optional first = alone_on(0);
  std::optional second = alone_on(0);
  CHECK(hip.count("module") == 1);
  const Communicator elsewhere = alone_on(1);
  CHECK(hip.count("module") == 2);
  first.reset();
  second->barrier(nullptr);
  CHECK(hip.state.launches.size() == 4);
  CHECK(hip.count("module") == 2);
  second.reset();
  CHECK(hip.count("module") == 1);
}

TEST_CASE("hipIpc comes first, and all ranks fall back if it fails on one or on all") {
  for (const int failing : {0, 1, 3}) {
    FakeHip hip;
    hip.state.gpus.assign(3, {.arch = "gfx1250"});
    const auto break_ipc = [&](int rank) {
      if (rank != 1 || failing == 0) return;
      hip.state.fault = {"hipIpcGetMemHandle"};
      if (failing == 1) hip.state.fault.thread = std::this_thread::get_id();
    };
    const auto check = [&](Communicator& comm) {
      CHECK(comm.transport() == (failing == 0 ? Transport::ipc : Transport::vmm));
      CHECK(comm.allocate(100).is_shared());
    };
    for (const auto& error : hip.try_threads(3, check, break_ipc)) CHECK(!error);
  }
}

TEST_CASE("a second communicator finds peer access enabled, and leaves no error behind") {
  const FakeHip hip;
  for (int round = 0; round < 2; ++round) hip.threads(2, nothing);
  CHECK(hip.state.peer_access.size() == 2);
}

TEST_CASE("devices that cannot reach each other give the reason for each transport") {
  FakeHip hip;
  hip.state.peers_reachable = false;
  for (const auto& error : hip.try_threads(2, nothing)) {
    CHECK_MESSAGE(mentions(error, "hipDeviceEnablePeerAccess failed"), text_of(error));
    CHECK_MESSAGE(mentions(error, "hipMemSetAccess failed"), text_of(error));
  }
}

TEST_CASE("the ranks agree on the slowest link, which one pair on PCIe decides") {
  for (const bool has_pcie : {false, true}) {
    FakeHip hip;
    if (has_pcie) hip.state.pcie_pairs = {{1, 2}};
    hip.threads(4, [&](Communicator& comm) {
      CHECK(EngineAccess::of(comm).topology.link ==
            (has_pcie ? LinkKind::host_bridge : LinkKind::xgmi));
    });
  }
}

TEST_CASE("an unsupported GPU is named on every rank, with what is supported") {
  FakeHip hip;
  hip.state.gpus[1].arch = "gfx90a:sramecc+:xnack-";
  for (const auto& error : hip.try_threads(2, nothing)) {
    CHECK_MESSAGE(mentions(error, "gfx90a:sramecc+:xnack-"), text_of(error));
    CHECK(mentions(error, "gfx942, gfx950, gfx1250"));
  }
}

TEST_CASE("a program that uses HIP gets its thread's current device, even device 0") {
  const FakeHip hip;
  const std::string group = Communicator::unique_group();
  const auto join = [&](int rank, int device) {
    hip.api.set_device(device);
    CHECK(Communicator::join(group, rank, 2, hip.options).device_name() ==
          fmt::format("Stand-in {} (gfx942)", device));
  };
  const std::jthread first(join, 0, 5);
  const std::jthread second(join, 1, 0);
}

TEST_CASE("ranks share GPU 0 of several only if they ask for it") {
  FakeHip hip;
  for (const bool asks : {false, true}) {
    if (asks) hip.options.device_index = 0;
    const std::string group = Communicator::unique_group();
    const auto join = [&](int rank) {
      const auto attempt = [&] { Communicator::join(group, rank, 2, hip.options); };
      if (asks) {
        CHECK_NOTHROW(attempt());
      } else {
        CHECK_THROWS_WITH(attempt(), doctest::Contains("every rank's current device is GPU 0"));
      }
    };
    const std::jthread first(join, 0);
    const std::jthread second(join, 1);
  }
}

TEST_CASE("buffers are allocated, registered and reclaimed over both transports") {
  for (const Transport transport : {Transport::ipc, Transport::vmm}) {
    FakeHip hip;
    hip.options.transport = transport;
    std::barrier meeting(2);
    std::size_t before = 0;
    hip.threads(2, [&](Communicator& comm) {
      hip.api.set_device(comm.rank());
      const auto own = hip_malloc(hip, kMiB);
      hip.api.set_device(comm.rank() + 1);
      in_a_pause(meeting, comm, [&] { before = hip.state.live.size(); });
      {
        const Buffer made = comm.allocate(3 * kMiB + 1);
        CHECK(made.is_shared());
        CHECK(comm.register_buffer(static_cast<char*>(made.data()) + 64, 1024).is_shared());
        CHECK(comm.register_buffer(static_cast<char*>(own.get()) + 64, 1024).is_shared());
        int on_host = 0;
        CHECK_FALSE(comm.register_buffer(&on_host, sizeof on_host).is_shared());
        in_a_pause(meeting, comm, [&] { CHECK(hip.state.live.size() > before); });
      }
      comm.reclaim();
      in_a_pause(meeting, comm, [&] { CHECK(hip.state.live.size() == before); });
    });
  }
}

TEST_CASE("a suspended communicator holds no memory, and resumes even after a failed try") {
  FakeHip hip;
  hip.options.transport = Transport::vmm;
  std::barrier meeting(3);
  const auto expect_handles = [&](const Communicator& comm, int own, int imported) {
    in_a_pause(meeting, comm, [&] {
      CHECK(hip.count("uncached handle") == own);
      CHECK(hip.count("imported handle") == imported);
      CHECK(hip.count("range") == 9);
    });
  };
  hip.threads(3, [&](Communicator& comm) {
    expect_handles(comm, 3, 6);
    comm.suspend();
    expect_handles(comm, 0, 0);
    in_a_pause(meeting, comm, [&] { hip.state.fault = {"hipMemCreate", {}, 1}; });
    CHECK_THROWS_AS(comm.resume(), Error);
    expect_handles(comm, 0, 0);
    comm.resume();
    expect_handles(comm, 3, 6);
    comm.suspend();
  });
}

TEST_CASE("the caller's VMM memory stays plain, and is never given an IPC handle") {
  FakeHip hip;
  const auto backend = open_hip(fake_settings());
  hip.threads(2, [&](Communicator& comm) {
    const Memory callers =
        backend->open({.index = comm.rank()})->allocate(kMiB, Transport::vmm, MemoryUse::data);
    CHECK_FALSE(comm.register_buffer(callers.get() + 64, 1024).is_shared());
  });
  CHECK(hip.state.misuses.empty());
}

TEST_CASE("jitccl's own plain memory is shared, even where ROCm takes it for VMM memory") {
  FakeHip hip;
  hip.state.plain_follows_vmm = true;
  hip.options.transport = Transport::ipc;
  hip.threads(2, [](Communicator& comm) { CHECK(comm.allocate(kMiB).is_shared()); });
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("hip with compilers");

TEST_CASE("compiled kernels are launched with the plan's grid and the call's arguments") {
  for (const std::string arch : {"gfx942:sramecc+:xnack-", "gfx1250"}) {
    CAPTURE(arch);
    if (!can_compile(arch)) continue;
    FakeHip hip;
    const bool is_gfx1250 = arch == "gfx1250";
    hip.state.gpus.assign(8, {.arch = arch, .multiprocessors = 64, .clock_kilohertz = 25'000});
    hip.options.transport = is_gfx1250 ? Transport::vmm : Transport::ipc;
    const Plan expected =
        plan(kAllReduce, {.family = jit::parse_target(arch).family, .world = 8, .max_blocks = 64},
             {8 * kMiB, BufferKind::registered, Algorithm::two_stage});
    std::array<char*, 8> inputs{};
    std::array<void*, 8> streams{};
    const auto look = [&] {
      CHECK(hip.state.launches.size() == 8);
      for (const fake::KernelLaunch& launch : hip.state.launches) {
        const CollectiveArgs args = args_of(launch);
        CHECK(launch.kernel.starts_with("all_reduce_two_stage"));
        CHECK(std::cmp_equal(launch.blocks, expected.blocks));
        CHECK(std::cmp_equal(launch.threads, expected.threads));
        CHECK(launch.stream == streams.at(launch.device));
        CHECK(args.team.rank == launch.device);
        CHECK(args.team.timeout == (30'000ULL * 25'000 >> args.team.period_shift) + 1);
        CHECK(args.bytes == 8 * kMiB);
        CHECK(args.input == inputs.at(launch.device));
        CHECK(args.output == inputs.at(launch.device) + 8 * kMiB);
        for (u32 peer = 0; peer < 8; ++peer) CHECK(args.sources.base[peer]->word[0] == 100 + peer);
      }
    };
    std::barrier meeting(8);
    hip.threads(8, [&](Communicator& comm) {
      const Buffer buffer = comm.allocate(16 * kMiB);
      const auto stream = comm.make_stream();
      char* input = inputs.at(comm.rank()) = static_cast<char*>(buffer.data());
      streams.at(comm.rank()) = stream.get();
      const int mark = 100 + comm.rank();
      comm.copy(input, &mark, sizeof mark, stream.get());
      comm.all_reduce(input, input + 8 * kMiB, 4 * kMiB, DType::bf16, stream.get(),
                      {.algorithm = Algorithm::two_stage});
      comm.synchronize(stream.get());
      in_a_pause(meeting, comm, look);
    });
  }
}

TEST_CASE("ranks split the multiprocessors if they share a device, not if they share a UUID") {
  if (!can_compile("gfx942")) return;
  for (const bool shared : {false, true}) {
    FakeHip hip;
    hip.state.gpus.assign(2, {.multiprocessors = 38, .uuid = ""});
    if (shared) hip.options.device_index = 1;
    hip.threads(2, all_reduce_once);
    CHECK(args_of(hip.state.launches.at(0)).team.max_blocks == (shared ? 19 : 38));
  }
}

TEST_CASE("a clock rate that the runtime does not know still gives a deadline") {
  if (!can_compile("gfx942")) return;
  FakeHip hip;
  hip.state.gpus.assign(2, {.clock_kilohertz = 0});
  hip.threads(2, all_reduce_once);
  const TeamArgs team = args_of(hip.state.launches.at(0)).team;
  CHECK(team.timeout == (30'000ULL * 100'000 >> team.period_shift) + 1);
}

TEST_CASE("a kernel's first use can be captured, and runs only when the graph does") {
  if (!can_compile("gfx942")) return;
  const FakeHip hip;
  std::barrier meeting(2);
  hip.threads(2, [&](Communicator& comm) {
    const Buffer buffer = comm.allocate(4096);
    const auto stream = comm.make_stream();
    gpu::Handle graph = nullptr;
    gpu::Handle executable = nullptr;
    hip.api.capture_begin(stream.get(), gpu::kCaptureModeThreadLocal);
    comm.all_reduce(buffer.data(), buffer.data(), 1024, DType::bf16, stream.get());
    hip.api.capture_end(stream.get(), &graph);
    hip.api.graph_instantiate(&executable, graph, 0);
    in_a_pause(meeting, comm, [&] { CHECK(hip.state.launches.empty()); });
    hip.api.set_device(comm.rank());
    for (int replay = 0; replay < 3; ++replay) hip.api.graph_launch(executable, stream.get());
    hip.api.set_device(comm.rank() + 1);
    hip.api.graph_exec_destroy(executable);
    hip.api.graph_destroy(graph);
  });
  CHECK(hip.state.launches.size() == 6);
  for (const auto& launch : hip.state.launches) CHECK(args_of(launch).team.finished == nullptr);
}

TEST_CASE("a change of stream launches the gate first") {
  if (!can_compile("gfx942")) return;
  const FakeHip hip;
  hip.threads(1, [](Communicator& comm) {
    const Buffer buffer = comm.allocate(4096);
    for (const auto& stream : {comm.make_stream(), comm.make_stream()}) {
      comm.all_reduce(buffer.data(), buffer.data(), 1024, DType::bf16, stream.get());
    }
  });
  REQUIRE(hip.state.launches.size() == 3);
  CHECK(hip.state.launches[1].kernel == "jitccl_gate");
  CHECK(hip.state.launches[1].args.size() == sizeof(GateArgs));
  CHECK(hip.state.launches[1].stream == hip.state.launches[2].stream);
}

TEST_SUITE_END();

}  // namespace jitccl::test
