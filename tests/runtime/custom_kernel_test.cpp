// Users' kernel templates.

#include "runtime/tuning/warm_list.hpp"
#include "tests/runtime/device_test.hpp"
#include "tests/support/relay.hpp"
#include "tests/support/temp_dir.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl::test {
namespace {

enum Fault { no_fault, silence, no_such_rank, long_put, bad_wait };

/// An all-reduce of plain memory through scratch, in which rank 1 may be at fault.
const CustomKernel& staged_sum() {
  static const CustomKernel kernel(R"(
    template <class T, int World>
    JITCCL_ENTRY void staged_sum(Ranks<World>& ranks, Tensor<T> input, Output<T> output, int fault) {
      const Peers<T> scratch = ranks.scratch(T{});
      if (ranks.rank() != 1) fault = 0;
      if (fault == 1) return;
      if (fault == 2) ranks.signal(World);
      if (fault == 3) ranks.put(output.slice(0, 1), input);
      if (!ranks.wait_until(fault == 4 && thread_index() == 0 ? World : 0, [] { return true; })) return;
      ranks.put(scratch.on(ranks.rank()), input);
      // Senders run ahead, and leave signals that nobody takes.
      for (int k = 0; k < 3; ++k) ranks.signal((ranks.rank() + 1) % World);
      if (!ranks.wait((ranks.rank() + World - 1) % World) || !ranks.barrier()) return;
      ranks.each(input.packs(), [&](i64 i) { output.set_pack(i, reduce(ranks, scratch, i)); });
    })");
  return kernel;
}

using Halves = std::vector<std::uint16_t>;
constexpr std::size_t kCount = 5001;
constexpr LaunchOptions kRoomy{.threads = 128, .scratch_bytes = 2 * kCount};

Halves halves(int rank) {
  Halves values(kCount);
  for (std::size_t i = 0; i < kCount; ++i) {
    values[i] = harness::element(5, rank, i, DType::f16, Data::ordinary);
  }
  return values;
}

void run_sum(Rank& rank, TensorRef input, TensorRef output, Fault fault = no_fault,
             const LaunchOptions& options = kRoomy) {
  rank.comm.launch(staged_sum()(input, output, static_cast<int>(fault)), DType::f16, rank.stream,
                   options);
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("a user's kernel signals, waits and meets, on any grid and in a graph") {
  NEEDS_DEVICE();
  for (const int world : {1, 3}) {
    harness::run_ranks(setup(world), [](Rank& rank) {
      const Relay relay(rank);
      for (const LaunchOptions& options :
           {LaunchOptions{64, 1}, LaunchOptions{128, 3}, LaunchOptions{512, 2}}) {
        relay.enqueue(options);
        CHECK(relay.is_right());
      }
      const auto replay = rank.queue->capture([&] { relay.enqueue({128, 2}); });
      for (int run = 0; run < 3; ++run) {
        rank.barrier();
        replay();
        CHECK(relay.is_right());
      }
      rank.barrier();
    });
  }
}

TEST_CASE("a user's kernel shares the workspace with built-in calls, and has their bits") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    const DeviceArray input(rank, halves(rank.index()), rank.index() + 1);
    const DeviceArray built_in(rank, Halves(kCount), 1);
    const DeviceArray output(rank, Halves(kCount), 3);
    // Three calls a round, so that each meets both banks.
    for (int round = 0; round < 3; ++round) {
      rank.comm.all_reduce(input.data(), built_in.data(), kCount, DType::f16, rank.stream,
                           {.algorithm = Algorithm::two_stage});
      run_sum(rank, input.ref(), output.ref());
      run_sum(rank, input.ref(), output.ref());
      CHECK(output.read() == built_in.read());
      output.write(Halves(kCount));
    }
    run_sum(rank, {}, {});
    rank.comm.synchronize(rank.stream);
  });
}

TEST_CASE("a rank that is silent, misuses a primitive or disagrees in a user's kernel is named") {
  NEEDS_DEVICE();
  for (const Fault fault : {silence, no_such_rank, long_put, bad_wait, no_fault}) {
    harness::run_ranks(with_short_deadline(setup(3)), [&](Rank& rank) {
      const DeviceArray input(rank, halves(rank.index()));
      const DeviceArray output(rank, Halves(kCount));
      const bool disagrees = fault == no_fault && rank.index() == 1;
      run_sum(rank, {input.data(), disagrees ? kCount - 1 : kCount}, output.ref(), fault);
      // If all hosts waited, the simulator would report a deadlock before the deadline came.
      if (rank.index() != 1) rank.engine.device->synchronize(rank.stream);
      rank.barrier();
      const Error error = error_of([&] { rank.comm.synchronize(rank.stream); });
      INFO(std::string(error.what()));
      if (fault == no_fault) {
        CHECK(error.code() == ErrorCode::mismatch);
        CHECK((error.rank() == 1) == (rank.index() != 1));
      } else if (fault == silence) {
        CHECK(error.code() == ErrorCode::timeout);
        // Rank 0 waits at the barrier for rank 2 as well, which is held up by rank 1.
        CHECK(error.rank() >= 1);
      } else {
        CHECK(error.code() == ErrorCode::invalid_argument);
        CHECK(error.rank() == 1);
      }
    });
  }
}

TEST_CASE("a wrong launch of a user's kernel is refused, and the communicator goes on") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    const DeviceArray data(rank, std::vector<std::uint32_t>(8));
    const auto refused = [&](const CustomKernel& kernel, const LaunchOptions& options,
                             std::string_view words, DType dtype = DType::f16) {
      const Error error = error_of([&] { rank.comm.launch(kernel, dtype, rank.stream, options); });
      CHECK(error.code() == ErrorCode::invalid_argument);
      CHECK_MESSAGE(mentions(error, words), error.what());
    };
    const CustomKernel sum = staged_sum()(TensorRef{}, TensorRef{}, 0);
    refused({}, {}, "has no code");
    refused(sum, {.threads = 96}, "a multiple of 64");
    refused(sum, {.max_blocks = 0}, "at least 1");
    refused(sum, {.scratch_bytes = 4 * kMiB}, "JITCCL_WORKSPACE_SIZE");
    refused(sum, {}, "does not take f64", DType::f64);
    refused(relay_kernel()(TensorRef{data.data() + 1, 4}, data.ref(), 0), {}, "shared Buffer");
    refused(CustomKernel("template <int World, int N> JITCCL_ENTRY void f(Ranks<World>&) {}"), {},
            "needs a value for N");
    CHECK(mentions(error_of([] { static_cast<void>(relay_kernel().with("Stops", 1)); }),
                   "Valid values: Steps"));
    run_sum(rank, {}, {});
    rank.comm.synchronize(rank.stream);
  });
}

TEST_CASE("users' code is recorded with its text, from which the same kernels follow") {
  NEEDS_DEVICE();
  const TempDir folder;
  Setup ranks = partitioned(setup(3));
  ranks.settings.record = folder / "used.jsonl";
  harness::run_ranks(ranks, [](Rank& rank) {
    rank.comm.prepare(relay_kernel().with("Steps", 2), DType::f32);
    rank.comm.prepare(staged_sum(), DType::f16);
    rank.comm.prepare(Op::all_reduce, DType::bf16,
                      {.algorithm = Algorithm::push,
                       .epilogue = Epilogue("[](float x, i64) {\n  return -x;\n}")});
  });
  const auto recorded = read_warm_list(*ranks.settings.record);
  CHECK(recorded.size() == 3);
  ranks.settings.jit.may_compile = false;
  jit::Jit reader(ranks.settings.jit);
  for (const auto& [target, kernel] : recorded) {
    CHECK(kernel.code != nullptr);
    CHECK_NOTHROW(reader.get(kernel_spec(target, kernel)));
  }
}

TEST_SUITE_END();

}  // namespace jitccl::test
