#pragma once

// The part of the HIP runtime API that the CUDA driver does not mirror.

#include "runtime/base/environment.hpp"
#include "runtime/device/gpu_api.hpp"

namespace jitccl::hip {

using gpu::Handle;

inline constexpr int kErrorInvalidValue = 1;
inline constexpr int kAttributeMultiprocessors = 63;
inline constexpr int kAttributeWallClockKilohertz = 10017;
inline constexpr int kCopyByAddress = 4;
inline constexpr unsigned kMallocUncached = 3;
inline constexpr int kAllocationUncached = 0x4000'0000;  ///< Since ROCm 7.

/// The layout that ROCm 6.0 fixed, and that hipGetDevicePropertiesR0600 fills in every release.
struct alignas(8) Properties {
  std::array<char, 1160> before;
  std::array<char, 256> gcn_arch_name;
  std::array<char, 56> after;
};

// X(member, symbol, parameters...)
// clang-format off
#define JITCCL_HIP_FUNCTIONS(X) \
  X(get_device, hipGetDevice, int*) \
  X(set_device, hipSetDevice, int) \
  X(device_properties, hipGetDevicePropertiesR0600, Properties*, int) \
  X(device_address, hipDeviceGetPCIBusId, char*, int, int) \
  X(link_type, hipExtGetLinkTypeAndHopCount, int, int, std::uint32_t*, std::uint32_t*) \
  X(enable_peer_access, hipDeviceEnablePeerAccess, int, unsigned) \
  X(allocate_with_flags, hipExtMallocWithFlags, void**, std::size_t, unsigned) \
  X(vmm_get_access, hipMemGetAccess, std::uint64_t*, const gpu::Location*, void*) \
  X(copy_2d, hipMemcpy2DAsync, void*, std::size_t, const void*, std::size_t, std::size_t, std::size_t, int, Handle) \
  X(copy, hipMemcpyAsync, void*, const void*, std::size_t, int, Handle)
// clang-format on

struct Release {
  int major = 0;
  int minor = 0;
  auto operator<=>(const Release&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// Where the runtime is looked for. One that the program has loaded comes first.
jit::LibrarySearch library_search(const Settings& settings);

struct Api : gpu::Api {
  explicit Api(const Settings& settings);

#define JITCCL_MEMBER(member, symbol, ...) gpu::Call<__VA_ARGS__> member;
  JITCCL_HIP_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
  Release release;
};

/// An open runtime, and whether the program had loaded it before jitccl did.
struct Runtime {
  std::shared_ptr<const Api> api;
  bool used_by_program = false;
};
Runtime open_runtime(const Settings& settings);

}  // namespace jitccl::hip
