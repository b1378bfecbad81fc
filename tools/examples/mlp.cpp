// A tensor-parallel MLP, gelu(x W1) W2, on two ranks. Each has half of the tokens, half of W1's
// columns and half of W2's rows. Each also computes the whole MLP alone, to compare.

#include <bit>
#include <cmath>
#include <cstdint>
#include <random>

#include "threads.hpp"

namespace {

constexpr std::size_t kRanks = 2;
constexpr std::size_t kTokens = 32;
constexpr std::size_t kModel = 64;
constexpr std::size_t kHidden = 128;
constexpr auto kType = jitccl::DType::bf16;

using Matrix = std::vector<std::uint16_t>;

float value_of(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

bool run(jitccl::Communicator& comm, jitccl::Stream stream) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): all ranks need the same data
  const auto make = [&](std::size_t count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    Matrix values(count);
    for (auto& value : values) value = std::bit_cast<std::uint32_t>(normal(random)) >> 16;
    jitccl::Buffer buffer = comm.allocate(2 * count);
    comm.copy(buffer.data(), values.data(), buffer.size(), stream);
    comm.synchronize(stream);
    return buffer;
  };
  const auto half = [&](const jitccl::Buffer& whole) {
    return static_cast<std::byte*>(whole.data()) + whole.size() / kRanks * comm.rank();
  };
  const auto x = make(kTokens * kModel, 1);
  const auto w1 = make(kHidden * kModel, 0.125F);  // Stored [N, K].
  const auto w2 = make(kHidden * kModel, 0.125F);  // Stored [K, N].
  const auto hidden = comm.allocate(2 * kTokens * kHidden);
  const auto alone = comm.allocate(x.size());
  const auto together = comm.allocate(x.size() / kRanks);

  jitccl::GemmOptions first{.activation = jitccl::Activation::gelu};
  jitccl::GemmOptions second{.layout = jitccl::WeightLayout::kn};
  comm.gemm(x.data(), w1.data(), hidden.data(), {kTokens, kHidden, kModel}, kType, stream, first);
  comm.gemm(hidden.data(), w2.data(), alone.data(), {kTokens, kModel, kHidden}, kType, stream,
            second);

  // Left to itself, the dispatcher would not fuse so small a layer.
  first.algorithm = second.algorithm = jitccl::Algorithm::fused;
  comm.all_gather_gemm(half(x), half(w1), hidden.data(), {kTokens, kHidden / kRanks, kModel}, kType,
                       stream, first);
  comm.gemm_reduce_scatter(hidden.data(), half(w2), together.data(),
                           {kTokens, kModel, kHidden / kRanks}, kType, stream, second);
  comm.synchronize(stream);

  Matrix got(together.size() / 2);
  Matrix expected(got.size());
  comm.copy(got.data(), together.data(), together.size(), stream);
  comm.copy(expected.data(), half(alone), together.size(), stream);
  comm.synchronize(stream);
  float largest = 0;
  float error = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    largest = std::max(largest, std::abs(value_of(expected[i])));
    const float difference = std::abs(value_of(got[i]) - value_of(expected[i]));
    if (!(difference <= error)) error = std::isnan(difference) ? INFINITY : difference;
  }
  std::printf("rank %d on %s: outputs up to %.2f differ from one rank's by at most %.4f\n",
              comm.rank(), comm.device_name().c_str(), largest, error);
  return largest > 1 && error < largest / 100;
}

}  // namespace

int main() { return run_on_threads(kRanks, run); }
