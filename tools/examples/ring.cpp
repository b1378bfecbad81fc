// Runs the kernel template of ring.cuh, whose path is the argument, on three ranks.

#include "threads.hpp"

constexpr int kRanks = 3;
constexpr std::size_t kCount = 10'007;

int main(int argc, char** argv) {
  const char* const file = argc > 1 ? argv[1] : "tools/examples/ring.cuh";
  return run_on_threads(kRanks, [&](jitccl::Communicator& comm, jitccl::Stream stream) {
    const auto ring = jitccl::CustomKernel::from_file(file);
    const jitccl::Buffer buffer = comm.allocate(kCount * sizeof(float));
    std::vector<float> values(kCount);
    std::vector<float> totals(kCount);
    for (std::size_t i = 0; i < kCount; ++i) {
      values[i] = static_cast<float>(i * (comm.rank() + 1));
      totals[i] = static_cast<float>(i * (1 + 2 + 3));
    }
    comm.copy(buffer.data(), values.data(), buffer.size(), stream);

    comm.launch(ring(jitccl::TensorRef{buffer.data(), kCount}), jitccl::DType::f32, stream);

    comm.synchronize(stream);
    comm.copy(values.data(), buffer.data(), buffer.size(), stream);
    comm.synchronize(stream);
    std::printf("rank %d on %s: 1 + 2 + 3 = %g\n", comm.rank(), comm.device_name().c_str(),
                values[1]);
    return values == totals;
  });
}
