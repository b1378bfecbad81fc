// The CUDA declarations against a toolkit's header and its stub of the driver.

#include "runtime/device/cuda_api.hpp"
#include "tests/drivers/abi.hpp"
#include "tests/support/skip.hpp"

#ifdef CUDA_STUB
#include <cuda.h>

COUNTERPART(jitccl::gpu::Uuid, CUuuid);
COUNTERPART(jitccl::gpu::IpcHandle, CUipcMemHandle);
COUNTERPART(jitccl::gpu::Location, CUmemLocation);
COUNTERPART(jitccl::gpu::AllocationProperties, CUmemAllocationProp);
COUNTERPART(jitccl::gpu::AccessDescription, CUmemAccessDesc);
COUNTERPART(jitccl::cuda::LaunchAttribute, CUlaunchAttribute);
COUNTERPART(jitccl::cuda::LaunchConfig, CUlaunchConfig);
COUNTERPART(jitccl::cuda::Copy2d, CUDA_MEMCPY2D);
COUNTERPART(jitccl::cuda::Resource, CUdevResource);
COUNTERPART(jitccl::TensorMap, CUtensorMap);
#endif

namespace jitccl::test {

TEST_CASE("the CUDA declarations agree with the toolkit" * doctest::test_suite("cuda headers")) {
#ifndef CUDA_STUB
  skip("no CUDA toolkit of version 12.5 or later was found");
#else
  Settings settings;
  settings.cuda_driver = CUDA_STUB;
  const cuda::Api api(settings);
#define OWN(member, symbol, ...) \
  CHECK(bool{api.member});       \
  SAME_CALL(cuda::Api, member, symbol)
  JITCCL_GPU_FUNCTIONS(OWN)
  JITCCL_CUDA_FUNCTIONS(OWN)
  JITCCL_CUDA_OPTIONAL_FUNCTIONS(OWN)

  abi::Compared compared;
  SAME_VALUE(gpu::kErrorNoDevice, CUDA_ERROR_NO_DEVICE);
  SAME_VALUE(gpu::kErrorPeerAccessAlreadyEnabled, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  SAME_VALUE(gpu::kErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED);
  SAME_VALUE(gpu::kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  SAME_VALUE(gpu::kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
  SAME_VALUE(gpu::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  SAME_VALUE(gpu::kCaptureModeThreadLocal, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  SAME_VALUE(gpu::kCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE);
  SAME_VALUE(gpu::kHostAllocPortable, CU_MEMHOSTALLOC_PORTABLE);
  SAME_VALUE(gpu::kHostAllocMapped, CU_MEMHOSTALLOC_DEVICEMAP);
  SAME_VALUE(gpu::kIpcLazyEnablePeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  SAME_VALUE(gpu::kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED);
  SAME_VALUE(gpu::kHandleTypeFd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  SAME_VALUE(gpu::kPointerBufferId, CU_POINTER_ATTRIBUTE_BUFFER_ID);
  SAME_VALUE(gpu::kPointerRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
  SAME_VALUE(gpu::kUserObjectNoSync, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  SAME_VALUE(gpu::kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE);
  SAME_VALUE(gpu::kAccessReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  SAME_VALUE(gpu::kGranularityRecommended, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  SAME_VALUE(cuda::kAttributeMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  SAME_VALUE(cuda::kAttributeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  SAME_VALUE(cuda::kAttributeMpsEnabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
  SAME_VALUE(cuda::kAttributeRdmaWithVmm,
             CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  SAME_VALUE(cuda::kAttributeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  SAME_VALUE(cuda::kLaunchProgrammaticSerialization,
             CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  SAME_VALUE(cuda::kLaunchClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  SAME_VALUE(cuda::kRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE);
  SAME_VALUE(cuda::kRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP);
  SAME_VALUE(cuda::kFunctionMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  SAME_VALUE(cuda::kMemoryUnified, CU_MEMORYTYPE_UNIFIED);
  SAME_VALUE(cuda::kTensorOfBytes, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  SAME_VALUE(cuda::kTensorNotInterleaved, CU_TENSOR_MAP_INTERLEAVE_NONE);
  SAME_VALUE(cuda::kTensorSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
  SAME_VALUE(cuda::kTensorPromote256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  SAME_VALUE(cuda::kTensorFillZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  SAME_VALUE(cuda::kResourceMultiprocessors, CU_DEV_RESOURCE_TYPE_SM);
  SAME_VALUE(cuda::kSplitIgnoringClusters, CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING);
  SAME_VALUE(cuda::kGreenContextDefaultStream, CU_GREEN_CTX_DEFAULT_STREAM);

  SAME_SIZE(gpu::Uuid);
  SAME_SIZE(gpu::IpcHandle);
  SAME_SIZE(gpu::Location);
  SAME_FIELD(gpu::Location, type, type);
  SAME_FIELD(gpu::Location, id, id);
  SAME_SIZE(gpu::AllocationProperties);
  SAME_FIELD(gpu::AllocationProperties, type, type);
  SAME_FIELD(gpu::AllocationProperties, handle_types, requestedHandleTypes);
  SAME_FIELD(gpu::AllocationProperties, location, location);
  SAME_FIELD(gpu::AllocationProperties, win32_metadata, win32HandleMetaData);
  SAME_FIELD(gpu::AllocationProperties, flags, allocFlags);
  SAME_VALUE(cuda::kFlagRdmaCapable,
             offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable) -
                 offsetof(CUmemAllocationProp, allocFlags));
  SAME_SIZE(gpu::AccessDescription);
  SAME_FIELD(gpu::AccessDescription, location, location);
  SAME_FIELD(gpu::AccessDescription, flags, flags);
  SAME_SIZE(cuda::LaunchAttribute);
  SAME_FIELD(cuda::LaunchAttribute, id, id);
  SAME_FIELD(cuda::LaunchAttribute, value, value);
  SAME_SIZE(cuda::LaunchConfig);
  CHECK(offsetof(cuda::LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
  CHECK(offsetof(cuda::LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
  SAME_FIELD(cuda::LaunchConfig, shared_bytes, sharedMemBytes);
  SAME_FIELD(cuda::LaunchConfig, stream, hStream);
  SAME_FIELD(cuda::LaunchConfig, attributes, attrs);
  SAME_FIELD(cuda::LaunchConfig, attribute_count, numAttrs);
  SAME_SIZE(cuda::Copy2d);
  compared.add("CopySide");
  SAME_FIELD(cuda::Copy2d, from.memory_type, srcMemoryType);
  SAME_FIELD(cuda::Copy2d, from.address, srcDevice);
  SAME_FIELD(cuda::Copy2d, from.pitch, srcPitch);
  SAME_FIELD(cuda::Copy2d, to.address, dstDevice);
  SAME_FIELD(cuda::Copy2d, bytes, WidthInBytes);
  SAME_FIELD(cuda::Copy2d, rows, Height);
  SAME_SIZE(cuda::Resource);
  SAME_FIELD(cuda::Resource, type, type);
  SAME_FIELD(cuda::Resource, multiprocessors, sm.smCount);

  compared.expect_all_of("gpu_api.hpp", {"Api"});
  compared.expect_all_of("cuda_api.hpp", {"Api"});
#endif
}

}  // namespace jitccl::test
