// Adds a bias and applies a leaky ReLU inside an all-reduce, on two ranks.

#include "threads.hpp"

constexpr int kRanks = 2;
constexpr std::size_t kHidden = 4;
constexpr std::size_t kCount = 1000 * kHidden;

int main() {
  const jitccl::Epilogue activate(R"([](float x, i64 i, Tensor<T> bias, float slope) {
    const float y = x + bias[i % bias.size()];
    return y > 0 ? y : slope * y;
  })");

  return run_on_threads(kRanks, [&](jitccl::Communicator& comm, jitccl::Stream stream) {
    const jitccl::Buffer data = comm.allocate(kCount * sizeof(float));
    const jitccl::Buffer bias = comm.allocate(kHidden * sizeof(float));
    std::vector<float> values(kCount, static_cast<float>(comm.rank() + 1));
    const std::vector<float> biases{-7, -5, 0, 2};
    comm.copy(data.data(), values.data(), data.size(), stream);
    comm.copy(bias.data(), biases.data(), bias.size(), stream);

    comm.all_reduce(data.data(), data.data(), kCount, jitccl::DType::f32, stream,
                    {.epilogue = activate(jitccl::TensorRef{bias.data(), kHidden}, 0.25)});

    comm.synchronize(stream);
    comm.copy(values.data(), data.data(), data.size(), stream);
    comm.synchronize(stream);
    std::printf("rank %d on %s: %g %g %g %g ...\n", comm.rank(), comm.device_name().c_str(),
                values[0], values[1], values[2], values[3]);
    std::vector<float> expected;
    while (expected.size() < kCount) expected.insert(expected.end(), {-1, -0.5, 3, 5});
    return values == expected;
  });
}
