#include <numeric>

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

constexpr std::size_t kCount = 5000;
constexpr std::size_t kBytes = kCount * sizeof(int);

void expect_sum_in_place(Rank& rank, void* data) {
  std::vector<int> values(kCount);
  std::iota(values.begin(), values.end(), rank.index() * 1000);
  rank.comm.copy(data, values.data(), kBytes, rank.stream);
  rank.comm.synchronize(rank.stream);
  rank.comm.all_reduce(data, data, kCount, DType::i32, rank.stream,
                       {.algorithm = Algorithm::two_stage});
  rank.comm.synchronize(rank.stream);
  rank.comm.copy(values.data(), data, kBytes, rank.stream);
  rank.comm.synchronize(rank.stream);
  std::vector<int> expected(kCount);
  for (std::size_t i = 0; i < kCount; ++i) expected[i] = 1000 + 2 * static_cast<int>(i);
  CHECK(values == expected);
  rank.barrier();
}

/// Exports the workspace, and nothing after it.
class ExportingOnce : public DeviceProxy {
 public:
  using DeviceProxy::DeviceProxy;
  ExportedMemory export_memory(void* data, std::size_t bytes) override {
    if (std::exchange(used_, true)) throw Error(ErrorCode::device, "cannot export this");
    return DeviceProxy::export_memory(data, bytes);
  }

 private:
  bool used_ = false;
};

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("a range of the caller's own memory can be registered") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    for (const Transport kind : {Transport::ipc, Transport::vmm}) {
      const Memory memory = rank.engine.device->allocate(2 * kBytes, kind, MemoryUse::data);
      // Ranks may have it at different places in their allocations, but only aligned alike.
      for (const std::size_t step : {256, 4}) {
        std::byte* const data = memory.get() + step * (rank.index() + 1);
        const Buffer buffer = rank.comm.register_buffer(data, kBytes);
        CHECK(buffer.is_shared() == (step == 256));
        CHECK(static_cast<bool>(rank.engine.buffers.find(data, kBytes)) == (step == 256));
        expect_sum_in_place(rank, data);
      }
      rank.comm.reclaim();
    }
  });
}

TEST_CASE("memory that one rank cannot share stays plain on all") {
  NEEDS_DEVICE();
  harness::run_ranks(with_fault<ExportingOnce>(setup(2), 1), [](Rank& rank) {
    const Memory memory = rank.engine.device->allocate(kBytes, Transport::ipc, MemoryUse::data);
    const Buffer buffer = rank.comm.register_buffer(memory.get(), kBytes);
    CHECK_FALSE(buffer.is_shared());
    expect_sum_in_place(rank, buffer.data());
  });
}

TEST_CASE("a buffer is given back once every rank has dropped it") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    Buffer buffer = rank.comm.allocate(kBytes);
    const std::weak_ptr memory =
        rank.engine.buffers.find(buffer.data(), kBytes).region->on[rank.index()];
    if (rank.index() == 0) buffer = {};
    rank.comm.reclaim();
    CHECK_FALSE(memory.expired());
    buffer = {};
    rank.comm.reclaim();
    CHECK(memory.expired());
  });
}

TEST_CASE("a buffer outlives its communicator") {
  NEEDS_DEVICE();
  const Buffer buffer = Communicator::join(Communicator::unique_group(), 0, 1).allocate(kBytes);
  auto comm = Communicator::join(Communicator::unique_group(), 0, 1);
  const int written = 42;
  int read = 0;
  comm.copy(buffer.data(), &written, sizeof written, nullptr);
  comm.all_reduce(buffer.data(), buffer.data(), 1, DType::i32, nullptr);
  comm.copy(&read, buffer.data(), sizeof read, nullptr);
  comm.synchronize(nullptr);
  CHECK(read == written);
}

TEST_SUITE_END();

}  // namespace jitccl::test
