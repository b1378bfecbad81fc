// How near `prepare` comes to the rules that were tuned by hand for ranks on one GPU, when it
// starts from those for separate GPUs.

#include <fmt/core.h>

#include <cmath>

#include "tools/harness/timing.hpp"

namespace jitccl {
namespace {

constexpr std::array kSizes{8 * kKiB, 64 * kKiB, 256 * kKiB, kMiB, 8 * kMiB, 64 * kMiB};
using Times = std::array<double, kSizes.size()>;

Times time_all_reduce(harness::Rank& rank) {
  Times times{};
  for (std::size_t k = 0; k < kSizes.size(); ++k) {
    harness::Batch batch(rank, {{.count = kSizes.at(k) / 2}});
    const harness::Measurement measured = measure(rank, batch, harness::repeats_for(kSizes.at(k)));
    if (measured.wrong != 0) throw std::runtime_error("an all-reduce was wrong");
    times.at(k) = measured.us;
  }
  return times;
}

/// Returns the seconds that `prepare` takes once the kernels are loaded.
double tune(harness::Rank& rank) {
  for (const AlgorithmRow& method : operation(Op::all_reduce).algorithms) {
    rank.comm.prepare(Op::all_reduce, DType::bf16, {.algorithm = method.algorithm});
  }
  rank.engine.topology.tunes_itself = true;
  const auto start = std::chrono::steady_clock::now();
  rank.comm.prepare(Op::all_reduce, DType::bf16);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void run() {
  harness::allow_many_streams();
  Settings settings = read_settings();
  settings.tuning = {};
  // The cache is only read, so that no timings are kept for the next run.
  cache::Config& cache = settings.jit.cache;
  if (const auto own = std::exchange(cache.directory, {})) cache.read_only.push_back(*own);
  fmt::print("ranks    bytes  by hand published    tuned\n");
  double published_logs = 0;
  double tuned_logs = 0;
  constexpr std::array kWorlds{2, 4, 8};
  for (const int world : kWorlds) {
    Times by_hand{};
    Times published{};
    harness::run_ranks({world, settings, /*partition=*/true}, [&](harness::Rank& rank) {
      const Times first = time_all_reduce(rank);
      rank.engine.topology.placement = Placement::separate;
      const Times second = time_all_reduce(rank);
      if (rank.index() == 0) std::tie(by_hand, published) = std::pair(first, second);
    });
    harness::run_ranks({world, settings, /*partition=*/true}, [&](harness::Rank& rank) {
      rank.engine.topology.placement = Placement::separate;
      const double seconds = tune(rank);
      const Times tuned = time_all_reduce(rank);
      if (rank.index() != 0) return;
      for (std::size_t k = 0; k < kSizes.size(); ++k) {
        fmt::print("{:5} {:8} {:8.2f} {:9.2f} {:8.2f}\n", world, kSizes.at(k), by_hand.at(k),
                   published.at(k), tuned.at(k));
        published_logs += std::log(published.at(k) / by_hand.at(k));
        tuned_logs += std::log(tuned.at(k) / by_hand.at(k));
      }
      fmt::print("{} ranks took {:.2f} s to tune\n", world, seconds);
    });
  }
  constexpr double kCells = kWorlds.size() * kSizes.size();
  fmt::print("time over that by hand, in the geometric mean: published {:.3f}, tuned {:.3f}\n",
             std::exp(published_logs / kCells), std::exp(tuned_logs / kCells));
}

}  // namespace
}  // namespace jitccl

int main() try { jitccl::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
