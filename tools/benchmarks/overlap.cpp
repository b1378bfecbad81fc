// Times the overlap schedules around cuBLASLt, as processes that a launcher has started.
// overlap_torch.py times PyTorch's fused operations in the same way.

#include <fmt/core.h>

#include <cmath>
#include <map>

#include "runtime/device/backend.hpp"
#include "tools/harness/cublas.hpp"
#include "tools/harness/timing.hpp"

namespace jitccl::harness {
namespace {

constexpr DType kType = DType::bf16;
constexpr GemmShape kGatherShape{4096, 6144, 12288};
constexpr GemmShape kScatterShape{4096, 12288, 6144};
constexpr int kCallsInAGraph = 4;

using Words = std::vector<std::uint16_t>;

struct Rival {
  std::string name;
  std::function<void()> enqueue;
};

/// One rank's operands, and cuBLASLt's kernels for the chunks that come.
class Layer {
 public:
  Layer(Rank& rank, Op op, GemmShape shape)
      : rank_(rank),
        shape_(shape),
        operands_(rank, {{.op = op, .buffers = Buffers::registered, .gemm = {.shape = shape}}}) {
    operands_.load(1);
  }

  [[nodiscard]] const std::byte* input() const {
    return static_cast<std::byte*>(operands_.inputs(0)[0]);
  }
  [[nodiscard]] std::byte* output() const {
    return static_cast<std::byte*>(operands_.outputs(0)[0]);
  }

  void multiply(const Chunk& chunk, const void* from, void* to) {
    const GemmShape shape{chunk.rows, chunk.columns, shape_.k};
    const auto kernel = kernels_.try_emplace({shape.m, shape.n, chunk.multiprocessors}, rank_,
                                             shape, kType, WeightLayout::nk, chunk.multiprocessors);
    kernel.first->second.enqueue(
        from, static_cast<std::byte*>(operands_.inputs(0)[1]) + chunk.first_column * shape.k * 2,
        to);
  }
  void multiply_all(const void* from, void* to) {
    const int all = rank_.engine.device->info().usable_multiprocessors;
    multiply({.multiprocessors = all, .rows = shape_.m, .columns = shape_.n}, from, to);
  }

  /// The first rival is the GEMM alone. Each of the others is checked against the fp64 reference.
  bool report(std::string_view title, const std::vector<Rival>& rivals) {
    std::vector<std::function<void()>> enqueues;
    std::vector<std::size_t> wrong;
    for (const Rival& rival : rivals) {
      operands_.load(1);
      enqueues.emplace_back(rival.enqueue)();
      wrong.push_back(wrong.empty() ? 0 : count_wrong(rank_, operands_));
    }
    const std::vector<double> times = time_in_turns(rank_, kCallsInAGraph, enqueues);
    for (std::size_t i = 0; i < rivals.size() && rank_.index() == 0; ++i) {
      fmt::print("{}, {} ranks, {:<26} {:7.0f} us {:5.2f}x  {} wrong\n", title, rank_.world(),
                 rivals[i].name, times[i], times[i] / times[0], wrong[i]);
    }
    return std::ranges::max(wrong) == 0;
  }

 private:
  Rank& rank_;
  GemmShape shape_;
  Batch operands_;
  std::map<std::tuple<std::size_t, std::size_t, int>, CublasGemm> kernels_;
};

bool time_gather(Rank& rank) {
  const auto [m, n, k] = kGatherShape;
  Layer layer(rank, Op::all_gather_gemm, kGatherShape);
  Communicator& comm = rank.comm;
  const Buffer gathered = comm.allocate(m * k * 2);
  const auto gather = [&, count = m / rank.world() * k] {
    comm.all_gather(layer.input(), gathered.data(), count, kType, rank.stream);
  };
  const auto multiply = [&] { layer.multiply_all(gathered.data(), layer.output()); };
  const ChunkWork gemm = [&](const Chunk& chunk) {
    layer.multiply(chunk, chunk.input, layer.output() + chunk.first_row * chunk.columns * 2);
  };
  gather();
  return layer.report("all-gather + GEMM", {{"GEMM alone", multiply},
                                            {"one after the other", [&] { gather(), multiply(); }},
                                            {"ring", [&] {
                                               comm.overlap_all_gather_gemm(
                                                   layer.input(), gathered.data(), kGatherShape,
                                                   kType, rank.stream, gemm);
                                             }}});
}

bool time_scatter(Rank& rank) {
  Layer layer(rank, Op::gemm_reduce_scatter, kScatterShape);
  const std::size_t count = kScatterShape.m * kScatterShape.n;
  const Buffer product = rank.comm.allocate(count * 2);
  const auto multiply = [&] { layer.multiply_all(layer.input(), product.data()); };
  const ChunkWork gemm = [&](const Chunk& chunk) {
    layer.multiply(chunk, layer.input() + chunk.first_row * kScatterShape.k * 2, chunk.output);
  };
  const auto overlapped = [&](OverlapOptions options) {
    return [&, options] {
      rank.comm.overlap_gemm_reduce_scatter(layer.output(), kScatterShape, kType, rank.stream, gemm,
                                            options);
    };
  };
  const auto in_turn = [&] {
    multiply();
    rank.comm.reduce_scatter(product.data(), layer.output(), count, kType, rank.stream);
  };
  return layer.report("GEMM + reduce-scatter",
                      {{"GEMM alone", multiply},
                       {"one after the other", in_turn},
                       {"ring", overlapped({Schedule::ring})},
                       {"pipeline", overlapped({Schedule::pipeline})},
                       {"pipeline, 2 chunks", overlapped({Schedule::pipeline, 2})}});
}

int run() {
  const Settings settings = settings_for({});
  const auto job = bootstrap::from_launcher(environment_variable);
  Rank rank(std::make_shared<Engine>(job, settings, [&] {
    return choose_backend(settings.device, settings).backend->open({.local_rank = job.local_rank});
  }));
  const bool is_right = time_gather(rank);
  return time_scatter(rank) && is_right ? 0 : 1;
}

}  // namespace
}  // namespace jitccl::harness

int main() try { return jitccl::harness::run(); } catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
