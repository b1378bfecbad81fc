// The stand-in's devices, errors and faults.

#include <mutex>
#include <utility>

#include "tests/drivers/fake_hip_core.hpp"

namespace jitccl::test::fake {
namespace {

struct Refusal : std::exception {
  explicit Refusal(int code) : status(code) {}
  int status;
};

thread_local int last_error = 0;

bool is_fault_due(const char* function) {
  Fault& fault = state().fault;
  if (fault.function != function) return false;
  if (fault.thread != std::thread::id() && fault.thread != std::this_thread::get_id()) return false;
  const bool due = fault.calls++ == fault.only_call || fault.only_call < 0;
  fault.fired = fault.fired || due;
  return due;
}

int run(const char* function, const std::function<void()>& body, bool despite_fault) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  state().called.insert(function);
  try {
    const bool faulty = is_fault_due(function);
    if (!faulty || despite_fault) body();
    require(!faulty, kErrorInjected);
    return 0;
  } catch (const Refusal& refusal) {
    // As from ROCm 7 on, later successes do not clear it.
    return last_error = refusal.status;
  }
}

const Gpu& gpu_at(int device) {
  require(!state().gpus.empty(), gpu::kErrorNoDevice);
  require(device >= 0 && std::cmp_less(device, state().gpus.size()), kErrorInvalidDevice);
  return state().gpus[device];
}

void put(char* to, std::size_t room, const std::string& text) { to[text.copy(to, room - 1)] = 0; }

}  // namespace

State& state() {
  static State instance;
  return instance;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

int serve(const char* function, const std::function<void()>& body) {
  return run(function, body, false);
}
int serve_release(const char* function, const std::function<void()>& body) {
  return run(function, body, true);
}

void require(bool holds, int status) {
  if (!holds) throw Refusal(status);
}

void forbid(bool happens, const std::string& misuse) {
  if (happens) state().misuses.push_back(misuse);
  require(!happens);
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

State* fake_hip_state() { return &state(); }

int hipGetLastError() { return std::exchange(last_error, 0); }

int hipDrvGetErrorString(int status, const char** text) {
  *text = status == kErrorInjected ? "injected fault" : "refused";
  return 0;
}

int hipInit(unsigned flags) {
  return serve(__func__, [&] {
    gpu_at(0);
    require(flags == 0);
  });
}

int hipDriverGetVersion(int* version) {
  return serve(__func__, [&] { *version = state().version; });
}

int hipGetDeviceCount(int* count) {
  return serve(__func__, [&] { *count = static_cast<int>(state().gpus.size()); });
}

int hipGetDevice(int* device) {
  return serve(__func__, [&] { *device = current_device(); });
}

int hipSetDevice(int device) {
  return serve(__func__, [&] {
    gpu_at(device);
    current_device() = device;
  });
}

int hipDeviceGetName(char* name, int room, int device) {
  return serve(__func__, [&] {
    gpu_at(device);
    put(name, room, "Stand-in " + std::to_string(device));
  });
}

int hipDeviceGetUuid(gpu::Uuid* uuid, int device) {
  return serve(__func__, [&] {
    *uuid = {};
    gpu_at(device).uuid.copy(uuid->bytes.data(), uuid->bytes.size());
  });
}

// The devices pose as the partitions of one GPU, which differ in the PCI function alone.
int hipDeviceGetPCIBusId(char* address, int room, int device) {
  return serve(__func__, [&] {
    require(room > 12);
    put(address, room, "0000:03:00." + std::to_string(device));
  });
}

int hipGetDevicePropertiesR0600(hip::Properties* properties, int device) {
  return serve(__func__, [&] {
    auto& name = properties->gcn_arch_name;
    put(name.data(), name.size(), gpu_at(device).arch);
  });
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  return serve(__func__, [&] {
    const bool is_clock = attribute == hip::kAttributeWallClockKilohertz;
    require(is_clock || attribute == hip::kAttributeMultiprocessors);
    *value = is_clock ? gpu_at(device).clock_kilohertz : gpu_at(device).multiprocessors;
  });
}

int hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return serve(__func__, [&] { *can = device != peer && state().peers_reachable ? 1 : 0; });
}

int hipExtGetLinkTypeAndHopCount(int device, int peer, std::uint32_t* type, std::uint32_t* hops) {
  return serve(__func__, [&] {
    gpu_at(peer);
    require(device != peer);
    *type = state().pcie_pairs.contains(std::minmax(device, peer)) ? 2 : 4;
    *hops = 1;
  });
}

int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == 0);
    require(peer != current_device() && state().peers_reachable, kErrorInvalidDevice);
    require(state().peer_access.emplace(current_device(), peer).second,
            gpu::kErrorPeerAccessAlreadyEnabled);
  });
}

int hipDeviceSynchronize() {
  return serve(__func__, [] { forbid(is_capturing(), "a wait for the device during capture"); });
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace jitccl::test::fake
