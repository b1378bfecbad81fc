// What jitccl costs the host on an NVIDIA GPU: a cold compile, a disk hit, and a warm call beside a
// bare launch.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "jit/files.hpp"
#include "runtime/base/names.hpp"
#include "runtime/device/gpu_device.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "tools/harness/batch.hpp"

namespace jitccl {
namespace {

template <class Work>
double microseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void time_compiles(jit::Config config) {
  const jit::TempFolder folder;
  config.cache.directory = folder.path();
  config.cache.read_only.clear();
  const jit::Target target = jit::parse_target("sm90");
  jit::Jit cold(config);
  fmt::print("first compile of the process, which starts the compiler: {:.0f} ms\n",
             microseconds([&] { cold.get(kernel_spec(target, {})); }) / 1000);
  const Operation& op = operation(Op::all_reduce);
  for (const AlgorithmRow& method : op.algorithms) {
    std::vector<double> compiles;
    std::vector<double> hits;
    for (const DType dtype : kUsualDTypes) {
      for (const int world : {2, 4, 8}) {
        const auto spec =
            kernel_spec(target, {op.id, method.algorithm, dtype, ReduceOp::sum, world});
        compiles.push_back(microseconds([&] { cold.get(spec); }) / 1000);
        jit::Jit fresh(config);
        hits.push_back(microseconds([&] { fresh.get(spec); }) / 1000);
      }
    }
    fmt::print(
        "{:15} compile: median {:.0f} ms, most {:.0f}; disk hit: median {:.2f} ms, most {:.2f}\n",
        name(method.algorithm), median(compiles), std::ranges::max(compiles), median(hits),
        std::ranges::max(hits));
  }
}

void time_gemm_compiles(jit::Config config) {
  const jit::TempFolder folder;
  config.cache.directory = folder.path();
  config.cache.read_only.clear();
  jit::Jit cold(config);
  for (const char* arch : {"sm90", "sm80"}) {
    const jit::Target target = jit::parse_target(arch);
    std::vector<double> compiles;
    for (const Operation* op : operations(Kind::gemm)) {
      const Specialization kernel{
          op->id,      op->algorithms.front().algorithm,
          DType::bf16, ReduceOp::sum,
          kMaxRanks,   {.tiling = gemm::tile_candidates(target.family, false).front().tiling}};
      compiles.push_back(microseconds([&] { cold.get(kernel_spec(target, kernel)); }) / 1000);
    }
    fmt::print("GEMMs on {}, 8 ranks, the largest tile: compile from {:.0f} to {:.0f} ms\n", arch,
               std::ranges::min(compiles), std::ranges::max(compiles));
  }
}

/// The driver's launch of an empty kernel with no arguments.
Function load_empty_kernel(Device& device, jit::Config config) {
  config.templates["empty.cuh"] =
      "JITCCL_KERNEL(32, 1) empty() {}\nJITCCL_DEVICE void ignore(int) {}\n";
  const jit::KernelSpec spec{.target = device.info().target,
                             .name = "unused",
                             .header = "empty.cuh",
                             .function = "ignore",
                             .args_type = "int"};
  return device.load(jit::Jit(config).get(spec).image, std::array{std::string("empty")}).front();
}

/// Rank 0 is timed while the others wait, in bursts too short to fill the launch queue.
void time_calls(harness::Rank& rank, const Settings& settings) {
  constexpr int kBurst = 100;
  constexpr int kBursts = 101;
  auto& device = dynamic_cast<gpu::GpuDevice&>(*rank.engine.device);
  const gpu::GpuDevice::Current current(device);
  const Function empty = load_empty_kernel(device, settings.jit);
  const Memory data = device.allocate(8 * kKiB, Transport::ipc, MemoryUse::data);
  rank.comm.prepare(Op::all_reduce, DType::bf16);
  const auto burst = [&](auto call) {
    const auto calls = [&] {
      for (int i = 0; i < kBurst; ++i) call();
    };
    const double time = rank.index() == 0 ? microseconds(calls) : 0;
    rank.barrier();
    if (rank.index() != 0) calls();
    rank.comm.synchronize(rank.stream);
    rank.barrier();
    return time / kBurst;
  };
  std::vector<double> bare;
  std::vector<double> ours;
  for (int i = 0; i < kBursts; ++i) {
    bare.push_back(burst([&] {
      device.api().launch(empty.get(), 1, 1, 1, 32, 1, 1, 0, rank.stream, nullptr, nullptr);
    }));
    ours.push_back(burst(
        [&] { rank.comm.all_reduce(data.get(), data.get(), 4 * kKiB, DType::bf16, rank.stream); }));
  }
  if (rank.index() != 0) return;
  fmt::print("{} ranks: bare launch {:.2f} us, warm all_reduce {:.2f} us\n", rank.world(),
             median(bare), median(ours));
}

void run() {
  harness::allow_many_streams();
  const Settings settings = read_settings();
  for (const int world : {1, 2, 8}) {
    harness::run_ranks({world, settings}, [&](harness::Rank& rank) { time_calls(rank, settings); });
  }
  time_compiles(settings.jit);
  time_gemm_compiles(settings.jit);
}

}  // namespace
}  // namespace jitccl

int main() try { jitccl::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
