#pragma once

// The part of the CUDA driver API that HIP mirrors, declared here so that building needs neither
// toolkit. Tests compare every declaration with the vendors' headers.

#include <array>
#include <cstddef>
#include <cstdint>

#include "jit/shared_library.hpp"

namespace jitccl::gpu {

using Handle = void*;  ///< A context, module, function, stream, event or graph.
using AllocationHandle = std::uint64_t;

inline constexpr int kErrorNoDevice = 100;
inline constexpr int kErrorPeerAccessAlreadyEnabled = 704;
inline constexpr int kErrorNotSupported = 801;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kCaptureModeThreadLocal = 1;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr unsigned kHostAllocPortable = 1;
inline constexpr unsigned kHostAllocMapped = 2;
inline constexpr unsigned kIpcLazyEnablePeerAccess = 1;
inline constexpr int kAllocationPinned = 1;
inline constexpr int kHandleTypeFd = 1;
inline constexpr int kLocationDevice = 1;
inline constexpr int kAccessReadWrite = 3;
inline constexpr int kGranularityRecommended = 1;
inline constexpr int kPointerBufferId = 7;
inline constexpr int kPointerRangeSize = 12;
inline constexpr unsigned kUserObjectNoSync = 1;

struct Uuid {
  std::array<char, 16> bytes;
};
struct IpcHandle {
  std::array<char, 64> bytes;
};
struct Location {
  int type = kLocationDevice;
  int id = 0;
};
struct AllocationProperties {
  int type = kAllocationPinned;
  int handle_types = kHandleTypeFd;
  Location location;
  void* win32_metadata = nullptr;
  std::array<unsigned char, 8> flags{};
};
struct AccessDescription {
  Location location;
  int flags = kAccessReadWrite;
};

// X(member, CUDA symbol, HIP symbol, parameters...). All return a status, which is 0 on success.
// clang-format off
#define JITCCL_GPU_FUNCTIONS(X) \
  X(init, cuInit, hipInit, unsigned) \
  X(driver_version, cuDriverGetVersion, hipDriverGetVersion, int*) \
  X(device_count, cuDeviceGetCount, hipGetDeviceCount, int*) \
  X(device_name, cuDeviceGetName, hipDeviceGetName, char*, int, int) \
  X(device_uuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, Uuid*, int) \
  X(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, int*, int, int) \
  X(can_access_peer, cuDeviceCanAccessPeer, hipDeviceCanAccessPeer, int*, int, int) \
  X(synchronize_all, cuCtxSynchronize, hipDeviceSynchronize) \
  X(allocate, cuMemAlloc_v2, hipMalloc, void**, std::size_t) \
  X(free, cuMemFree_v2, hipFree, void*) \
  X(allocate_host, cuMemHostAlloc, hipHostMalloc, void**, std::size_t, unsigned) \
  X(free_host, cuMemFreeHost, hipHostFree, void*) \
  X(address_range, cuMemGetAddressRange_v2, hipMemGetAddressRange, void**, std::size_t*, void*) \
  X(pointer_attribute, cuPointerGetAttribute, hipPointerGetAttribute, void*, int, void*) \
  X(fill, cuMemsetD32Async, hipMemsetD32Async, void*, unsigned, std::size_t, Handle) \
  X(ipc_export, cuIpcGetMemHandle, hipIpcGetMemHandle, IpcHandle*, void*) \
  X(ipc_open, cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, void**, IpcHandle, unsigned) \
  X(ipc_close, cuIpcCloseMemHandle, hipIpcCloseMemHandle, void*) \
  X(vmm_granularity, cuMemGetAllocationGranularity, hipMemGetAllocationGranularity, std::size_t*, const AllocationProperties*, int) \
  X(vmm_create, cuMemCreate, hipMemCreate, AllocationHandle*, std::size_t, const AllocationProperties*, std::uint64_t) \
  X(vmm_retain, cuMemRetainAllocationHandle, hipMemRetainAllocationHandle, AllocationHandle*, void*) \
  X(vmm_release, cuMemRelease, hipMemRelease, AllocationHandle) \
  X(vmm_reserve, cuMemAddressReserve, hipMemAddressReserve, void**, std::size_t, std::size_t, void*, std::uint64_t) \
  X(vmm_unreserve, cuMemAddressFree, hipMemAddressFree, void*, std::size_t) \
  X(vmm_map, cuMemMap, hipMemMap, void*, std::size_t, std::size_t, AllocationHandle, std::uint64_t) \
  X(vmm_unmap, cuMemUnmap, hipMemUnmap, void*, std::size_t) \
  X(vmm_set_access, cuMemSetAccess, hipMemSetAccess, void*, std::size_t, const AccessDescription*, std::size_t) \
  X(vmm_export, cuMemExportToShareableHandle, hipMemExportToShareableHandle, void*, AllocationHandle, int, std::uint64_t) \
  X(vmm_import, cuMemImportFromShareableHandle, hipMemImportFromShareableHandle, AllocationHandle*, void*, int) \
  X(module_load, cuModuleLoadData, hipModuleLoadData, Handle*, const void*) \
  X(module_unload, cuModuleUnload, hipModuleUnload, Handle) \
  X(module_function, cuModuleGetFunction, hipModuleGetFunction, Handle*, Handle, const char*) \
  X(launch, cuLaunchKernel, hipModuleLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**) \
  X(stream_create, cuStreamCreateWithPriority, hipStreamCreateWithPriority, Handle*, unsigned, int) \
  X(stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, Handle) \
  X(stream_synchronize, cuStreamSynchronize, hipStreamSynchronize, Handle) \
  X(stream_wait, cuStreamWaitEvent, hipStreamWaitEvent, Handle, Handle, unsigned) \
  X(event_create, cuEventCreate, hipEventCreateWithFlags, Handle*, unsigned) \
  X(event_destroy, cuEventDestroy_v2, hipEventDestroy, Handle) \
  X(event_record, cuEventRecord, hipEventRecord, Handle, Handle) \
  X(event_elapsed, cuEventElapsedTime, hipEventElapsedTime, float*, Handle, Handle) \
  X(capture_begin, cuStreamBeginCapture_v2, hipStreamBeginCapture, Handle, int) \
  X(capture_end, cuStreamEndCapture, hipStreamEndCapture, Handle, Handle*) \
  X(capture_info, cuStreamGetCaptureInfo, hipStreamGetCaptureInfo, Handle, int*, std::uint64_t*) \
  X(capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, int*) \
  X(captured_graph, cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2, Handle, int*, std::uint64_t*, Handle*, const Handle**, std::size_t*) \
  X(user_object_create, cuUserObjectCreate, hipUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned) \
  X(user_object_release, cuUserObjectRelease, hipUserObjectRelease, Handle, unsigned) \
  X(graph_retain, cuGraphRetainUserObject, hipGraphRetainUserObject, Handle, Handle, unsigned, unsigned) \
  X(graph_destroy, cuGraphDestroy, hipGraphDestroy, Handle) \
  X(graph_instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, Handle*, Handle, std::uint64_t) \
  X(graph_launch, cuGraphLaunch, hipGraphLaunch, Handle, Handle) \
  X(graph_exec_destroy, cuGraphExecDestroy, hipGraphExecDestroy, Handle) \
  X(error_text, cuGetErrorString, hipDrvGetErrorString, int, const char**)
// clang-format on

struct Api;
[[noreturn]] void throw_failure(const Api& api, const char* symbol, int status);
void forget_failure(const Api& api) noexcept;

/// One function of the driver.
template <class... Parameters>
class Call {
 public:
  void bind(const Api& api, void* address, const char* symbol) {
    api_ = &api;
    function_ = reinterpret_cast<int (*)(Parameters...)>(address);
    symbol_ = symbol;
  }
  explicit operator bool() const { return function_ != nullptr; }

  /// Returns the status. A function that the library lacks is not supported.
  int attempt(Parameters... parameters) const noexcept {  // NOLINT(modernize-use-nodiscard)
    if (function_ == nullptr) return kErrorNotSupported;
    const int status = function_(parameters...);
    if (status != 0) forget_failure(*api_);
    return status;
  }
  /// Throws Error{device} unless the status is success, or `also_fine`.
  void check(int status, int also_fine = 0) const {
    if (status != 0 && status != also_fine) throw_failure(*api_, symbol_, status);
  }
  void operator()(Parameters... parameters) const { check(attempt(parameters...)); }

 private:
  const Api* api_ = nullptr;
  int (*function_)(Parameters...) = nullptr;
  const char* symbol_ = nullptr;
};

struct Api {
  enum class Names { cuda, hip };
  Api(const jit::LibrarySearch& search, Names names);
  Api(const Api&) = delete;
  Api& operator=(const Api&) = delete;
  ~Api() = default;

  jit::SharedLibrary library;
  /// HIP keeps a thread's last failure until this is called. Ours are not the caller's to find.
  int (*take_last_error)() = nullptr;
#define JITCCL_MEMBER(member, cuda, hip, ...) Call<__VA_ARGS__> member;
  JITCCL_GPU_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
};

}  // namespace jitccl::gpu
