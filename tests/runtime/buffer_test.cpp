#include <numeric>
#include <random>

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

TEST_CASE("among ranges that overlap and nest, every rank finds the oldest that is in use") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    constexpr std::size_t kRoom = 1 << 16;
    const Memory memory = rank.engine.device->allocate(2 * kRoom, Transport::ipc, MemoryUse::data);
    std::byte* const base = memory.get() + std::ptrdiff_t{1040} * rank.index();
    std::mt19937 random(1);
    const auto draw = [&] {
      const std::size_t start = random() % kRoom / 8 * 8;
      return std::pair(base + start, std::min(random() % (2U << random() % 14), kRoom - start));
    };
    std::vector<Buffer> buffers;
    for (int round = 0; round < 4; ++round) {
      for (int i = 0; i < 60; ++i) {
        const auto [data, bytes] = draw();
        buffers.push_back(rank.comm.register_buffer(data, bytes));
      }
      for (int i = 0; i < 15; ++i) buffers[random() % buffers.size()] = {};
      int found = 0;
      for (int i = 0; i < 2000; ++i) {
        const auto range = draw();
        const auto oldest = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
          const auto offset =
              static_cast<std::size_t>(range.first - static_cast<std::byte*>(buffer.data()));
          return offset < buffer.size() && offset + range.second <= buffer.size() &&
                 (range.first - base) % kPackBytes == 0;
        });
        const RegisteredSlice place = rank.engine.buffers.find(range.first, range.second);
        CHECK(place.buffer_id == (oldest == buffers.end() ? 0 : oldest - buffers.begin() + 1));
        if (!place) continue;
        CHECK(place.region->on[rank.index()].get() + place.offset == range.first);
        ++found;
      }
      CHECK(found > 100);
    }
    rank.barrier();
  });
}

TEST_CASE("thousands of buffers are found, and given back in one step") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    constexpr std::size_t kBuffers = 5000;
    const BufferTable& table = rank.engine.buffers;
    const Memory memory =
        rank.engine.device->allocate(kBuffers * 48, Transport::ipc, MemoryUse::data);
    const std::size_t before = table.own_memory().size();
    std::vector<Buffer> buffers(kBuffers);
    for (std::size_t i = 0; i < kBuffers; ++i)
      buffers[i] = rank.comm.register_buffer(memory.get() + i * 48, 48);
    CHECK(std::ranges::all_of(buffers, [&](const Buffer& buffer) {
      return table.find(static_cast<std::byte*>(buffer.data()) + 32, 16).offset == 32;
    }));
    if (rank.index() == 0) buffers.clear();
    rank.comm.reclaim();
    CHECK(table.own_memory().size() == before + kBuffers);
    buffers.clear();
    rank.comm.reclaim();
    CHECK(table.own_memory().size() == before);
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
