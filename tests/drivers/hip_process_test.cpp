// The HIP back end with ranks as processes, and under the command. The test starts its own program
// again, to run a case of suite "worker".

#include <fmt/core.h>
#include <unistd.h>

#include <thread>

#include "runtime/device/backend.hpp"
#include "tests/drivers/fixture.hpp"
#include "tests/tools/program.hpp"

namespace jitccl::test {
namespace {

/// Runs a worker for each of the libraries.
void run_workers(const std::string& test_case, const Words& libraries) {
  const std::string group = Communicator::unique_group();
  const auto run = [&](std::size_t rank) {
    Sandbox sandbox;
    sandbox.environment["JITCCL_HIP_RUNTIME"] = libraries[rank];
    sandbox.environment["FAKE_HIP_WORKER"] = fmt::format("{} {} {}", group, rank, libraries.size());
    const Outcome outcome = sandbox.run_other(
        {std::filesystem::read_symlink("/proc/self/exe"), "--no-skip", "--test-case=" + test_case});
    CHECK_MESSAGE(outcome.status == 0, outcome.out, outcome.err);
    CHECK(has(outcome.out, "1 passed"));
  };
  std::vector<std::jthread> workers;
  workers.reserve(libraries.size());
  for (std::size_t rank = 0; rank < libraries.size(); ++rank) workers.emplace_back(run, rank);
}

struct Worker {
  /// Joins the other workers in a new communicator, which must get `transport`.
  void expect(const FakeHip& hip, Transport transport, const FakeHip::Body& body = {}) {
    const auto error = hip.run_rank(next_group(), rank, world, [&](Communicator& comm) {
      CHECK(comm.transport() == transport);
      CHECK(comm.allocate(3 * kMiB).is_shared());
      comm.reclaim();
      if (body) body(comm);
    });
    CHECK_MESSAGE(!error, text_of(error));
  }
  std::string next_group() { return fmt::format("{}/{}", place.at(0), made++); }

  Words place = words(environment_variable("FAKE_HIP_WORKER").value_or(""));
  int rank = std::stoi(place.at(1));
  int world = std::stoi(place.at(2));
  int made = 0;
};

Sandbox& with_fake(Sandbox& sandbox, const std::string& library = FAKE_HIP) {
  sandbox.environment["JITCCL_HIP_RUNTIME"] = library;
  sandbox.environment["JITCCL_CUDA_DRIVER"] = sandbox.folder / "absent";
  return sandbox;
}

}  // namespace

TEST_SUITE("worker" * doctest::skip()) {
  TEST_CASE_FIXTURE(Worker, "both transports") {
    for (const int version : {kRocm6, 70'100'000}) {
      FakeHip hip;
      hip.state.version = version;
      expect(hip, Transport::ipc, [&](Communicator&) { CHECK(hip.count("IPC mapping") == 2); });
      hip.options.transport = Transport::vmm;
      expect(hip, Transport::vmm, [&](Communicator&) { CHECK(hip.count("imported handle") == 2); });
    }
  }

  TEST_CASE_FIXTURE(Worker, "IPC calls fail on rank 1") {
    for (int call = 0; call < 4; ++call) {
      FakeHip hip;
      if (rank == 1) hip.state.fault = {.function = "hipIpcCloseMemHandle", .only_call = call};
      expect(hip, Transport::ipc);
      CHECK(hip.state.fault.fired == (rank == 1));
      if (rank == 1) hip.state.fault = {.function = "hipIpcOpenMemHandle", .only_call = call};
      // The first two calls map the peers' workspaces, and the next two their buffers.
      if (call < 2) {
        expect(hip, Transport::vmm);
        continue;
      }
      const auto error =
          hip.run_rank(next_group(), rank, world, [](Communicator& comm) { comm.allocate(1); });
      CHECK_MESSAGE(mentions(error, "hipIpcOpenMemHandle failed"), text_of(error));
    }
  }

  TEST_CASE_FIXTURE(Worker, "no hipIpc somewhere") {
    FakeHip hip;
    expect(hip, Transport::vmm);
    hip.options.transport = Transport::ipc;
    const auto error = hip.run_rank(next_group(), rank, world, [](Communicator&) {});
    CHECK_MESSAGE(mentions(error, "lacks hipIpcGetMemHandle"), text_of(error));
  }

  TEST_CASE_FIXTURE(Worker, "no HIP of its own") {
    for (int round = 0; round < 2; ++round) {
      CHECK(Communicator::join(next_group(), rank, world,
                               {.device = "hip", .workspace_bytes = 2 * kMiB})
                .device_name() == fmt::format("Stand-in {} (gfx942)", rank));
    }
  }

  TEST_CASE("descriptor 0") {
    const FakeHip hip;
    const auto device = open_hip(fake_settings())->open({});
    const Memory memory = device->allocate(1, Transport::vmm, MemoryUse::data);
    *memory = std::byte{42};
    const ExportedMemory exported = device->export_memory(memory.get(), 1);
    REQUIRE(::dup2(exported.fd.get(), 0) == 0);
    CHECK(*device->import_memory(exported.handle, 0) == std::byte{42});
  }
}

TEST_SUITE_BEGIN("hip");

TEST_CASE("processes share memory by hipIpc, and by descriptor as each release takes one") {
  run_workers("both transports", Words(3, FAKE_HIP));
  run_workers("descriptor 0", {FAKE_HIP});
}

TEST_CASE("an IPC handle that one process cannot open is a fallback or an error for all") {
  run_workers("IPC calls fail on rank 1", Words(3, FAKE_HIP));
}

TEST_CASE("processes fall back together when the runtime of one or all lacks hipIpc") {
  run_workers("no hipIpc somewhere", {FAKE_HIP, FAKE_HIP_WITHOUT_IPC, FAKE_HIP});
  run_workers("no hipIpc somewhere", Words(2, FAKE_HIP_WITHOUT_IPC));
}

TEST_CASE("a program with no HIP of its own gets the device of its local rank") {
  run_workers("no HIP of its own", Words(3, FAKE_HIP));
}

TEST_CASE("doctor lists AMD devices, and does not ask for NVIDIA's driver beside them") {
  Sandbox sandbox;
  const Json report = with_fake(sandbox).json({"doctor"});
  const Json& backend = report["backends"][1];
  CHECK(report["usable_devices"] == 8);
  CHECK(backend["version"] == "7.2");
  CHECK(backend["devices"][0]["processor"] == "gfx942:sramecc+:xnack-");
  CHECK(backend["devices"][0]["multiprocessors"] == 304);
  CHECK(backend["devices"][0]["peers"].size() == 7);
  CHECK_FALSE(has(report["problems"].dump(), "CUDA driver"));
  CHECK(sandbox.json({"explain"})["family"] == "gfx942");
}

TEST_CASE("a runtime that is missing, or older than ROCm 6, is named") {
  const auto problem = [](const std::string& library) {
    Sandbox sandbox;
    return with_fake(sandbox, library).json({"doctor"})["problems"].dump();
  };
  CHECK(has(problem("/absent/libamdhip64.so"), "Correct or unset JITCCL_HIP_RUNTIME"));
  CHECK(has(problem(FAKE_HIP_OF_ROCM5), "lacks hipGetDevicePropertiesR0600: it is too old"));
}

TEST_SUITE_END();

}  // namespace jitccl::test
