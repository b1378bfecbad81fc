#include "runtime/device/backend.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "cache/key.hpp"
#include "jit/shared_by_key.hpp"
#include "runtime/device/sim/machine.hpp"

namespace jitccl::sim {
namespace {

/// A GPU's copy writes whole words, so the host may poll a small record while it arrives.
void move_bytes(void* to, const void* from, std::size_t bytes) {
  std::array<u64, 8> words{};
  if (bytes > sizeof words || (reinterpret_cast<std::uintptr_t>(to) | bytes) % sizeof(u64) != 0) {
    std::memmove(to, from, bytes);
    return;
  }
  std::memcpy(words.data(), from, bytes);
  for (std::size_t i = 0; i < bytes / sizeof(u64); ++i) {
    __atomic_store_n(static_cast<u64*>(to) + i, words.at(i), __ATOMIC_RELAXED);
  }
}

/// A module that one GPU has loaded, for all its ranks and communicators.
struct OnGpu {
  std::mutex mutex;
  std::shared_ptr<LoadedModule> module;
};

class SimDevice final : public Device, public std::enable_shared_from_this<SimDevice> {
 public:
  SimDevice(jit::Family family, int index, u64 seed)
      : info_{.backend = "sim",
              .name = fmt::format("CPU simulator, seed {}", seed),
              .target = jit::simulated(family),
              .uuid = {'s', 'i', 'm', static_cast<char>('0' + index)},
              .index = index,
              .multiprocessors = kMultiprocessors,
              .usable_multiprocessors = kMultiprocessors,
              .clock_ticks_per_ms = 1'000'000},
        host_(machine_.open(
            {.gpu = index, .seed = seed, .overlaps_kernels = capabilities(family).has_pdl})) {}
  ~SimDevice() override { machine_.close(host_); }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] Host& host() const { return *host_; }

  Memory allocate(std::size_t bytes, Transport transport, MemoryUse use) override {
    const bool is_workspace = use == MemoryUse::signals;
    if (is_workspace) machine_.expect_launches(*host_);
    return sim::allocate(
        bytes, transport == Transport::vmm ? transport : Transport::ipc,
        fmt::format("{} device {}", is_workspace ? "the workspace of" : "memory on", info_.index),
        info_.index);
  }
  Memory allocate_host(std::size_t bytes) override {
    return sim::allocate(bytes, Transport::ipc, "mapped host memory");
  }
  ExportedMemory export_memory(void* data, std::size_t bytes) override {
    return sim::export_memory(data, bytes);
  }
  Memory import_memory(const MemoryHandle& handle, int fd) override {
    return sim::import_memory(handle, fd);
  }
  /// No simulated allocation has a neighbour.
  Memory import_side_by_side(std::span<const ExportedMemory> parts) override {
    return sim::import_memory(parts.front().handle, parts.front().fd.get());
  }
  void unmap(const Memory& memory) override { discard(memory.get()); }
  // A file that has lost its pages gets new ones, in all its mappings, when they are touched.
  void map_new(const Memory& /*unmapped*/, MemoryUse /*use*/) override {}
  void map_imported(const Memory& /*unmapped*/, int /*fd*/) override {}
  AllocationRange allocation_of(const void* address) override {
    return sim::allocation_of(address);
  }
  void enable_access_to(Device& /*peer*/) override {}

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    // As with a GPU's pageable memory, the caller may reuse its own as soon as this returns.
    const Mappings mappings = current_mappings();
    const bool waits = !is_device_memory(mappings, to) || !is_device_memory(mappings, from);
    machine_.enqueue(stream, {.host = host_, .action = [=] { move_bytes(to, from, bytes); }},
                     waits);
  }
  void fill(void* to, std::uint32_t word, std::size_t words, Stream stream) override {
    const auto action = [=] { std::fill_n(static_cast<std::uint32_t*>(to), words, word); };
    machine_.enqueue(stream, {.host = host_, .action = action});
  }

  std::vector<Function> load(std::string_view image,
                             std::span<const std::string> entry_points) override {
    const auto held = shared_by_key<OnGpu>(std::pair(info_.index, cache::digest({image})));
    const std::scoped_lock lock(held->mutex);
    if (!held->module) {
      synchronize_all();  // As a GPU does, so that a wrong order of loading shows here too.
      held->module = LoadedModule::load(image);
    }
    const std::shared_ptr<LoadedModule> module(held, held->module.get());
    std::vector<Function> functions;
    for (const std::string& name : entry_points) {
      functions.push_back(std::make_shared<Entry>(module, name));
    }
    return functions;
  }

  void launch(const Launch& launch) override {
    if (launch.blocks < 1 || launch.threads < 1 || launch.threads > 1024) {
      throw Error(ErrorCode::device,
                  fmt::format("cannot launch {} blocks of {} threads; a block has 1 to 1024",
                              launch.blocks, launch.threads));
    }
    Work work{.host = host_,
              .entry = static_cast<Entry*>(launch.function)->shared_from_this(),
              .blocks = static_cast<u32>(launch.blocks),
              .threads = static_cast<u32>(launch.threads),
              .args = std::vector<Work::Line>(launch.args.size() / sizeof(Work::Line) + 1),
              .buffers = {launch.buffers.begin(), launch.buffers.end()},
              .may_start_early = launch.may_start_early};
    std::ranges::copy(launch.args, reinterpret_cast<std::byte*>(work.args.data()));
    machine_.enqueue(launch.stream, std::move(work));
  }

  std::uint64_t capture_id(Stream stream) override { return machine_.capture_id(*host_, stream); }
  void keep_with_graph(Stream stream, std::shared_ptr<void> token) override {
    machine_.enqueue(stream, {.host = host_, .action = [kept = std::move(token)] {}});
  }
  void order(Stream earlier, Stream later) override { machine_.order(*host_, earlier, later); }
  void synchronize(Stream stream) override { machine_.synchronize(*host_, stream); }
  void synchronize_all() override { machine_.synchronize_gpu(*host_); }
  std::unique_ptr<Queue> make_queue() override;

 private:
  Machine& machine_ = Machine::instance();
  DeviceInfo info_;
  Machine::HostPtr host_;
};

class SimQueue final : public Queue {
 public:
  explicit SimQueue(std::shared_ptr<SimDevice> device) : device_(std::move(device)) {}
  ~SimQueue() override { machine_.destroy(stream_); }

  [[nodiscard]] Stream stream() const override { return stream_; }

  void follow(Stream earlier) override { device_->order(earlier, stream_); }
  void lead(Stream later) override { device_->order(stream_, later); }

  Replay capture(const std::function<void()>& enqueue) override {
    machine_.begin_capture(device_->host(), stream_);
    try {
      enqueue();
    } catch (...) {
      machine_.end_capture(device_->host(), stream_);
      throw;
    }
    return [this, graph = machine_.end_capture(device_->host(), stream_)] {
      machine_.replay(device_->host(), graph, stream_);
    };
  }

  std::size_t stamp() override { refuse_timing(); }
  double elapsed_us(std::size_t /*from*/, std::size_t /*to*/) override { refuse_timing(); }

 private:
  [[noreturn]] static void refuse_timing() {
    throw Error(ErrorCode::unsupported, "the simulator has no timing; only a GPU can be timed");
  }

  Machine& machine_ = Machine::instance();
  std::shared_ptr<SimDevice> device_;
  Stream stream_ = machine_.make_stream();
};

std::unique_ptr<Queue> SimDevice::make_queue() {
  return std::make_unique<SimQueue>(shared_from_this());
}

class SimBackend final : public Backend {
 public:
  SimBackend(jit::Family family, u64 seed) : family_(family), seed_(seed) {}

  [[nodiscard]] int device_count() const override { return kGpus; }
  /// It has no driver and no GPU to tell of.
  void describe(BackendSummary& /*summary*/) const override {}

  std::shared_ptr<Device> open(const DeviceRequest& request) override {
    const int index = request.index.value_or(request.local_rank % kGpus);
    if (index < 0 || index >= kGpus) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("there is no device {}. Valid values: 0 to {}", index, kGpus - 1));
    }
    return std::make_shared<SimDevice>(family_, index, seed_);
  }

 private:
  jit::Family family_;
  u64 seed_;
};

}  // namespace
}  // namespace jitccl::sim

std::shared_ptr<jitccl::Backend> jitccl::open_simulator(jit::Family family,
                                                        const Settings& settings) {
  return std::make_shared<sim::SimBackend>(family, settings.sim_seed);
}

jitccl::Stream jitccl::simulated_thread_stream() {
  thread_local const std::shared_ptr<void> kStream(
      sim::Machine::instance().make_stream(),
      [](Stream it) { sim::Machine::instance().destroy(it); });
  return kStream.get();
}
