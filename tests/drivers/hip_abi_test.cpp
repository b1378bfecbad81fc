// The HIP declarations against ROCm's real headers and library.

#include <jitccl/error.hpp>

#include "runtime/device/hip_api.hpp"
#include "tests/drivers/abi.hpp"
#include "tests/support/skip.hpp"
#include "tests/tools/program.hpp"

#ifdef HAVE_HIP_HEADERS
#include <hip/hip_runtime_api.h>

COUNTERPART(jitccl::gpu::Uuid, hipUUID);
COUNTERPART(jitccl::gpu::IpcHandle, hipIpcMemHandle_t);
COUNTERPART(jitccl::gpu::Location, hipMemLocation);
COUNTERPART(jitccl::gpu::AllocationProperties, hipMemAllocationProp);
COUNTERPART(jitccl::gpu::AccessDescription, hipMemAccessDesc);
COUNTERPART(jitccl::hip::Properties, hipDeviceProp_tR0600);
#endif

namespace jitccl::test {
namespace {

bool have_runtime() {
  try {
    jit::locate_library(hip::library_search(read_settings()));
    return true;
  } catch (const Error& error) {
    skip(error.what());
    return false;
  }
}

}  // namespace

TEST_CASE("the HIP declarations agree with ROCm's headers" * doctest::test_suite("hip headers")) {
#ifndef HAVE_HIP_HEADERS
  skip("no headers of ROCm 6 or later were found; tools/setup.sh --tests fetches them");
#else
#define SHARED(member, cuda, symbol, ...) SAME_CALL(hip::Api, member, symbol)
#define OWN(member, symbol, ...) SAME_CALL(hip::Api, member, symbol)
  JITCCL_GPU_FUNCTIONS(SHARED)
  JITCCL_HIP_FUNCTIONS(OWN)
  CHECK(abi::kSameCall<gpu::Call<>, decltype(hipGetLastError)>);
  // The comparison can tell a wrong width, count or struct.
  CHECK_FALSE(abi::kSameCall<gpu::Call<void**, int>, decltype(hipMalloc)>);
  CHECK_FALSE(abi::kSameCall<gpu::Call<void**>, decltype(hipMalloc)>);
  CHECK_FALSE(abi::kSameCall<gpu::Call<std::size_t*>, decltype(hipGetDevice)>);
  CHECK_FALSE(abi::kSameCall<gpu::Call<gpu::IpcHandle*, int>, decltype(hipDeviceGetUuid)>);

  abi::Compared compared;
  SAME_VALUE(gpu::kErrorNoDevice, hipErrorNoDevice);
  SAME_VALUE(gpu::kErrorPeerAccessAlreadyEnabled, hipErrorPeerAccessAlreadyEnabled);
  SAME_VALUE(gpu::kErrorNotSupported, hipErrorNotSupported);
  SAME_VALUE(gpu::kStreamNonBlocking, hipStreamNonBlocking);
  SAME_VALUE(gpu::kEventDisableTiming, hipEventDisableTiming);
  SAME_VALUE(gpu::kCaptureModeRelaxed, hipStreamCaptureModeRelaxed);
  SAME_VALUE(gpu::kCaptureModeThreadLocal, hipStreamCaptureModeThreadLocal);
  SAME_VALUE(gpu::kCaptureStatusNone, hipStreamCaptureStatusNone);
  SAME_VALUE(gpu::kHostAllocPortable, hipHostMallocPortable);
  SAME_VALUE(gpu::kHostAllocMapped, hipHostMallocMapped);
  SAME_VALUE(gpu::kIpcLazyEnablePeerAccess, hipIpcMemLazyEnablePeerAccess);
  SAME_VALUE(gpu::kAllocationPinned, hipMemAllocationTypePinned);
  SAME_VALUE(gpu::kHandleTypeFd, hipMemHandleTypePosixFileDescriptor);
  SAME_VALUE(gpu::kPointerBufferId, HIP_POINTER_ATTRIBUTE_BUFFER_ID);
  SAME_VALUE(gpu::kPointerRangeSize, HIP_POINTER_ATTRIBUTE_RANGE_SIZE);
  SAME_VALUE(gpu::kUserObjectNoSync, hipUserObjectNoDestructorSync);
  SAME_VALUE(gpu::kLocationDevice, hipMemLocationTypeDevice);
  SAME_VALUE(gpu::kAccessReadWrite, hipMemAccessFlagsProtReadWrite);
  SAME_VALUE(gpu::kGranularityRecommended, hipMemAllocationGranularityRecommended);
  SAME_VALUE(hip::kErrorInvalidValue, hipErrorInvalidValue);
  SAME_VALUE(hip::kAttributeMultiprocessors, hipDeviceAttributeMultiprocessorCount);
  SAME_VALUE(hip::kAttributeWallClockKilohertz, hipDeviceAttributeWallClockRate);
  SAME_VALUE(hip::kCopyByAddress, hipMemcpyDefault);
  SAME_VALUE(hip::kMallocUncached, hipDeviceMallocUncached);
#if HIP_VERSION >= 70100000
  SAME_VALUE(hip::kAllocationUncached, hipMemAllocationTypeUncached);
#endif
  CHECK(HIP_VERSION / 100'000 == HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR);

  SAME_SIZE(gpu::Uuid);
  SAME_SIZE(gpu::IpcHandle);
  SAME_SIZE(gpu::Location);
  SAME_FIELD(gpu::Location, type, type);
  SAME_FIELD(gpu::Location, id, id);
  SAME_SIZE(gpu::AllocationProperties);
  SAME_FIELD(gpu::AllocationProperties, type, type);
  SAME_FIELD(gpu::AllocationProperties, handle_types, requestedHandleType);
  SAME_FIELD(gpu::AllocationProperties, location, location);
  SAME_FIELD(gpu::AllocationProperties, win32_metadata, win32HandleMetaData);
  CHECK(offsetof(gpu::AllocationProperties, flags) == offsetof(hipMemAllocationProp, allocFlags));
  SAME_SIZE(gpu::AccessDescription);
  SAME_FIELD(gpu::AccessDescription, location, location);
  SAME_FIELD(gpu::AccessDescription, flags, flags);
  SAME_SIZE(hip::Properties);
  SAME_FIELD(hip::Properties, gcn_arch_name, gcnArchName);

  compared.expect_all_of("gpu_api.hpp", {"Api"});
  compared.expect_all_of("hip_api.hpp", {"Api", "Release", "Runtime", "kAllocationUncached"});
#endif
}

TEST_SUITE_BEGIN("hip library");

TEST_CASE("the real HIP runtime has every symbol") {
  if (!have_runtime()) return;
  const hip::Api api(read_settings());
#define BOUND(member, ...) CHECK(bool{api.member});
  JITCCL_GPU_FUNCTIONS(BOUND)
  JITCCL_HIP_FUNCTIONS(BOUND)
  CHECK(api.release.major >= 6);
  // From now on, this copy is preferred to that of a later release.
  CHECK(jit::loaded_library(hip::library_search(read_settings()).sonames.front()));
}

TEST_CASE("with ROCm present and no device, doctor says just that") {
  if (!have_runtime()) return;
  Sandbox sandbox;
  sandbox.environment["JITCCL_HIP_RUNTIME"] =
      jit::locate_library(hip::library_search(read_settings()));
  sandbox.environment["HIP_VISIBLE_DEVICES"] = "-1";
  const Json backend = sandbox.json({"doctor"})["backends"][1];
  CHECK(backend["problem"] == "the hip driver is present, but sees no device");
  CHECK(has(backend["library"], "libamdhip64.so"));
  CHECK(std::stoi(backend["version"].get<std::string>()) >= 6);
  const Outcome check = sandbox.run({"check", "--device", "hip"});
  CHECK(check.status == 1);
  CHECK_MESSAGE(has(check.err, "sees no device"), check.err);
}

TEST_SUITE_END();

}  // namespace jitccl::test
