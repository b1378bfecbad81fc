// The benchmarks' declarations of cuBLASLt against a toolkit's header.

#include <doctest/doctest.h>

#include "tests/support/skip.hpp"
#include "tools/harness/cublas_api.hpp"

#ifdef HAS_CUBLAS_HEADER
#include <cublasLt.h>
#endif

namespace jitccl::test {

TEST_CASE("the cuBLASLt declarations agree with the toolkit" *
          doctest::test_suite("cublas headers")) {
#ifndef HAS_CUBLAS_HEADER
  skip("no CUDA toolkit with cuBLASLt was found");
#else
  namespace ours = harness::cublas;
  CHECK(ours::kF32 == CUDA_R_32F);
  CHECK(ours::kF16 == CUDA_R_16F);
  CHECK(ours::kBf16 == CUDA_R_16BF);
  CHECK(ours::kE4m3 == CUDA_R_8F_E4M3);
  CHECK(ours::kComputeF32 == CUBLAS_COMPUTE_32F);
  CHECK(ours::kTransposeOfA == CUBLASLT_MATMUL_DESC_TRANSA);
  CHECK(ours::kTransposed == CUBLAS_OP_T);
  CHECK(ours::kMultiprocessorTarget == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
  CHECK(ours::kMostWorkspace == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  CHECK(ours::kScaleOfA == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
  CHECK(ours::kScaleOfB == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
#if CUBLAS_VERSION >= 120900
  CHECK(ours::kScaleModeOfA == CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  CHECK(ours::kScaleModeOfB == CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  CHECK(ours::kScales1x128 == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  CHECK(ours::kScales128x128 == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
#endif
  CHECK(sizeof(ours::Heuristic) == sizeof(cublasLtMatmulHeuristicResult_t));
  CHECK(offsetof(ours::Heuristic, algorithm) == offsetof(cublasLtMatmulHeuristicResult_t, algo));
#endif
}

}  // namespace jitccl::test
