#include <fmt/core.h>

#include "runtime/api/connect.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/engine/trace.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "runtime/ops/users_kernel.hpp"

namespace jitccl {
namespace {

ReduceOptions widened(const MoveOptions& options) {
  return {.algorithm = options.algorithm, .dim = options.dim};
}

}  // namespace

Communicator Communicator::from_env(const Options& options) { return connect_from_env({options}); }

Communicator Communicator::from_all_gather(int rank, int world_size, const AllGather& all_gather,
                                           const Options& options) {
  return connect_from_all_gather(rank, world_size, all_gather, {options});
}

Communicator Communicator::join(std::string_view group, int rank, int world_size,
                                const Options& options) {
  return connect_to_group(group, rank, world_size, {options});
}

std::string Communicator::unique_group() { return bootstrap::unique_group(); }

Communicator::Communicator(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
Communicator::Communicator(Communicator&&) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  const Communicator old(std::exchange(engine_, std::move(other.engine_)));
  return *this;
}

Communicator::~Communicator() {
  if (!engine_ || engine_->birthplace.is_here()) return;
  // All that a forked child could release is its parent's, so this reference is never dropped.
  alignas(std::shared_ptr<Engine>) std::array<std::byte, sizeof engine_> forgotten{};
  new (forgotten.data()) std::shared_ptr<Engine>(std::move(engine_));
}

Engine& Communicator::engine() const {
  if (!engine_) throw Error(ErrorCode::invalid_argument, "the communicator has been moved from");
  return *engine_;
}

int Communicator::rank() const { return engine().rank(); }
int Communicator::world_size() const { return engine().world(); }
int Communicator::node_size() const { return engine().group.world(); }
Transport Communicator::transport() const { return engine().workspace.transport; }

Counters Communicator::counters() const {
  const Counters own = engine().kernels.counters();
  const Counters more =
      engine_->multinode ? engine_->multinode->local().kernels.counters() : Counters{};
  return {own.compiles + more.compiles, own.cache_hits + more.cache_hits,
          own.damaged_entries + more.damaged_entries, own.failed_stores + more.failed_stores};
}

std::string Communicator::device_name() const {
  const DeviceInfo& info = engine().device->info();
  return fmt::format("{} ({})", info.name, info.target.name());
}

Buffer Communicator::allocate(std::size_t bytes) {
  const auto call = engine().begin();
  return engine_->buffers.allocate(bytes);
}

Buffer Communicator::register_buffer(void* data, std::size_t bytes) {
  const auto call = engine().begin();
  return engine_->buffers.add(Memory(static_cast<std::byte*>(data), [](std::byte*) {}), bytes);
}

void Communicator::reclaim() {
  const auto call = engine().begin();
  engine_->buffers.reclaim();
}

void Communicator::prepare(Op op, DType dtype, const ReduceOptions& options) {
  const auto call = engine().begin();
  if (operation(op).fusion == nullptr) {
    jitccl::prepare(*engine_, op, dtype, options);
  } else {
    gemm::prepare(*engine_, op, gemm::kEmptyShape, dtype,
                  {.epilogue = options.epilogue, .algorithm = options.algorithm});
  }
}

void Communicator::prepare(const CustomKernel& kernel, DType dtype) {
  const auto call = engine().begin();
  custom::prepare_kernel(*engine_, kernel, dtype);
}

void Communicator::prepare(Op op, GemmShape largest, DType dtype, const GemmOptions& options) {
  const auto call = engine().begin();
  gemm::prepare(*engine_, op, largest, dtype, options);
}

void Communicator::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                              Stream stream, const ReduceOptions& options) {
  submit(engine(), {ops::kAllReduce, input, output, count, dtype, stream, options});
}

void Communicator::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                      std::size_t hidden, DType dtype, Stream stream,
                                      const RmsNorm& norm) {
  submit(engine(),
         {ops::kAllReduceRmsNorm, input, output, {tokens, hidden}, dtype, stream, {}, norm});
}

void Communicator::all_gather(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(), {ops::kAllGather, input, output, shape, dtype, stream, widened(options)});
}

void Communicator::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                                  Stream stream, const ReduceOptions& options) {
  submit(engine(), {ops::kReduceScatter, input, output, shape, dtype, stream, options});
}

void Communicator::all_to_all(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(), {ops::kAllToAll, input, output, shape, dtype, stream, widened(options)});
}

void Communicator::broadcast(const void* input, void* output, std::size_t count, DType dtype,
                             int root, Stream stream, const MoveOptions& options) {
  submit(engine(),
         {ops::kBroadcast, input, output, count, dtype, stream, widened(options), Root{root}});
}

void Communicator::barrier(Stream stream) {
  submit(engine(), {.how = ops::kBarrier, .stream = stream});
}

void Communicator::launch(const CustomKernel& kernel, DType dtype, Stream stream,
                          const LaunchOptions& options) {
  submit(engine(), {.how = ops::kUsersKernel,
                    .dtype = dtype,
                    .stream = stream,
                    .more = KernelArguments{kernel, options}});
}

void Communicator::gemm(const void* input, const void* weight, void* output, GemmShape shape,
                        DType dtype, Stream stream, const GemmOptions& options) {
  submit(engine(), {ops::kPlainGemm,
                    input,
                    output,
                    0,
                    dtype,
                    stream,
                    {},
                    GemmArguments{&kGemm, weight, shape, options}});
}

void Communicator::all_gather_gemm(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit(engine(), {ops::kGemmWithCollective,
                    input,
                    output,
                    0,
                    dtype,
                    stream,
                    {},
                    GemmArguments{&kAllGatherGemm, weight, shape, options}});
}

void Communicator::gemm_reduce_scatter(const void* input, const void* weight, void* output,
                                       GemmShape shape, DType dtype, Stream stream,
                                       const GemmOptions& options) {
  submit(engine(), {ops::kGemmWithCollective,
                    input,
                    output,
                    0,
                    dtype,
                    stream,
                    {},
                    GemmArguments{&kGemmReduceScatter, weight, shape, options}});
}

void Communicator::gemm_all_to_all(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit(engine(), {ops::kGemmWithCollective,
                    input,
                    output,
                    0,
                    dtype,
                    stream,
                    {},
                    GemmArguments{&kGemmAllToAll, weight, shape, options}});
}

void Communicator::gemm_all_reduce(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit(engine(), {ops::kGemmWithCollective,
                    input,
                    output,
                    0,
                    dtype,
                    stream,
                    {},
                    GemmArguments{&kGemmAllReduce, weight, shape, options}});
}

void Communicator::overlap_all_gather(const void* input, void* output, const Shape& shape,
                                      DType dtype, Stream stream, const ChunkWork& work,
                                      const OverlapOptions& options) {
  submit(engine(), {ops::kOverlapAllGather,
                    input,
                    output,
                    shape,
                    dtype,
                    stream,
                    {},
                    OverlapArguments{&work, options}});
}

void Communicator::overlap_reduce_scatter(const void* input, void* output, const Shape& shape,
                                          DType dtype, Stream stream, const ChunkWork& work,
                                          const OverlapOptions& options) {
  submit(engine(), {ops::kOverlapReduceScatter,
                    input,
                    output,
                    shape,
                    dtype,
                    stream,
                    {},
                    OverlapArguments{&work, options}});
}

void Communicator::overlap_all_gather_gemm(const void* input, void* gathered, GemmShape shape,
                                           DType dtype, Stream stream, const ChunkWork& gemm) {
  submit(engine(), {ops::kOverlapAllGatherGemm,
                    input,
                    gathered,
                    {shape.m, shape.k},
                    dtype,
                    stream,
                    {},
                    OverlapArguments{&gemm, {}, shape}});
}

void Communicator::overlap_gemm_reduce_scatter(void* output, GemmShape shape, DType dtype,
                                               Stream stream, const ChunkWork& gemm,
                                               const OverlapOptions& options) {
  submit(engine(), {ops::kOverlapGemmReduceScatter,
                    nullptr,
                    output,
                    {shape.m, shape.n},
                    dtype,
                    stream,
                    {},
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
  submit(engine(),
         {ops::kSendRecv, input, output, count, dtype, stream, widened(options), Link{to, from}});
}

TraceSummary Communicator::write_trace(const std::string& path) {
  const auto call = engine().begin();
  return timeline::write_trace(*engine_, path);
}

std::shared_ptr<void> Communicator::make_stream() {
  const std::shared_ptr<Queue> queue = engine().device->make_queue();
  return {queue, queue->stream()};
}

void Communicator::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes != 0) engine().device->copy(to, from, bytes, stream);
}

void Communicator::synchronize(Stream stream) {
  if (engine().birthplace.is_here()) engine_->device->synchronize(stream);
  check();
}

void Communicator::check() { engine().check(); }
void Communicator::abort() { engine().abort(); }

}  // namespace jitccl
