// The declarations of NCCL against its header.

#include "runtime/multinode/nccl_api.hpp"
#include "tests/drivers/abi.hpp"
#include "tests/support/skip.hpp"

#ifdef HAS_NCCL_HEADER
#include <nccl.h>

COUNTERPART(jitccl::nccl::UniqueId, ncclUniqueId);
COUNTERPART(jitccl::nccl::Config, ncclConfig_t);
#endif

namespace jitccl::nccl {

TEST_CASE("the NCCL declarations agree with its header" * doctest::test_suite("nccl headers")) {
#ifndef HAS_NCCL_HEADER
  test::skip("no CUDA toolkit with nccl.h was found");
#else
  namespace abi = test::abi;
#define OWN(member, symbol, ...) \
  CHECK_MESSAGE((abi::kSameCall<gpu::Call<__VA_ARGS__>, decltype(symbol)>), #symbol);
  JITCCL_NCCL_FUNCTIONS(OWN)

  abi::Compared compared;
  SAME_VALUE(kOldestVersion, NCCL_VERSION(2, 14, 0));
  SAME_VALUE(kInProgress, ncclInProgress);
  SAME_VALUE(kU8, ncclUint8);
  SAME_VALUE(kI32, ncclInt32);
  SAME_VALUE(kI8, ncclInt8);
  SAME_VALUE(kU32, ncclUint32);
  SAME_VALUE(kI64, ncclInt64);
  SAME_VALUE(kU64, ncclUint64);
  SAME_VALUE(kF64, ncclFloat64);
  SAME_VALUE(kProduct, ncclProd);
  SAME_VALUE(kF16, ncclFloat16);
  SAME_VALUE(kF32, ncclFloat32);
  SAME_VALUE(kBf16, ncclBfloat16);
  SAME_VALUE(kSum, ncclSum);
  SAME_VALUE(kMax, ncclMax);
  SAME_VALUE(kMin, ncclMin);
  SAME_VALUE(kAvg, ncclAvg);
  SAME_SIZE(UniqueId);
  SAME_FIELD(Config, size, size);
  SAME_FIELD(Config, magic, magic);
  SAME_FIELD(Config, version, version);
  SAME_FIELD(Config, blocking, blocking);
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  SAME_VALUE(Config{}.magic, theirs.magic);
  compared.expect_all_of("../multinode/nccl_api.hpp", {"Config"});
#endif
}

}  // namespace jitccl::nccl
