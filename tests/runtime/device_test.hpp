#pragma once

// Support for the tests that need a device. JITCCL_DEVICE says which; without one they skip.

#include <doctest/doctest.h>

#include <jitccl/jitccl.hpp>
#include <optional>

#include "tests/support/temp_dir.hpp"
#include "tools/harness/batch.hpp"

namespace jitccl::test {

using harness::Batch;
using harness::Buffers;
using harness::Call;
using harness::Data;
using harness::Rank;
using harness::Setup;

/// Reports the test as skipped if there is none.
bool have_device();
#define NEEDS_DEVICE() \
  if (!jitccl::test::have_device()) return

/// Ranks with a small workspace, and a deadline that ends a broken test soon.
Setup setup(int world);
Setup with_short_deadline(Setup setup);
/// Ranks that start with an empty cache in `folder`.
Setup with_cache(Setup ranks, const TempDir& folder);
/// Ranks that have their multiprocessors to themselves. As on separate GPUs, they may use clusters,
/// and their grids wait for a late peer with no barrier before them.
Setup partitioned(Setup ranks);

/// Gives all-reduce a grid so small that, from kTicketBytes of registered memory on, its blocks
/// draw tickets for their work.
void use_tickets(Rank& rank);
inline constexpr std::size_t kTicketBytes = 256 * kKiB;

std::vector<Algorithm> algorithms(Op op = Op::all_reduce);
/// The call under each algorithm of its operation, with plain and with registered buffers.
std::vector<Call> every_way(const Call& call);

/// `every_way` of a small call of each operation other than all-reduce.
std::vector<Call> one_of_each(int world);
inline void append(std::vector<Call>& calls, const std::vector<Call>& more) {
  calls.insert(calls.end(), more.begin(), more.end());
}

void expect_none(const std::vector<harness::Mistake>& mistakes);
/// Runs the calls back to back, and checks every result.
void expect_right(Rank& rank, const std::vector<Call>& calls, bool in_graph = false);
void expect_right(const Setup& setup, const std::vector<Call>& calls, bool in_graph = false);

/// Rank 0 aborts the communicator, and every rank then makes each call once in a graph that it has
/// captured, and once by itself. All outputs must be poisoned, and nothing else written.
void expect_poison_after_abort(Rank& rank, const std::vector<Call>& calls);

/// The Error that `work` throws; the test fails if it throws none.
Error error_of(const std::function<void()>& work);
inline bool mentions(const Error& error, std::string_view text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

/// Passes everything on to another device, so that a test can override one thing.
class DeviceProxy : public Device {
 public:
  explicit DeviceProxy(std::shared_ptr<Device> real) : real_(std::move(real)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return real_->info(); }
  Memory allocate(std::size_t bytes, Transport transport, MemoryUse use) override {
    return real_->allocate(bytes, transport, use);
  }
  Memory allocate_host(std::size_t bytes) override { return real_->allocate_host(bytes); }
  ExportedMemory export_memory(void* data, std::size_t bytes) override {
    return real_->export_memory(data, bytes);
  }
  Memory import_memory(const MemoryHandle& handle, int fd) override {
    return real_->import_memory(handle, fd);
  }
  void enable_access_to(Device& peer) override {
    real_->enable_access_to(*dynamic_cast<DeviceProxy&>(peer).real_);
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    real_->copy(to, from, bytes, stream);
  }
  void fill(void* to, std::uint32_t word, std::size_t words, Stream stream) override {
    real_->fill(to, word, words, stream);
  }
  std::vector<Function> load(std::string_view image, std::span<const std::string> names) override {
    return real_->load(image, names);
  }
  void allow_shared_memory(void* function, std::size_t bytes) override {
    real_->allow_shared_memory(function, bytes);
  }
  void describe(void* map, const Matrix& matrix) override { real_->describe(map, matrix); }
  void launch(const Launch& launch) override { real_->launch(launch); }
  std::uint64_t capture_id(Stream stream) override { return real_->capture_id(stream); }
  void order(Stream earlier, Stream later) override { real_->order(earlier, later); }
  void synchronize(Stream stream) override { real_->synchronize(stream); }
  void synchronize_all() override { real_->synchronize_all(); }
  std::unique_ptr<Queue> make_queue() override { return real_->make_queue(); }
  std::shared_ptr<void> ignore_captures() override { return real_->ignore_captures(); }
  Memory import_side_by_side(std::span<const ExportedMemory> parts) override {
    return real_->import_side_by_side(parts);
  }
  void unmap(const Memory& memory) override { real_->unmap(memory); }
  void map_new(const Memory& unmapped, MemoryUse use) override { real_->map_new(unmapped, use); }
  void map_imported(const Memory& unmapped, int fd) override { real_->map_imported(unmapped, fd); }
  AllocationRange allocation_of(const void* address) override {
    return real_->allocation_of(address);
  }
  void keep_with_graph(Stream stream, std::shared_ptr<void> token) override {
    real_->keep_with_graph(stream, std::move(token));
  }

 private:
  std::shared_ptr<Device> real_;
};

/// Says of itself what `change` makes of the real device's facts.
class Disguised : public DeviceProxy {
 public:
  Disguised(const std::shared_ptr<Device>& real, const std::function<void(DeviceInfo&)>& change)
      : DeviceProxy(real), info_(real->info()) {
    change(info_);
  }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

 private:
  DeviceInfo info_;
};

inline Setup disguised(Setup setup, const std::function<void(DeviceInfo&)>& change) {
  setup.intercept = [=](int /*rank*/, const std::shared_ptr<Device>& real) {
    return std::make_shared<Disguised>(real, change);
  };
  return setup;
}

/// Puts a `Faulty` proxy between one rank and its device.
template <class Faulty>
Setup with_fault(Setup setup, int faulty_rank) {
  setup.intercept = [=](int rank, const std::shared_ptr<Device>& real) -> std::shared_ptr<Device> {
    if (rank == faulty_rank) return std::make_shared<Faulty>(real);
    return std::make_shared<DeviceProxy>(real);
  };
  return setup;
}

}  // namespace jitccl::test
