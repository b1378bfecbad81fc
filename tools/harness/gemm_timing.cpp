#include "tools/harness/gemm_timing.hpp"

#include <algorithm>

#include "tools/harness/cublas.hpp"

namespace jitccl::harness {
namespace {

/// cuBLASLt on the batch's inputs, with outputs of its own.
class Baseline {
 public:
  Baseline(Rank& rank, const Call& call, const Batch& batch)
      : rank_(rank),
        call_(call),
        input_(batch.inputs(0)[0]),
        weight_(batch.inputs(0)[1]),
        gathered_(rank.comm.allocate(gathers() ? count(&GemmShape::k) * size_of(call.dtype) : 0)),
        product_(rank.comm.allocate(count(&GemmShape::n) * 2)),
        result_(rank.comm.allocate(gathers() || call.op == Op::gemm ? 0 : product_.size())),
        gemm_(rank, call.gemm.shape, call.dtype, call.gemm.layout) {
    if (gathers()) gather();
    rank.comm.synchronize(rank.stream);
    gemm_.choose_fastest(whole_input(), weight_, product_.data());
    run_pair();  // It loads the collective's kernel.
    rank.comm.synchronize(rank.stream);
    rank.barrier();
  }

  void multiply() const { gemm_.enqueue(whole_input(), weight_, product_.data()); }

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
  const void* weight_;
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
  std::vector<std::function<void()>> rivals{[&] { batch.enqueue(); }};
  std::optional<Baseline> baseline;
  if (call.gemm.shape.m != 0 && CublasGemm::is_available(rank)) {
    baseline.emplace(rank, call, batch);
    rivals.emplace_back([&] { baseline->multiply(); });
    if (call.op != Op::gemm) rivals.emplace_back([&] { baseline->run_pair(); });
  }
  const auto times = time_in_turns(rank, repeats_for(call.gemm.shape, rank.world()), rivals);
  GemmMeasurement result{{times[0], count_wrong(rank, batch)}};
  if (baseline) {
    result.cublas_us = times[1];
    result.unfused_us = times.back();
  }
  return result;
}

}  // namespace jitccl::harness
