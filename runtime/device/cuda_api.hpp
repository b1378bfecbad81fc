#pragma once

// The part of the CUDA driver API that HIP does not mirror.

#include "runtime/base/environment.hpp"
#include "runtime/device/gpu_api.hpp"
#include "templates/gemm_abi.cuh"

namespace jitccl::cuda {

using gpu::Handle;

inline constexpr int kAttributeMultiprocessors = 16;
inline constexpr int kAttributeCapabilityMajor = 75;
inline constexpr int kAttributeCapabilityMinor = 76;
inline constexpr int kAttributeRdmaWithVmm = 110;
inline constexpr int kAttributeMpsEnabled = 133;
/// The place of gpuDirectRDMACapable among the flags of an allocation.
inline constexpr int kFlagRdmaCapable = 1;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr unsigned kRegisterPortable = 1;
inline constexpr unsigned kRegisterMapped = 2;
inline constexpr int kMemoryUnified = 4;
inline constexpr int kTensorOfBytes = 0;
inline constexpr int kTensorNotInterleaved = 0;
inline constexpr int kTensorSwizzle128 = 3;
inline constexpr int kTensorPromote256 = 3;
inline constexpr int kTensorFillZeros = 0;
inline constexpr int kLaunchClusterDimension = 4;
inline constexpr int kLaunchProgrammaticSerialization = 6;
inline constexpr int kResourceMultiprocessors = 1;
inline constexpr unsigned kSplitIgnoringClusters = 1;
inline constexpr unsigned kGreenContextDefaultStream = 1;

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};
struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
struct CopySide {
  std::size_t x = 0;
  std::size_t y = 0;
  int memory_type = kMemoryUnified;
  const void* host = nullptr;
  const void* address = nullptr;
  Handle array = nullptr;
  std::size_t pitch = 0;
};

struct Copy2d {
  CopySide from;
  CopySide to;
  std::size_t bytes;
  std::size_t rows;
};

struct alignas(8) Resource {
  int type;
  std::array<unsigned char, 92> internal;
  unsigned multiprocessors;
  std::array<unsigned char, 44> rest;
};

// X(member, symbol, parameters...)
// clang-format off
#define JITCCL_CUDA_FUNCTIONS(X) \
  X(primary_retain, cuDevicePrimaryCtxRetain, Handle*, int) \
  X(primary_release, cuDevicePrimaryCtxRelease_v2, int) \
  X(get_context, cuCtxGetCurrent, Handle*) \
  X(push_context, cuCtxPushCurrent_v2, Handle) \
  X(pop_context, cuCtxPopCurrent_v2, Handle*) \
  X(context_device, cuCtxGetDevice, int*) \
  X(enable_peer_access, cuCtxEnablePeerAccess, Handle, unsigned) \
  X(stream_id, cuStreamGetId, Handle, std::uint64_t*) \
  X(copy, cuMemcpyAsync, void*, const void*, std::size_t, Handle) \
  X(copy_2d, cuMemcpy2DAsync_v2, const Copy2d*, Handle) \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int) \
  X(describe_tensor, cuTensorMapEncodeTiled, TensorMap*, int, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*, const std::uint32_t*, const std::uint32_t*, int, int, int, int) \
  X(launch_with_attributes, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)

// A driver that lacks these still serves the commands that launch nothing. Green contexts came with
// CUDA 12.4, and only the benchmarks need them.
#define JITCCL_CUDA_OPTIONAL_FUNCTIONS(X) \
  X(context_id, cuCtxGetId, Handle, std::uint64_t*) \
  X(device_address, cuDeviceGetPCIBusId, char*, int, int) \
  X(register_host, cuMemHostRegister_v2, void*, std::size_t, unsigned) \
  X(unregister_host, cuMemHostUnregister, void*) \
  X(context_resource, cuCtxGetDevResource, Handle, Resource*, int) \
  X(device_resource, cuDeviceGetDevResource, int, Resource*, int) \
  X(split_resource, cuDevSmResourceSplitByCount, Resource*, unsigned*, const Resource*, Resource*, unsigned, unsigned) \
  X(describe_resource, cuDevResourceGenerateDesc, Handle*, Resource*, unsigned) \
  X(green_create, cuGreenCtxCreate, Handle*, Handle, int, unsigned) \
  X(green_destroy, cuGreenCtxDestroy, Handle) \
  X(green_as_context, cuCtxFromGreenCtx, Handle*, Handle)
// clang-format on

struct Api : gpu::Api {
  explicit Api(const Settings& settings);

#define JITCCL_MEMBER(member, symbol, ...) gpu::Call<__VA_ARGS__> member;
  JITCCL_CUDA_FUNCTIONS(JITCCL_MEMBER)
  JITCCL_CUDA_OPTIONAL_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
};

}  // namespace jitccl::cuda
