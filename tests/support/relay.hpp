#pragma once

// A user's kernel that needs every ordering in templates/custom/kernel.cuh.

#include "tests/support/device_array.hpp"

namespace jitccl::test {

inline const CustomKernel& relay_kernel() {
  static const CustomKernel kernel(R"(
    template <int World, int Steps = 1>
    JITCCL_ENTRY void relay(Ranks<World>& ranks, Peers<u32> inbox, Output<u32> seen, u32 tag) {
      const int me = ranks.rank();
      const int next = (me + 1) % World;
      const i64 count = inbox.size();
      const auto send = [&](int step) {
        ranks.each(count, [&](i64 i) { inbox.on(next).set(i, tag + step * count + i); });
      };
      for (int step = 0; step < Steps; ++step) {
        send(step);
        ranks.signal(next);
        if (!ranks.wait((me + World - 1) % World)) return;
        ranks.each(count, [&](i64 i) {
          const i64 at = (i + block_count() * kWaveSize) % count;  // The block's next wave's.
          seen.set(step * count + at, inbox.on(me)[at]);
        });
        if (!ranks.barrier()) return;
      }
      send(Steps);  // Only the end of the kernel hands this over.
    })");
  return kernel;
}

/// Making one is collective.
class Relay {
 public:
  explicit Relay(harness::Rank& rank)
      : rank_(rank), inbox_(rank, Words(kCount)), seen_(rank, Words((kSteps + 1) * kCount)) {}

  void enqueue(const LaunchOptions& options) const {
    rank_.comm.launch(kernel_(inbox_.ref(), seen_.ref(), tag(rank_.index())), DType::f32,
                      rank_.stream, options);
    // This algorithm reads its input before it has heard from any peer.
    rank_.comm.all_reduce(inbox_.data(), seen_.data() + kSteps * kCount, kCount, DType::i32,
                          rank_.stream, {.algorithm = Algorithm::push});
  }

  /// Waits for the call, and wipes its results.
  [[nodiscard]] bool is_right() const {
    const Words got = seen_.read();
    inbox_.write(Words(kCount));
    seen_.write(Words((kSteps + 1) * kCount));
    Words expected(got.size());
    for (std::uint32_t i = 0; i < expected.size(); ++i) {
      if (i < kSteps * kCount) {
        expected[i] = tag(rank_.index() + rank_.world() - 1) + i;
      } else {
        for (int rank = 0; rank < rank_.world(); ++rank) expected[i] += tag(rank) + i;
      }
    }
    return got == expected;
  }

 private:
  using Words = std::vector<std::uint32_t>;
  static constexpr std::size_t kCount = 384;  ///< Whole waves for 1, 2 or 3 blocks.
  static constexpr int kSteps = 2;

  [[nodiscard]] std::uint32_t tag(int rank) const { return (rank % rank_.world() + 1) << 16; }

  harness::Rank& rank_;
  CustomKernel kernel_ = relay_kernel().with("Steps", kSteps);
  DeviceArray<std::uint32_t> inbox_;
  DeviceArray<std::uint32_t> seen_;
};

}  // namespace jitccl::test
