// Two linear layers on two ranks, with the caller's own GEMM, cuBLASLt. jitccl gathers the tokens
// during the first and sums the products during the second.

#if __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <cuda_runtime.h>

#include <barrier>
#include <stdexcept>

#include "threads.hpp"

namespace {

constexpr std::size_t kRanks = 2;
constexpr std::size_t kTokens = 512;
constexpr std::size_t kWidth = 1024;  // The model's width, and that of a rank's hidden layer.
constexpr auto kType = jitccl::DType::f32;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(status));
}

/// Enqueues a chunk of input x weight^T. cuBLASLt is column-major, so it computes the transpose.
void multiply(cublasLtHandle_t cublas, const jitccl::Chunk& chunk, const void* input,
              const float* weight, void* output) {
  cublasLtMatmulDescOpaque_t product;
  check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                       sizeof transposed));
  check(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
                                       &chunk.multiprocessors, sizeof chunk.multiprocessors));
  const auto matrix = [](std::size_t height, std::size_t width) {
    cublasLtMatrixLayoutOpaque_t layout;
    check(cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, height, width,
                                   static_cast<std::int64_t>(height)));
    return layout;
  };
  auto a = matrix(kWidth, chunk.columns);
  auto b = matrix(kWidth, chunk.rows);
  auto c = matrix(chunk.columns, chunk.rows);
  const float one = 1;
  const float zero = 0;
  check(cublasLtMatmul(cublas, &product, &one, weight + chunk.first_column * kWidth, &a, input, &b,
                       &zero, output, &c, output, &c, nullptr, nullptr, 0,
                       static_cast<cudaStream_t>(chunk.stream)));
}

std::barrier<> all_threads(kRanks);

bool run(jitccl::Communicator& comm, jitccl::Stream stream) {
  const auto make = [&](std::size_t rows, auto value) {
    std::vector<float> values(rows * kWidth);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = value(i / kWidth, i % kWidth);
    jitccl::Buffer buffer = comm.allocate(values.size() * sizeof(float));
    comm.copy(buffer.data(), values.data(), buffer.size(), stream);
    comm.synchronize(stream);
    return buffer;
  };
  const auto floats = [](const jitccl::Buffer& buffer) {
    return static_cast<float*>(buffer.data());
  };
  const std::size_t rows = kTokens / kRanks;
  const auto token = [&](std::size_t row, std::size_t column) {
    return (comm.rank() * rows + row) * 3 + column;
  };
  // Each rank's weight is the identity times its number plus 1, so the result is 1 + 4 times x.
  const auto weight = make(kWidth, [&](std::size_t row, std::size_t column) {
    return row == column ? comm.rank() + 1 : 0;
  });
  const auto x = make(rows, token);
  const auto gathered = comm.allocate(kRanks * x.size());
  const auto hidden = comm.allocate(gathered.size());
  const auto y = comm.allocate(x.size());

  int device = 0;
  cudaStreamGetDevice(static_cast<cudaStream_t>(stream), &device);
  cudaSetDevice(device);
  cublasLtHandle_t cublas = nullptr;
  check(cublasLtCreate(&cublas));
  // A GEMM's first run loads its kernel, which waits for the GPU. Threads that share one must not
  // get ahead of each other meanwhile; processes need no such care.
  const auto in_step = [&](const jitccl::Chunk& chunk, const void* input, void* output) {
    all_threads.arrive_and_wait();
    multiply(cublas, chunk, input, floats(weight), output);
    all_threads.arrive_and_wait();
  };

  const jitccl::GemmShape shape{kTokens, kWidth, kWidth};
  comm.overlap_all_gather_gemm(
      x.data(), gathered.data(), shape, kType, stream, [&](const jitccl::Chunk& chunk) {
        in_step(chunk, chunk.input, floats(hidden) + chunk.first_row * kWidth);
      });
  comm.overlap_gemm_reduce_scatter(y.data(), shape, kType, stream, [&](const jitccl::Chunk& chunk) {
    in_step(chunk, floats(hidden) + chunk.first_row * kWidth, chunk.output);
  });

  std::vector<float> got(rows * kWidth);
  comm.synchronize(stream);
  comm.copy(got.data(), y.data(), y.size(), stream);
  comm.synchronize(stream);
  all_threads.arrive_and_wait();
  cublasLtDestroy(cublas);
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] != static_cast<float>(5 * token(i / kWidth, i % kWidth))) ++wrong;
  }
  std::printf("rank %d on %s: %zu of %zu outputs are wrong\n", comm.rank(),
              comm.device_name().c_str(), wrong, got.size());
  return wrong == 0;
}

}  // namespace

int main() { return run_on_threads(kRanks, run); }

#endif
