// The operations of the C++ interface. Each fills in a Call and submits it.

#include "runtime/ops/gemm/enqueue.hpp"
#include "runtime/ops/links.hpp"
#include "runtime/ops/users_kernel.hpp"

namespace jitccl {
namespace {

ReduceOptions widened(const MoveOptions& options) {
  return {.algorithm = options.algorithm, .dim = options.dim};
}

}  // namespace

void Communicator::prepare(Op op, DType dtype, const ReduceOptions& options) {
  const auto call = engine().begin();
  implementation_of(op).prepare(engine(), op, dtype, options);
}

void Communicator::prepare(const CustomKernel& kernel, DType dtype) {
  const auto call = engine().begin();
  custom::prepare_kernel(engine(), kernel, dtype);
}

void Communicator::prepare(Op op, GemmShape largest, DType dtype, const GemmOptions& options) {
  const auto call = engine().begin();
  gemm::prepare(engine(), gemm::of(op), largest, dtype, options);
}

void Communicator::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                              Stream stream, const ReduceOptions& options) {
  submit(engine(stream), {ops::kAllReduce, input, output, count, dtype, stream, options});
}

void Communicator::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                      std::size_t hidden, DType dtype, Stream stream,
                                      const RmsNorm& norm) {
  submit(engine(stream), {ops::kAllReduceRmsNorm,
                          input,
                          output,
                          {tokens, hidden},
                          dtype,
                          stream,
                          kUsualOptions,
                          norm});
}

void Communicator::moe_dispatch(const void* input, void* output, MoeShape shape, DType dtype,
                                Stream stream, const MoeDispatch& routing) {
  submit(engine(stream), {ops::kMoeDispatch, input, output, 0, dtype, stream, kUsualOptions,
                          Routed<MoeDispatch>{shape, routing}});
}

void Communicator::moe_combine(const void* input, void* output, MoeShape shape, DType dtype,
                               Stream stream, const MoeCombine& routing) {
  submit(engine(stream), {ops::kMoeCombine, input, output, 0, dtype, stream, kUsualOptions,
                          Routed<MoeCombine>{shape, routing}});
}

void Communicator::moe_all_reduce_rmsnorm(const void* input, void* output, MoeShape shape,
                                          DType dtype, Stream stream, const ExpertSum& experts,
                                          const RmsNorm& norm) {
  submit(engine(stream), {ops::kMoeAllReduceRmsNorm,
                          input,
                          output,
                          {shape.tokens, shape.hidden},
                          dtype,
                          stream,
                          kUsualOptions,
                          MoeNorm{norm, experts, shape.top_k}});
}

void Communicator::all_gather(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(stream), {ops::kAllGather, input, output, shape, dtype, stream, widened(options)});
}

void Communicator::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                                  Stream stream, const ReduceOptions& options) {
  submit(engine(stream), {ops::kReduceScatter, input, output, shape, dtype, stream, options});
}

void Communicator::all_to_all(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(stream), {ops::kAllToAll, input, output, shape, dtype, stream, widened(options)});
}

void Communicator::broadcast(const void* input, void* output, std::size_t count, DType dtype,
                             int root, Stream stream, const MoveOptions& options) {
  submit(engine(stream),
         {ops::kBroadcast, input, output, count, dtype, stream, widened(options), Root{root}});
}

void Communicator::all_gather_v(const void* input, void* output, Counts counts, DType dtype,
                                Stream stream) {
  submit(engine(stream), {ops::kAllGatherV, input, output, 0, dtype, stream, kUsualOptions,
                          Parts{.outputs = counts}});
}

void Communicator::reduce_scatter_v(const void* input, void* output, Counts counts, DType dtype,
                                    Stream stream, const ReduceOptions& options) {
  submit(engine(stream),
         {ops::kReduceScatterV, input, output, 0, dtype, stream, options, Parts{.inputs = counts}});
}

void Communicator::all_to_all_v(const void* input, Counts input_counts, void* output,
                                Counts output_counts, DType dtype, Stream stream) {
  submit(engine(stream), {ops::kAllToAllV, input, output, 0, dtype, stream, kUsualOptions,
                          Parts{input_counts, output_counts}});
}

void Communicator::reduce(const void* input, void* output, std::size_t count, DType dtype, int root,
                          Stream stream, const ReduceOptions& options) {
  submit(engine(stream), {ops::kReduce, input, output, count, dtype, stream, options, Root{root}});
}

void Communicator::gather(const void* input, void* output, std::size_t count, DType dtype, int root,
                          Stream stream) {
  submit(engine(stream),
         {ops::kGather, input, output, count, dtype, stream, kUsualOptions, Root{root}});
}

void Communicator::scatter(const void* input, void* output, std::size_t count, DType dtype,
                           int root, Stream stream) {
  submit(engine(stream),
         {ops::kScatter, input, output, count, dtype, stream, kUsualOptions, Root{root}});
}

void Communicator::barrier(Stream stream) {
  submit(engine(stream), {.how = ops::kBarrier, .stream = stream});
}

void Communicator::launch(const CustomKernel& kernel, DType dtype, Stream stream,
                          const LaunchOptions& options) {
  submit(engine(stream), {.how = ops::kUsersKernel,
                          .dtype = dtype,
                          .stream = stream,
                          .more = KernelArguments{kernel, options}});
}

void Communicator::gemm(const void* input, const void* weight, void* output, GemmShape shape,
                        DType dtype, Stream stream, const GemmOptions& options) {
  gemm::submit(*this, Op::gemm, input, weight, output, shape, dtype, stream, options);
}

void Communicator::all_gather_gemm(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  gemm::submit(*this, Op::all_gather_gemm, input, weight, output, shape, dtype, stream, options);
}

void Communicator::gemm_reduce_scatter(const void* input, const void* weight, void* output,
                                       GemmShape shape, DType dtype, Stream stream,
                                       const GemmOptions& options) {
  gemm::submit(*this, Op::gemm_reduce_scatter, input, weight, output, shape, dtype, stream,
               options);
}

void Communicator::gemm_all_to_all(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  gemm::submit(*this, Op::gemm_all_to_all, input, weight, output, shape, dtype, stream, options);
}

void Communicator::gemm_all_reduce(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  gemm::submit(*this, Op::gemm_all_reduce, input, weight, output, shape, dtype, stream, options);
}

void Communicator::overlap_all_gather(const void* input, void* output, const Shape& shape,
                                      DType dtype, Stream stream, const ChunkWork& work,
                                      const OverlapOptions& options) {
  submit(engine(stream), {ops::kOverlapAllGather, input, output, shape, dtype, stream,
                          kUsualOptions, OverlapArguments{&work, options}});
}

void Communicator::overlap_reduce_scatter(const void* input, void* output, const Shape& shape,
                                          DType dtype, Stream stream, const ChunkWork& work,
                                          const OverlapOptions& options) {
  submit(engine(stream), {ops::kOverlapReduceScatter, input, output, shape, dtype, stream,
                          kUsualOptions, OverlapArguments{&work, options}});
}

void Communicator::overlap_all_gather_gemm(const void* input, void* gathered, GemmShape shape,
                                           DType dtype, Stream stream, const ChunkWork& gemm) {
  submit(engine(stream), {ops::kOverlapAllGatherGemm,
                          input,
                          gathered,
                          {shape.m, shape.k},
                          dtype,
                          stream,
                          kUsualOptions,
                          OverlapArguments{&gemm, {}, shape}});
}

void Communicator::overlap_gemm_reduce_scatter(void* output, GemmShape shape, DType dtype,
                                               Stream stream, const ChunkWork& gemm,
                                               const OverlapOptions& options) {
  submit(engine(stream), {ops::kOverlapGemmReduceScatter,
                          nullptr,
                          output,
                          {shape.m, shape.n},
                          dtype,
                          stream,
                          kUsualOptions,
                          OverlapArguments{&gemm, options, shape}});
}

void Communicator::send(const void* input, std::size_t count, DType dtype, int to, Stream stream,
                        const MoveOptions& options) {
  // The output is never written without a rank to receive from; it only names the place.
  send_recv(input, to, const_cast<void*>(input), kNoRank, count, dtype, stream, options);
}

void Communicator::recv(void* output, std::size_t count, DType dtype, int from, Stream stream,
                        const MoveOptions& options) {
  send_recv(nullptr, kNoRank, output, from, count, dtype, stream, options);
}

void Communicator::send_recv(const void* input, int to, void* output, int from, std::size_t count,
                             DType dtype, Stream stream, const MoveOptions& options) {
  submit(engine(stream),
         {ops::kSendRecv, input, output, count, dtype, stream, widened(options), Link{to, from}});
}

void Communicator::send_recv_batch(std::span<const Send> sends, std::span<const Receive> receives,
                                   Stream stream) {
  submit(engine(stream), {.how = ops::kBatch, .stream = stream, .more = Messages{sends, receives}});
}

}  // namespace jitccl
