#include <fmt/core.h>

#include <jitccl/error.hpp>

#include "runtime/device/gpu_device.hpp"

namespace jitccl::gpu {

GpuBackend::GpuBackend(std::shared_ptr<const Api> api) : api_(std::move(api)) {
  const int status = api_->init.attempt(0);
  api_->init.check(status, kErrorNoDevice);
  if (status == 0) api_->device_count(&device_count_);
}

void GpuBackend::describe(BackendSummary& summary) const {
  summary.library = api_->library.path();
  summary.version = version();
  std::vector<DeviceInfo> located(device_count_);
  std::vector<PciAddress> addresses;
  for (int index = 0; index < device_count_ && device_count_ > 1; ++index) {
    located[index].index = index;
    locate(located[index]);
    addresses.push_back(located[index].address);
  }
  for (int index = 0; index < device_count_; ++index) {
    DeviceSummary& device = summary.devices.emplace_back();
    device.name = device_name(index);
    device.processor = processor(index);
    device.multiprocessors = multiprocessors(index);
    if (device_count_ > 1)
      device.links = [ask = located[index].links_to, addresses] { return ask(addresses); };
    try {
      device.target = jit::parse_target(device.processor);
    } catch (const Error& error) {
      summary.problem = error.what();
    }
    for (int peer = 0; peer < device_count_; ++peer) {
      int reachable = 0;
      if (peer != index) api_->can_access_peer(&reachable, index, peer);
      if (reachable != 0) device.peers.push_back(peer);
    }
  }
}

int GpuBackend::attribute(int index, int which) const {
  int value = 0;
  api_->device_attribute(&value, which, index);
  return value;
}

std::string GpuBackend::device_name(int index) const {
  std::array<char, 256> name{};
  api_->device_name(name.data(), name.size() - 1, index);
  return name.data();
}

DeviceInfo GpuBackend::select(const DeviceRequest& request, std::optional<int> current) const {
  DeviceInfo info;
  if (request.current) current = request.current;
  info.may_be_unchosen = !request.index && current == 0 && device_count_ > 1;
  info.index = request.index.value_or(current.value_or(request.local_rank % device_count_));
  if (info.index < 0 || info.index >= device_count_) {
    throw Error(
        ErrorCode::invalid_argument,
        fmt::format("there is no device {}. Valid values: 0 to {}", info.index, device_count_ - 1));
  }
  info.name = device_name(info.index);
  info.target = jit::parse_target(processor(info.index));
  if (request.family) info.target = jit::with_family(info.target, *request.family);
  Uuid uuid{};
  api_->device_uuid(&uuid, info.index);
  info.uuid = uuid.bytes;
  info.multiprocessors = info.usable_multiprocessors = multiprocessors(info.index);
  locate(info);
  return info;
}

}  // namespace jitccl::gpu
