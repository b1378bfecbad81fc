#include <fmt/core.h>
#include <sys/mman.h>

#include "jit/files.hpp"
#include "runtime/device/cuda_api.hpp"
#include "runtime/device/first_launches.hpp"
#include "runtime/device/gpu_device.hpp"
#include "runtime/device/nvml_api.hpp"

namespace jitccl::cuda {

Api::Api(const Settings& settings)
    : gpu::Api({.what = "the CUDA driver",
                .sonames = {"libcuda.so.1"},
                .variable = "JITCCL_CUDA_DRIVER",
                .chosen = settings.cuda_driver},
               Names::cuda) {
#define JITCCL_REQUIRE(member, symbol, ...) member.bind(*this, library.require(#symbol), #symbol);
#define JITCCL_FIND(member, symbol, ...) member.bind(*this, library.find(#symbol), #symbol);
  JITCCL_CUDA_FUNCTIONS(JITCCL_REQUIRE)
  JITCCL_CUDA_OPTIONAL_FUNCTIONS(JITCCL_FIND)
#undef JITCCL_REQUIRE
#undef JITCCL_FIND
}

namespace {

/// Graphs have had edges for PDL since CUDA 12.3.
constexpr int kCapturesPdl = 12'030;

/// A context, and whatever keeps it alive.
using Context = std::shared_ptr<void>;

class CudaDevice final : public gpu::GpuDevice {
 public:
  CudaDevice(const std::shared_ptr<const Api>& api, DeviceInfo info, Context context)
      : GpuDevice(api, std::move(info)), cuda_(*api), context_(std::move(context)) {}

  /// The pages are not the driver's, which cudaDeviceReset would free under the watchdog.
  Memory allocate_host(std::size_t bytes) override {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    bytes = (bytes + page - 1) / page * page;
    // Shared pages are not copied on a write after fork, which would part them from the GPU's.
    void* const data =
        ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) jit::throw_system_error("allocate host memory", errno);
    const std::shared_ptr<void> pages(data, [bytes](void* first) { ::munmap(first, bytes); });
    const Current current(*this);
    cuda_.register_host(data, bytes, kRegisterPortable | kRegisterMapped);
    return own(static_cast<std::byte*>(data),
               [this, pages](void* first) { cuda_.unregister_host(first); });
  }

  void enable_access_to(Device& peer) override {
    if (peer.info().index == info().index) return;
    const Current current(*this);
    const auto& other = dynamic_cast<CudaDevice&>(peer);
    cuda_.enable_peer_access.check(cuda_.enable_peer_access.attempt(other.context_.get(), 0),
                                   gpu::kErrorPeerAccessAlreadyEnabled);
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const Current current(*this);
    cuda_.copy(to, from, bytes, stream);
  }

  void allow_shared_memory(void* function, std::size_t bytes) override {
    const Current current(*this);
    cuda_.set_function_attribute(function, kFunctionMaxDynamicSharedBytes, static_cast<int>(bytes));
  }

  void describe(void* map, const Matrix& matrix) override {
    if (!capabilities(info().target.family).has_tma) return;
    const Current current(*this);
    constexpr std::uint32_t kSlab = 128;
    const bool is_deep = matrix.slabs > 1;
    const std::array<std::uint64_t, 3> extents{is_deep ? kSlab : matrix.row_bytes, matrix.rows,
                                               matrix.row_bytes / kSlab};
    const std::array<std::uint64_t, 2> strides{matrix.row_bytes, kSlab};
    const std::array<std::uint32_t, 3> box{kSlab, static_cast<std::uint32_t>(matrix.box_rows),
                                           static_cast<std::uint32_t>(matrix.slabs)};
    const std::array<std::uint32_t, 3> steps{1, 1, 1};
    cuda_.describe_tensor(static_cast<TensorMap*>(map), kTensorOfBytes, is_deep ? 3 : 2,
                          const_cast<void*>(matrix.data), extents.data(), strides.data(),
                          box.data(), steps.data(), kTensorNotInterleaved, kTensorSwizzle128,
                          kTensorPromote256, kTensorFillZeros);
  }

  void launch(const Launch& launch) override {
    const Current current(*this);
    std::array<LaunchAttribute, 2> attributes;
    unsigned count = 0;
    const bool is_captured = capture_id(launch.stream) != 0;
    if (has_pdl_ && launch.may_start_early &&
        (!is_captured || info().cuda_version >= kCapturesPdl)) {
      attributes[count++] = {.id = kLaunchProgrammaticSerialization, .value = {1}};
    }
    if (launch.cluster > 1) {
      attributes[count++] = {.id = kLaunchClusterDimension, .value = {launch.cluster, 1, 1}};
    }
    const LaunchConfig config{.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                              .block = {static_cast<unsigned>(launch.threads), 1, 1},
                              .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                              .stream = launch.stream,
                              .attributes = attributes.data(),
                              .attribute_count = count};
    void* args = const_cast<std::byte*>(launch.args.data());
    // A captured launch runs nothing, and asking for the stream's id would spoil the capture.
    const auto turn = is_captured ? std::unique_lock<std::timed_mutex>() : take_turn(launch.stream);
    cuda_.launch_with_attributes(&config, launch.function, &args, nullptr);
  }

 protected:
  /// NCCL can then register the memory with the network, as it does in graphs.
  [[nodiscard]] gpu::AllocationProperties properties() const override {
    int has_rdma = 0;
    cuda_.device_attribute(&has_rdma, kAttributeRdmaWithVmm, info().index);
    gpu::AllocationProperties wanted = GpuDevice::properties();
    wanted.flags[kFlagRdmaCapable] = has_rdma != 0 ? 1 : 0;
    return wanted;
  }

  void copy_rows_at_once(const RowCopy& what, Stream stream) override {
    const Copy2d copy{.from = {.address = what.from, .pitch = what.from_pitch},
                      .to = {.address = what.to, .pitch = what.to_pitch},
                      .bytes = what.bytes,
                      .rows = what.rows};
    cuda_.copy_2d(&copy, stream);
  }

  /// After cudaDeviceReset the primary context has its old handle, but a new id and no modules.
  [[nodiscard]] ContextId context_id() const override {
    std::uint64_t id = 0;
    cuda_.context_id.attempt(context_.get(), &id);  // A green context may have none of its own.
    return {context_.get(), id};
  }

  [[nodiscard]] std::intptr_t enter() const override {
    Handle current = nullptr;
    cuda_.get_context(&current);
    if (current == context_.get()) return 0;
    cuda_.push_context(context_.get());
    return 1;
  }

  void leave(std::intptr_t pushed) const noexcept override {
    Handle popped = nullptr;
    if (pushed != 0) cuda_.pop_context.attempt(&popped);
  }

 private:
  [[nodiscard]] std::unique_lock<std::timed_mutex> take_turn(Stream stream) {
    std::uint64_t id = 0;
    cuda_.stream_id(stream, &id);
    return turns_.take(id);
  }

  const Api& cuda_;
  Context context_;
  bool has_pdl_ = info().target.capabilities().has_pdl;
  FirstLaunches turns_{info().index};
};

class CudaBackend final : public gpu::GpuBackend {
 public:
  CudaBackend(const std::shared_ptr<const Api>& api, Settings settings)
      : GpuBackend(api), api_(api), settings_(std::move(settings)) {}

  std::shared_ptr<Device> open(const DeviceRequest& request) override {
    Handle current = nullptr;
    api_->get_context(&current);
    std::optional<int> current_index;
    if (current != nullptr) api_->context_device(&current_index.emplace());
    const DeviceInfo info = select(request, current_index);
    const Context primary = retain_primary(info.index);
    // The caller's streams and buffers belong to the caller's context, primary or not.
    return wrap(info, info.index == current_index ? Context(primary, current) : primary);
  }

  std::vector<std::shared_ptr<Device>> open_partitions(const DeviceRequest& request,
                                                       int parts) override {
    if (!api_->green_create) return {};
    const DeviceInfo info = select(request, std::nullopt);
    const Context primary = retain_primary(info.index);
    std::vector<std::shared_ptr<Device>> devices;
    for (Resource& part : split(info, parts)) {
      Handle description = nullptr;
      Handle green = nullptr;
      Handle context = nullptr;
      api_->describe_resource(&description, &part, 1);
      api_->green_create(&green, description, info.index, kGreenContextDefaultStream);
      const Context owner(
          green, [api = api_, primary](Handle owned) { api->green_destroy.attempt(owned); });
      api_->green_as_context(&context, green);
      devices.push_back(wrap(info, Context(owner, context)));
    }
    return devices;
  }

 protected:
  [[nodiscard]] std::string version() const override {
    int number = 0;
    api_->driver_version(&number);
    return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  }
  [[nodiscard]] std::string processor(int index) const override {
    return fmt::format("{}.{}", attribute(index, kAttributeCapabilityMajor),
                       attribute(index, kAttributeCapabilityMinor));
  }
  [[nodiscard]] int multiprocessors(int index) const override {
    return attribute(index, kAttributeMultiprocessors);
  }
  void locate(DeviceInfo& info) const override {
    PciAddress text{};
    api_->device_address(text.data(), text.size() - 1, info.index);
    info.address = pci_address(text.data());
    info.links_to = [settings = settings_, own = info.address](std::span<const PciAddress> peers) {
      return nvml::links_of(settings, own, peers);
    };
  }

 private:
  [[nodiscard]] Context retain_primary(int index) const {
    Handle context = nullptr;
    api_->primary_retain(&context, index);
    return {context, [api = api_, index, born = Birthplace()](Handle) {
              if (born.is_here()) api->primary_release.attempt(index);
            }};
  }

  [[nodiscard]] std::shared_ptr<Device> wrap(DeviceInfo info, Context context) const {
    info.backend = "cuda";
    api_->driver_version(&info.cuda_version);
    info.clock_ticks_per_ms = 1'000'000;
    info.prefers_vmm = true;  // Such memory outlives its owner for as long as a peer maps it.
    int has_mps = 1;          // Drivers before CUDA 12.3 cannot say.
    api_->device_attribute.attempt(&has_mps, kAttributeMpsEnabled, info.index);
    info.is_time_sliced = has_mps == 0;
    Resource resource{};
    if (api_->context_resource &&
        api_->context_resource.attempt(context.get(), &resource, kResourceMultiprocessors) == 0) {
      info.usable_multiprocessors = static_cast<int>(resource.multiprocessors);
    }
    return std::make_shared<CudaDevice>(api_, std::move(info), std::move(context));
  }

  /// Prefers parts that can launch clusters, which come in multiples of 8 multiprocessors.
  [[nodiscard]] std::vector<Resource> split(const DeviceInfo& info, int parts) const {
    Resource whole{};
    api_->device_resource(info.index, &whole, kResourceMultiprocessors);
    for (const unsigned flags : {0U, kSplitIgnoringClusters}) {
      std::vector<Resource> resources(parts);
      unsigned made = parts;
      Resource rest{};
      const unsigned each = whole.multiprocessors / parts / 8 * 8;
      if (api_->split_resource.attempt(resources.data(), &made, &whole, &rest, flags, each) == 0 &&
          made == resources.size()) {
        return resources;
      }
    }
    return {};
  }

  std::shared_ptr<const Api> api_;
  Settings settings_;
};

}  // namespace
}  // namespace jitccl::cuda

std::shared_ptr<jitccl::Backend> jitccl::open_cuda(const Settings& settings) {
  return std::make_shared<cuda::CudaBackend>(std::make_shared<cuda::Api>(settings), settings);
}

int jitccl::installed_cuda_version(const Settings& settings) {
  int version = 0;
  try {
    cuda::Api(settings).driver_version(&version);
  } catch (const Error&) {
    return 0;
  }
  return version;
}
