// Getting kernels: compiling, the cache, and what a warm call may not do.

#include <atomic>
#include <cstdlib>
#include <thread>

#include "runtime/tuning/warm_list.hpp"
#include "tests/runtime/device_test.hpp"
#include "tests/support/relay.hpp"
#include "tests/support/temp_dir.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes + 1);
}
void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace jitccl::test {
namespace {

std::uint64_t compiles_for(const Setup& ranks, const std::vector<Call>& calls) {
  std::atomic<std::uint64_t> compiles = 0;
  harness::run_ranks(ranks, [&](Rank& rank) {
    expect_right(rank, calls);
    compiles += rank.comm.counters().compiles;
  });
  return compiles;
}

class SlowToLoad : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  std::vector<Function> load(std::string_view image, std::span<const std::string> names) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(1500));
    return DeviceProxy::load(image, names);
  }
};

class NotLaunching : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  void launch(const Launch& /*launch*/) override {}
  std::uint64_t capture_id(Stream /*stream*/) override { return 0; }
};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("four ranks compile a kernel once, and a second run compiles nothing") {
  NEEDS_DEVICE();
  const TempDir folder;
  Setup ranks = partitioned(with_cache(setup(4), folder));
  ranks.settings.record = folder / "used.jsonl";
  CHECK(compiles_for(ranks, {{.count = 1000}}) == 1);
  CHECK(compiles_for(ranks, {{.count = 1000}}) == 0);
  const auto recorded = read_warm_list(*ranks.settings.record);
  REQUIRE(recorded.size() == 1);
  CHECK(recorded[0].specialization.world == 4);

  ranks.settings.jit.may_compile = false;
  harness::run_ranks(ranks, [](Rank& rank) {
    const Error error = error_of([&] { rank.comm.prepare(Op::all_reduce, DType::f16); });
    CHECK(error.code() == ErrorCode::cache_miss);
    CHECK(mentions(error, "jitccl warm --arch "));
    expect_right(rank, {{.count = 1000}});
  });
}

TEST_CASE("after prepare, no message size needs another kernel") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    rank.comm.prepare(Op::all_reduce, DType::bf16);
    const Counters before = rank.comm.counters();
    CHECK(before.compiles + before.cache_hits <= algorithms().size());
    std::vector<Call> calls;
    for (std::size_t count = 1; count < 700'000; count = count * 3 + 1) {
      calls.push_back(
          {.count = count, .buffers = count % 2 == 0 ? Buffers::registered : Buffers::plain});
    }
    expect_right(rank, calls);
    CHECK(rank.comm.counters().compiles == before.compiles);
    CHECK(rank.comm.counters().cache_hits == before.cache_hits);
  });
}

TEST_CASE("the first call may come during graph capture") {
  NEEDS_DEVICE();
  const TempDir folder;
  expect_right(with_cache(setup(2), folder), {{.count = 1000}}, /*in_graph=*/true);
}

TEST_CASE("a rank that takes longer than the deadline over its kernel times nobody out") {
  NEEDS_DEVICE();
  expect_right(with_fault<SlowToLoad>(with_short_deadline(setup(3)), 1), {{.count = 1000}});
}

TEST_CASE("a warm call allocates nothing") {
  NEEDS_DEVICE();
  harness::run_ranks(with_fault<NotLaunching>(setup(1), 0), [](Rank& rank) {
    std::vector<Call> calls = every_way({.count = 3'000'001});
    calls.push_back(
        {.op = Op::gemm_all_reduce, .algorithm = Algorithm::fused, .gemm = {.shape = {8, 8, 8}}});
    Batch batch(rank, calls);
    const Buffer buffer = rank.comm.allocate(64);
    const TensorRef tensor{buffer.data(), 16};
    const Epilogue epilogue("[](float x, i64 i, Tensor<T> t, float a) { return x + a * t[i]; }");
    const CustomKernel kernel = relay_kernel().with("Steps", 2);
    const auto enqueue = [&] {
      batch.enqueue();
      rank.comm.all_reduce(buffer.data(), buffer.data(), 16, DType::f32, rank.stream,
                           {.epilogue = epilogue(tensor, 2)});
      rank.comm.launch(kernel(tensor, tensor, 1), DType::f32, rank.stream);
    };
    enqueue();
    const std::size_t before = allocations;
    enqueue();
    CHECK(allocations == before);
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
