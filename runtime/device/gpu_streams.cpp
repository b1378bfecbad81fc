#include <future>
#include <mutex>
#include <thread>
#include <tuple>

#include "cache/key.hpp"
#include "jit/shared_by_key.hpp"
#include "runtime/base/log.hpp"
#include "runtime/device/gpu_device.hpp"

namespace jitccl::gpu {
namespace {

/// Machine code in one context, which all its ranks and communicators share.
struct Module {
  std::mutex mutex;
  std::string image;  ///< HIP makes no copy of it, and goes on pointing to it.
  std::shared_ptr<void> handle;
};

/// Names the cause of a long load. The error that ends it would blame a peer.
class LoadWatch {
  static void watch(const std::future<void>& end) {
    if (end.wait_for(std::chrono::seconds(20)) == std::future_status::ready) return;
    log(LogLevel::warning,
        "the driver has not loaded a kernel within 20 s, as it first waits for all running ones. "
        "If one of those is a send or receive whose peer waits for this call, make this call once "
        "before it");
  }

  std::promise<void> end_;
  std::jthread thread_{watch, end_.get_future()};

 public:
  LoadWatch() = default;
  LoadWatch(const LoadWatch&) = delete;
  LoadWatch& operator=(const LoadWatch&) = delete;
  ~LoadWatch() { end_.set_value(); }
};

class GpuQueue final : public Queue {
 public:
  GpuQueue(GpuDevice& device, int priority) : device_(device), api_(device.api()) {
    const GpuDevice::Current current(device_);
    Handle stream = nullptr;
    api_.stream_create(&stream, kStreamNonBlocking, priority);
    stream_ = device_.own(stream, api_.stream_destroy);
  }

  [[nodiscard]] Stream stream() const override { return stream_.get(); }

  void follow(Stream earlier) override { order(earlier, stream()); }
  void lead(Stream later) override { order(stream(), later); }

  Replay capture(const std::function<void()>& enqueue) override {
    const GpuDevice::Current current(device_);
    Handle graph = nullptr;
    api_.capture_begin(stream(), kCaptureModeThreadLocal);
    try {
      enqueue();
    } catch (...) {
      if (api_.capture_end.attempt(stream(), &graph) == 0) api_.graph_destroy.attempt(graph);
      throw;
    }
    api_.capture_end(stream(), &graph);
    const auto owner = device_.own(graph, api_.graph_destroy);
    Handle executable = nullptr;
    api_.graph_instantiate(&executable, graph, 0);
    return [this, owned = device_.own(executable, api_.graph_exec_destroy)] {
      const GpuDevice::Current replaying(device_);
      api_.graph_launch(owned.get(), stream());
    };
  }

  std::size_t stamp() override {
    const GpuDevice::Current current(device_);
    api_.event_record(stamps_.emplace_back(device_.make_event(0)).get(), stream());
    return stamps_.size() - 1;
  }

  double elapsed_us(std::size_t from, std::size_t to) override {
    const GpuDevice::Current current(device_);
    float milliseconds = 0;
    api_.event_elapsed(&milliseconds, stamps_.at(from).get(), stamps_.at(to).get());
    return milliseconds * 1000.0;
  }

 private:
  /// A wait takes what the event holds at the time, so one event serves them all.
  void order(Stream earlier, Stream later) {
    const GpuDevice::Current current(device_);
    if (!event_) event_ = device_.make_event(kEventDisableTiming);
    api_.event_record(event_.get(), earlier);
    api_.stream_wait(later, event_.get(), 0);
  }

  GpuDevice& device_;
  const Api& api_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> event_;
  std::vector<std::shared_ptr<void>> stamps_;
};

}  // namespace

std::unique_ptr<Queue> GpuDevice::make_queue() { return std::make_unique<GpuQueue>(*this, 0); }

std::unique_ptr<Queue> GpuDevice::make_urgent_queue() {
  // Both drivers clamp a priority to their range, in which lower numbers come first.
  return std::make_unique<GpuQueue>(*this, -100);
}

std::shared_ptr<void> GpuDevice::ignore_captures() {
  int mode = kCaptureModeRelaxed;
  api_->capture_mode(&mode);
  return {nullptr, [api = api_, mode](void*) mutable { api->capture_mode.attempt(&mode); }};
}

void GpuDevice::keep_with_graph(Stream stream, std::shared_ptr<void> token) {
  using Token = std::shared_ptr<void>;
  const Current current(*this);
  int status = kCaptureStatusNone;
  Handle graph = nullptr;
  api_->captured_graph(stream, &status, nullptr, &graph, nullptr, nullptr);
  auto held = std::make_unique<Token>(std::move(token));
  Handle object = nullptr;
  api_->user_object_create(
      &object, held.get(), [](void* it) { delete static_cast<Token*>(it); }, 1, kUserObjectNoSync);
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value): the object has it.
  const auto own_reference = own(object, [this](void* it) { api_->user_object_release(it, 1); });
  api_->graph_retain(graph, object, 1, 0);
}

void GpuDevice::while_current(const std::function<void()>& work) {
  const Current current(*this);
  work();
}

std::shared_ptr<void> GpuDevice::make_event(unsigned flags) {
  Handle event = nullptr;
  api_->event_create(&event, flags);
  return own(event, api_->event_destroy);
}

std::vector<Function> GpuDevice::load(std::string_view image,
                                      std::span<const std::string> entry_points) {
  const Current current(*this);
  const auto module =
      shared_by_key<Module>(std::tuple(api_->library.path(), context_id(), cache::digest({image})));
  const std::scoped_lock lock(module->mutex);
  Handle handle = nullptr;
  if (!module->handle) {
    const LoadWatch watch;
    module->image = image;
    api_->module_load(&handle, module->image.data());
    module->handle = own(handle, api_->module_unload);
  }
  std::vector<Function> functions;
  for (const std::string& name : entry_points) {
    // This also forces a lazily loaded function in, which at its first launch could deadlock.
    api_->module_function(&handle, module->handle.get(), name.c_str());
    functions.emplace_back(module, handle);
  }
  return functions;
}

void GpuDevice::launch(const Launch& launch) {
  const Current current(*this);
  void* args = const_cast<std::byte*>(launch.args.data());
  api_->launch(launch.function, launch.blocks, 1, 1, launch.threads, 1, 1, 0, launch.stream, &args,
               nullptr);
}

std::uint64_t GpuDevice::capture_id(Stream stream) {
  const Current current(*this);
  int status = kCaptureStatusNone;
  std::uint64_t id = 0;
  api_->capture_info(stream, &status, &id);
  return status == kCaptureStatusNone ? 0 : id + 1;
}

void GpuDevice::order(Stream earlier, Stream later) {
  const Current current(*this);
  const auto event = make_event(kEventDisableTiming);
  api_->event_record(event.get(), earlier);
  api_->stream_wait(later, event.get(), 0);
}

void GpuDevice::synchronize(Stream stream) {
  const Current current(*this);
  api_->stream_synchronize(stream);
}

void GpuDevice::synchronize_all() {
  const Current current(*this);
  api_->synchronize_all();
}

}  // namespace jitccl::gpu
