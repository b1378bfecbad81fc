// Fails each call that the HIP back end makes, in turn, on one rank of two.

#include <algorithm>

#include "runtime/device/backend.hpp"
#include "tests/drivers/fixture.hpp"

namespace jitccl::test {
namespace {

/// A failure to give something back has nobody to go to.
bool is_release(const std::string& function) {
  return std::ranges::any_of(
      std::array{"Free", "Destroy", "Unload", "Unmap", "Release", "Close"},
      [&](const char* word) { return function.find(word) != std::string::npos; });
}

/// A release needs the device made current, and so does the return to the caller's. Neither can be
/// retried, and the real calls fail only once the whole runtime has.
bool switches_device(const std::string& function) {
  return function == "hipGetDevice" || function == "hipSetDevice";
}

/// Runs `attempt(fault)` for each call of each function that it makes. Returns those functions.
std::set<std::string> sweep(const std::function<fake::State(fake::Fault)>& attempt) {
  const std::set<std::string> functions = attempt({}).called;
  for (const std::string& function : functions) {
    for (int call = 0; call == 0 || !switches_device(function); ++call) {
      INFO("call ", call, " of ", function);
      if (!attempt({.function = function, .only_call = call}).fault.fired) break;
    }
  }
  return functions;
}

void use_communicator(const FakeHip& hip, Communicator& comm, Transport& used) {
  used = comm.transport();
  {
    const auto stream = comm.make_stream();
    const Buffer buffer = comm.allocate(4096);
    const int word = 1;
    comm.copy(buffer.data(), &word, sizeof word, stream.get());
    comm.all_reduce(buffer.data(), buffer.data(), 1024, DType::bf16, stream.get());
    comm.synchronize(stream.get());
  }
  // A rank that failed by itself is missed here; on a GPU, its peers' kernel would miss it first.
  comm.reclaim();
  // What fails from here on, fails in a destructor.
  if (comm.rank() == 1 && !hip.state.fault.fired) used = Transport::automatic;
}

fake::State attempt_ranks(Transport transport, const fake::Fault& fault) {
  FakeHip hip;
  hip.options.transport = transport;
  std::array<Transport, 2> used{};
  const auto errors = hip.try_threads(
      2, [&](Communicator& comm) { use_communicator(hip, comm, used.at(comm.rank())); },
      [&](int rank) {
        if (rank != 1) return;
        hip.state.fault = fault;
        hip.state.fault.thread = std::this_thread::get_id();
      });
  INFO(text_of(errors[0]), "\n", text_of(errors[1]));
  CHECK(errors[0].has_value() == errors[1].has_value());
  if (errors[1]) {
    CHECK(mentions(errors[1], fault.function + " failed: injected fault"));
    CHECK(mentions(errors[0], "rank 1"));
  } else if (fault.function == "hipExtGetLinkTypeAndHopCount") {
    CHECK(used[0] == (transport == Transport::automatic ? Transport::ipc : transport));
  } else if (used[1] != Transport::automatic && !is_release(fault.function)) {
    CHECK(transport == Transport::automatic);
    CHECK(used == std::array{Transport::vmm, Transport::vmm});
  }
  return hip.state;
}

/// The calls that only jitccl's own tools, registering and communicators of several nodes make.
fake::State attempt_tools(const fake::Fault& fault) {
  FakeHip hip;
  hip.state.fault = fault;
  std::optional<Error> failure;
  try {
    const auto backend = open_hip(fake_settings());
    BackendSummary summary;
    backend->describe(summary);
    const auto device = backend->open({.index = 1});
    const auto relaxed = device->ignore_captures();
    const auto queue = device->make_queue();
    const auto other = device->make_queue();
    const Queue::Replay replay = queue->capture([&] {
      device->order(queue->stream(), other->stream());
      device->keep_with_graph(queue->stream(), std::make_shared<int>());
    });
    const std::size_t start = queue->stamp();
    replay();
    CHECK(queue->elapsed_us(start, queue->stamp()) == 1000);
    const auto memory = device->allocate(64, Transport::ipc, MemoryUse::data);
    device->copy_rows({memory.get(), 16, memory.get() + 32, 8, 8, 2}, queue->stream());
    device->synchronize(queue->stream());
    CHECK(device->allocation_of(memory.get() + 8).base == memory.get());
    // To another device, that memory is a caller's.
    backend->open({.index = 1})->export_memory(memory.get(), 64);
  } catch (const Error& error) {
    failure = error;
  }
  // The second call of this function is a destructor's, which puts the mode back.
  const bool restores =
      fault.function == "hipThreadExchangeStreamCaptureMode" && fault.only_call == 1;
  const bool must_fail = hip.state.fault.fired && !is_release(fault.function) && !restores;
  CHECK_MESSAGE(mentions(failure, fault.function + " failed") == must_fail, text_of(failure));
  CHECK(hip.api.take_last_error() == 0);
  return hip.state;
}

}  // namespace

TEST_CASE("a call that fails is an error on every rank or a fallback, and leaks nothing" *
          doctest::test_suite("hip with compilers")) {
  if (!can_compile("gfx942")) return;
  std::set<std::string> failed = sweep(attempt_tools);
  for (const Transport transport : {Transport::automatic, Transport::vmm}) {
    failed.merge(sweep([&](const fake::Fault& fault) { return attempt_ranks(transport, fault); }));
  }
  // Only processes open IPC handles; hip_process_test.cpp fails those calls.
  failed.insert({"hipIpcOpenMemHandle", "hipIpcCloseMemHandle"});
  // The first is never called on HIP, and the second only words an error.
  failed.insert({"hipMemRetainAllocationHandle", "hipDrvGetErrorString"});
#define EXPECT_SHARED(member, cuda, hip, ...) CHECK(failed.contains(#hip));
#define EXPECT_OWN(member, hip, ...) CHECK(failed.contains(#hip));
  JITCCL_GPU_FUNCTIONS(EXPECT_SHARED)
  JITCCL_HIP_FUNCTIONS(EXPECT_OWN)
}

}  // namespace jitccl::test
