// What a failure leaves in the outputs, and who hears of it.

#include <cmath>
#include <jitccl/log.hpp>
#include <mutex>
#include <thread>

#include "tests/runtime/gemm_test.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl::test {
namespace {

using namespace std::chrono_literals;

/// Keeps the library's warnings while it lives.
class Warnings {
 public:
  Warnings() {
    set_log_handler([this](LogLevel /*level*/, std::string_view message) {
      const std::scoped_lock lock(mutex_);
      all_.emplace_back(message);
    });
  }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings() { set_log_handler(nullptr); }

  std::ptrdiff_t count(std::string_view words) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count_if(
        all_, [&](const std::string& message) { return message.find(words) != std::string::npos; });
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> all_;
};

}  // namespace

TEST_CASE("poison is a NaN of every floating-point type" * doctest::test_suite("host")) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    const harness::Bits byte = poison_of(jit::Family::gfx942, nullptr, 0, dtype).value;
    const harness::Bits bits = size_of(dtype) == 4 ? byte * 0x01010101 : byte * 0x0101;
    CHECK(std::isnan(harness::to_double(bits, dtype)));
  }
  // The only NaN of FNUZ is the sign bit alone.
  for (const DType dtype : {DType::f8_e4m3, DType::f8_e5m2}) {
    CHECK(poison_of(jit::Family::gfx942, nullptr, 0, dtype).value == 0x80);
    CHECK(poison_of(jit::Family::sm90, nullptr, 0, dtype).value == 0xFF);
  }
  CHECK(poison_of(jit::Family::gfx942, nullptr, 0, DType::i32).value == 0xFF);
}

TEST_SUITE_BEGIN("device");

TEST_CASE("after a failure, every replay and every call poisons its outputs") {
  NEEDS_DEVICE();
  std::vector<Call> calls = one_of_each(3);
  append(calls, every_way({.count = 1001}));
  append(
      calls,
      {{.count = 1001, .dtype = DType::i32, .in_place = true, .offset = 1},
       {.op = Op::all_gather, .count = 7, .dtype = DType::u8, .offset = 1},
       {.op = Op::all_reduce_rmsnorm, .count = 48, .rows = 3, .fp8 = harness::Fp8::token_scales}});
  harness::run_ranks(setup(3), [&](Rank& rank) { expect_poison_after_abort(rank, calls); });
}

TEST_CASE("abort ends a wait in each algorithm, whose output is poisoned") {
  NEEDS_DEVICE();
  std::vector<Call> calls = one_of_each(3);
  append(calls, every_way({.count = 1001}));
  std::erase_if(calls, [](const Call& call) {
    // A send and a receive among three may both be with ranks that have come.
    return call.buffers == Buffers::plain || call.op == Op::send_recv;
  });
  Setup ranks = setup(3);
  ranks.settings.timeout = 1h;
  for (const Call& call : calls) {
    harness::run_ranks(ranks, [&](Rank& rank) {
      Batch batch(rank, {call});
      expect_none(batch.run(1));
      batch.load(2);
      if (rank.index() != 1) batch.enqueue();
      rank.barrier();
      if (rank.index() == 1) {
        rank.comm.abort();
        return;
      }
      const Error error = error_of([&] { rank.comm.synchronize(rank.stream); });
      CHECK_MESSAGE(error.rank() == 1, error.what());
      expect_none(batch.verify_poison());
    });
  }
}

TEST_CASE("a rank that closes is missed at once, even by a thread that shares its GPU") {
  NEEDS_DEVICE();
  const std::string group = Communicator::unique_group();
  harness::run_threads(2, [&](int rank) {
    Communicator comm = Communicator::join(
        group, rank, 2, {.device_index = 0, .workspace_bytes = 4 * kMiB, .timeout = 1h});
    const auto stream = comm.make_stream();
    comm.barrier(stream.get());
    comm.synchronize(stream.get());
    if (rank == 0) {
      std::this_thread::sleep_for(100ms);
      return;
    }
    comm.barrier(stream.get());
    const Error error = error_of([&] { comm.synchronize(stream.get()); });
    CHECK_MESSAGE(mentions(error, "lost rank 0"), std::string(error.what()));
  });
}

TEST_CASE("while a thread waits on the host, another can check and abort") {
  NEEDS_DEVICE();
  Setup ranks = setup(2);
  ranks.settings.timeout = 1h;
  harness::run_ranks(ranks, [](Rank& rank) {
    if (rank.index() == 0) {
      const std::jthread other([&] {
        std::this_thread::sleep_for(100ms);
        CHECK_NOTHROW(rank.comm.check());
        rank.comm.abort();
      });
      CHECK(error_of([&] { rank.comm.allocate(16); }).code() == ErrorCode::aborted);
    }
    rank.barrier();
  });
}

TEST_CASE("a failure is logged once on each rank that has not collected it") {
  NEEDS_DEVICE();
  Warnings warnings;
  harness::run_ranks(setup(3), [&](Rank& rank) {
    if (rank.index() == 0) rank.comm.abort();
    // Rank 1 makes no call at all, and rank 2 may close before its watchdog has looked.
    for (const Deadline deadline(20s); rank.index() == 1 && !deadline.passed();) {
      if (warnings.count("communicator of rank 1") != 0) return;
      std::this_thread::sleep_for(10ms);
    }
    CHECK(rank.index() != 1);
  });
  CHECK(warnings.count("communicator of rank 0") == 0);
  CHECK(warnings.count("communicator of rank 1") == 1);
  CHECK(warnings.count("communicator of rank 2") <= 1);
  CHECK(warnings.count("rank 0 aborted") >= 1);
}

TEST_SUITE_END();

TEST_CASE("after a failure, the GEMMs poison their outputs too" * doctest::test_suite("gemm")) {
  NEEDS_DEVICE();
  std::vector<Call> calls{gemm_call(Op::gemm, {5, 8, 8})};
  for (const Op op : kFusedOps) {
    for (const Algorithm algorithm : {Algorithm::fused, Algorithm::unfused}) {
      calls.push_back(gemm_call(op, {6, 16, 8}, algorithm));
      calls.back().gemm.keeps_input = true;
    }
  }
  harness::run_ranks(setup(3), [&](Rank& rank) { expect_poison_after_abort(rank, calls); });
}

}  // namespace jitccl::test
