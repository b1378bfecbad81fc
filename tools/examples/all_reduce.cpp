// Sums a vector over two ranks, here threads that may share a GPU. Under torchrun, mpirun or srun,
// each process would call Communicator::from_env() instead.

#include <atomic>
#include <cstdio>
#include <jitccl/jitccl.hpp>
#include <thread>
#include <vector>

namespace {

constexpr int kRanks = 2;
constexpr std::size_t kCount = 1 << 16;

bool run_rank(const std::string& group, int rank) {
  auto comm = jitccl::Communicator::join(group, rank, kRanks);
  // Ranks that share a GPU must not share its default stream.
  const auto stream = comm.make_stream();
  const jitccl::Buffer buffer = comm.allocate(kCount * sizeof(float));

  std::vector<float> values(kCount, static_cast<float>(rank + 1));
  comm.copy(buffer.data(), values.data(), buffer.size(), stream.get());
  comm.all_reduce(buffer.data(), buffer.data(), kCount, jitccl::DType::f32, stream.get());
  comm.synchronize(stream.get());
  comm.copy(values.data(), buffer.data(), buffer.size(), stream.get());
  comm.synchronize(stream.get());

  std::printf("rank %d on %s: 1 + 2 = %g; compiled %d kernel(s)\n", rank,
              comm.device_name().c_str(), values.back(),
              static_cast<int>(comm.counters().compiles));
  return values == std::vector<float>(kCount, 3);
}

}  // namespace

int main() {
  const std::string group = jitccl::Communicator::unique_group();
  std::atomic<int> right = 0;
  std::vector<std::jthread> ranks(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks[rank] = std::jthread([&, rank] {
      try {
        right += static_cast<int>(run_rank(group, rank));
      } catch (const jitccl::Error& error) {
        std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
      }
    });
  }
  ranks.clear();
  return right == kRanks ? 0 : 1;
}
