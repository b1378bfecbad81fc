#include "tools/harness/gemm_timing.hpp"

#include <algorithm>

#include "runtime/dispatch/gemm/operations.hpp"
#include "tools/harness/cublas.hpp"

namespace jitccl::harness {
namespace {

/// Copies of the batch's weight, which are used in turn. A model's weights never stay in the cache
/// from one use to the next.
class Weights {
 public:
  Weights(Rank& rank, const Batch& batch, int repeats) : bytes_(batch.work(0).inputs[1].bytes) {
    // It is four times the largest GPU's cache. The simulator has none.
    const std::size_t enough =
        rank.engine.device->info().target.is_simulated ? 0 : 1024 * kMiB / rank.world();
    count_ = std::clamp<std::size_t>(enough / bytes_, 1, repeats);
    Device& device = *rank.engine.device;
    memory_ = device.allocate(count_ * bytes_, Transport::ipc, MemoryUse::data);
    for (std::size_t k = 0; k < count_; ++k)
      device.copy(next(), batch.inputs(0)[1], bytes_, rank.stream);
  }

  void* next() { return memory_.get() + used_++ % count_ * bytes_; }

 private:
  std::size_t bytes_;
  std::size_t count_;
  std::size_t used_ = 0;
  Memory memory_;
};

/// cuBLASLt on the batch's inputs, with outputs of its own.
class Baseline {
 public:
  Baseline(Rank& rank, const Call& call, const Batch& batch, Weights& weights)
      : rank_(rank),
        call_(call),
        input_(batch.inputs(0)[0]),
        weights_(weights),
        gathered_(rank.comm.allocate(gathers() ? count(&GemmShape::k) * size_of(call.dtype) : 0)),
        product_(rank.comm.allocate(count(&GemmShape::n) * 2)),
        result_(rank.comm.allocate(gathers() || call.op == Op::gemm ? 0 : product_.size())),
        gemm_(rank, call.gemm.shape, call.dtype, call.gemm.layout, {},
              gemm::is_fp8(call.dtype) && call.gemm.scales == Scales::block) {
    if (gathers()) gather();
    rank.comm.synchronize(rank.stream);
    gemm_.choose_fastest(whole_input(), weights_.next(), product_.data());
    run_pair();  // It loads the collective's kernel.
    rank.comm.synchronize(rank.stream);
    rank.barrier();
  }

  void multiply() const { gemm_.enqueue(whole_input(), weights_.next(), product_.data()); }

  void run_pair() const {
    Communicator& comm = rank_.comm;
    if (gathers()) gather();
    multiply();
    const DType dtype = call_.dtype == DType::f16 ? DType::f16 : DType::bf16;
    const std::size_t elements = count(&GemmShape::n);
    if (call_.op == Op::gemm_reduce_scatter) {
      comm.reduce_scatter(product_.data(), result_.data(), elements, dtype, rank_.stream);
    } else if (call_.op == Op::gemm_all_to_all) {
      comm.all_to_all(product_.data(), result_.data(), elements, dtype, rank_.stream);
    } else if (call_.op == Op::gemm_all_reduce) {
      comm.all_reduce(product_.data(), result_.data(), elements, dtype, rank_.stream);
    }
  }

 private:
  void gather() const {
    rank_.comm.all_gather(input_, gathered_.data(), count(&GemmShape::k) / rank_.world(),
                          call_.dtype, rank_.stream);
  }
  [[nodiscard]] const void* whole_input() const { return gathers() ? gathered_.data() : input_; }
  [[nodiscard]] bool gathers() const { return call_.op == Op::all_gather_gemm; }
  [[nodiscard]] std::size_t count(std::size_t GemmShape::* width) const {
    return call_.gemm.shape.m * call_.gemm.shape.*width;
  }

  Rank& rank_;
  const Call& call_;
  const void* input_;
  Weights& weights_;
  Buffer gathered_;
  Buffer product_;
  Buffer result_;
  CublasGemm gemm_;
};

}  // namespace

int repeats_for(GemmShape shape, int world) {
  // About 5 ms of an H100. With few rows, reading the weight is what takes the time.
  constexpr double kProductsInAGraph = 2e12;
  const double products = static_cast<double>(std::max<std::size_t>(shape.m, 256)) *
                          static_cast<double>(shape.n * shape.k * world);
  return static_cast<int>(std::clamp(kProductsInAGraph / products, 2.0, 200.0));
}

GemmMeasurement measure_gemm(Rank& rank, const Call& call) {
  Batch batch(rank, {call});
  batch.rehearse();
  batch.load(1);
  const int repeats = repeats_for(call.gemm.shape, rank.world());
  Weights weights(rank, batch, repeats);
  std::vector<void*> inputs(batch.inputs(0).begin(), batch.inputs(0).end());
  std::vector<std::function<void()>> rivals{[&] {
    inputs[1] = weights.next();
    batch.work(0).enqueue(rank.comm, inputs, batch.outputs(0), rank.stream);
  }};
  std::optional<Baseline> baseline;
  const bool is_even = call.gemm.shape.m % rank.world() == 0 || call.op == Op::gemm ||
                       call.op == Op::gemm_all_reduce;
  if (call.gemm.shape.m != 0 && is_even && CublasGemm::is_available(rank)) {
    baseline.emplace(rank, call, batch, weights);
    rivals.emplace_back([&] { baseline->multiply(); });
    if (call.op != Op::gemm) rivals.emplace_back([&] { baseline->run_pair(); });
  }
  const auto times = time_in_turns(rank, repeats, rivals);
  GemmMeasurement result{{times[0], count_wrong(rank, batch)}};
  rank.barrier();  // Freeing the copies waits for the whole GPU.
  if (baseline) {
    result.cublas_us = times[1];
    result.unfused_us = times.back();
  }
  return result;
}

}  // namespace jitccl::harness
