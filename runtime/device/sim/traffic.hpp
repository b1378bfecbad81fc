#pragma once

#include <array>
#include <atomic>
#include <map>
#include <tuple>
#include <vector>

#include "runtime/device/sim/weak_memory.hpp"

namespace jitccl::sim {

/// While one lives, it counts the packs that kernels move between the simulated GPUs of this
/// process. Make it and read it while no kernel runs.
class Traffic {
 public:
  using Bytes = std::array<std::array<u64, kGpus>, kGpus>;  ///< [from][to]
  /// A GPU, the number of a launch, a block and a thread.
  using Thread = std::tuple<int, u64, u32, u32>;

  Traffic() { current = this; }
  Traffic(const Traffic&) = delete;
  Traffic& operator=(const Traffic&) = delete;
  ~Traffic() { current = nullptr; }

  void note_pack(const Thread& thread, int from, int to) { moves_[thread].emplace_back(from, to); }

  /// The simulator has no timing. So this takes all threads to move data at one pace, and puts
  /// each pack in the part of the transfer that it has among its own thread's.
  [[nodiscard]] std::vector<Bytes> in_parts(std::size_t parts) const {
    std::vector<Bytes> all(parts);
    for (const auto& [thread, moves] : moves_) {
      for (std::size_t i = 0; i < moves.size(); ++i) {
        all[i * parts / moves.size()].at(moves[i].first).at(moves[i].second) += kPackBytes;
      }
    }
    return all;
  }

  static inline std::atomic<Traffic*> current = nullptr;

 private:
  std::map<Thread, std::vector<std::pair<u8, u8>>> moves_;
};

}  // namespace jitccl::sim
