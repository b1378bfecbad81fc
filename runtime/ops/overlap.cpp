// Collectives that run beside the caller's own work, or around the caller's own GEMM.

#include <fmt/core.h>

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/engine/fork.hpp"
#include "runtime/ops/call.hpp"

namespace jitccl {
namespace {

constexpr int kMaxChunks = 64;
/// A row of every chunk is whole packs. Wide chunks also keep to the tiles of usual GEMMs.
constexpr std::size_t kColumnStep = 8;
constexpr std::size_t kWideColumnStep = 256;

void check(const Operation& op, const ChunkWork& work, const OverlapOptions& options) {
  if (!work) refuse(op, "the callback is empty");
  if (options.schedule != Schedule::ring && options.schedule != Schedule::pipeline) {
    refuse(op, fmt::format("{} is no schedule", static_cast<int>(options.schedule)));
  }
  if (options.chunks < 1 || options.chunks > kMaxChunks) {
    refuse(op, fmt::format("chunks must be from 1 to {}, not {}", kMaxChunks, options.chunks));
  }
  if (options.multiprocessors < 1) refuse(op, "multiprocessors must be at least 1");
}

/// At most half, which leaves a small device room to compute.
int budget_of(const Engine& engine, const OverlapOptions& options) {
  return std::min(options.multiprocessors, std::max(engine.topology.max_blocks / 2, 1));
}

/// `reserved` multiprocessors are the communication's.
void call_back(Engine& engine, const ChunkWork& work, Chunk chunk, int reserved = 0) {
  chunk.multiprocessors = std::max(engine.device->info().usable_multiprocessors - reserved, 1);
  const auto stamp = [&](Activity activity) {
    if (engine.timeline) engine.sequencer.stamp(barrier_kernel(engine), activity, chunk.stream);
  };
  stamp(Activity::callback_begins);
  engine.call_back(work, chunk);
  stamp(Activity::callback_ends);
}

std::byte* address_on(int rank, const RegisteredSlice& place) {
  return place.region->on[rank].get() + place.offset;
}

/// One call of gemm_reduce_scatter, whose chunks go through the scratch memory.
class Scatter {
 public:
  Scatter(Engine& engine, void* output, GemmShape shape, DType dtype, const ChunkWork& gemm,
          Stream stream)
      : engine_(engine),
        output_(static_cast<std::byte*>(output)),
        shape_(shape),
        dtype_(dtype),
        gemm_(gemm),
        stream_(stream),
        world_(engine.world()),
        shard_(part_of(kGemmReduceScatter, {shape.m, shape.n}, 0, world_, dtype).total()) {
    validate(kernel());
    if (shape.n == 0 || shape.n % kColumnStep != 0) {
      refuse(kGemmReduceScatter,
             fmt::format("n must be a positive multiple of 8, not {}", shape.n));
    }
    if (shard_ > kMaxLaunchBytes)
      refuse(kGemmReduceScatter, "the output is above the limit of 1 GiB");
    check_buffer(kGemmReduceScatter, "output", output, shard_, dtype);
  }

  /// The whole GEMM, and then the collective.
  void run_in_turn() {
    reserve(world_);
    multiply(0, shape_.m, 0, shape_.n, engine_.scratch.data());
    enqueue(engine_, {ops::kReduceScatter, engine_.scratch.data(), output_, shape_.m * shape_.n,
                      dtype_, stream_});
  }

  /// The scratch memory has an inbox with a shard from each rank, and then those to be sent.
  void run_ring() {
    const int rank = engine_.group.rank();
    const RegisteredSlice scratch = reserve(2 * world_ - 1);
    const Kernel& sum = engine_.kernels.get(kernel());
    const std::size_t rows = shape_.m / world_;
    // Peers may still be using their scratch memory for an earlier call.
    enqueue_barrier(engine_, stream_, mark());
    Fork fork(engine_, stream_);
    try {
      for (int step = 1; step < world_; ++step) {
        const int owner = (rank + step) % world_;
        std::byte* const product = address_on(rank, scratch) + (world_ + step - 1) * shard_;
        multiply(owner * rows, rows, 0, shape_.n, product);
        engine_.device->copy(address_on(owner, scratch) + rank * shard_, product, shard_,
                             fork.branch(owner));
      }
      multiply(rank * rows, rows, 0, shape_.n, address_on(rank, scratch) + rank * shard_);
    } catch (...) {
      // A copy must not land in memory that a peer's next call is using.
      fork.join();
      enqueue_barrier(engine_, stream_, mark());
      throw;
    }
    fork.join();
    Window inbox{};
    for (int sender = 0; sender < world_; ++sender) {
      inbox.base[sender] = reinterpret_cast<Pack*>(address_on(rank, scratch) + sender * shard_);
    }
    // The kernel's first barrier tells it that the peers' copies have landed.
    reduce(sum, inbox, 0, 0, shape_.n, engine_.topology.max_blocks, stream_);
  }

  void run_pipeline(const OverlapOptions& options) {
    const RegisteredSlice scratch = reserve(world_);
    const Kernel& sum = engine_.kernels.get(kernel());
    const int budget = budget_of(engine_, options);
    // What one rank left free on a shared GPU, another's GEMM would take.
    const int reserved = engine_.topology.contended ? 0 : budget;
    const std::size_t step =
        shape_.n >= kWideColumnStep * options.chunks ? kWideColumnStep : kColumnStep;
    const std::size_t steps = (shape_.n + step - 1) / step;
    const std::size_t chunks = std::min<std::size_t>(options.chunks, steps);
    const auto edge = [&](std::size_t chunk) {
      return std::min(steps * chunk / chunks * step, shape_.n);
    };
    Fork fork(engine_, stream_);
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
      const std::size_t first = edge(chunk);
      const std::size_t columns = edge(chunk + 1) - first;
      const std::size_t offset = first * shape_.m * size_of(dtype_);
      multiply(0, shape_.m, first, columns, engine_.scratch.data() + offset,
               chunk == 0 ? 0 : reserved);
      const Window products = scratch.region->window(scratch.offset + offset);
      const std::size_t part = shard_ / shape_.n * columns;
      if (chunk + 1 < chunks) {
        fork.catch_up();
        reduce(sum, products, part, first, columns, budget, fork.side());
      } else {
        fork.join();
        reduce(sum, products, part, first, columns, engine_.topology.max_blocks, stream_);
      }
    }
  }

 private:
  [[nodiscard]] Specialization kernel() const {
    return {Op::reduce_scatter, Algorithm::one_stage, dtype_, ReduceOp::sum,
            engine_.topology.world};
  }
  [[nodiscard]] u64 mark() const {
    return fingerprint({shape_.m, shape_.n, static_cast<u64>(dtype_)});
  }

  /// Calls on other streams may still be using the memory, so this one follows them.
  RegisteredSlice reserve(std::size_t shards) {
    const RegisteredSlice place =
        reserve_scratch(engine_, kGemmReduceScatter, shards * shard_, stream_);
    engine_.sequencer.follow(barrier_kernel(engine_), stream_);
    return place;
  }

  void multiply(std::size_t first_row, std::size_t rows, std::size_t first_column,
                std::size_t columns, void* product, int reserved = 0) {
    if (rows == 0) return;
    call_back(engine_, gemm_,
              {stream_, 0, first_row, rows, first_column, columns, nullptr, product}, reserved);
  }

  /// Sums some columns of the output. Rank r's terms lie r * `step` into each of the `sources`.
  void reduce(const Kernel& sum, const Window& sources, std::size_t step, std::size_t first_column,
              std::size_t columns, int blocks, Stream stream) {
    const std::size_t element = size_of(dtype_);
    const auto bytes = static_cast<u32>(shard_ / shape_.n * columns);
    CollectiveArgs args{.output = output_ + first_column * element,
                        .bytes = bytes,
                        .row_bytes = bytes,
                        .pitch = shape_.n * element,
                        .step = step,
                        .output_row_packs = static_cast<u32>(columns * element / kPackBytes),
                        .sources = sources,
                        .poison = {poison_of(engine_.topology.family, output_, shard_, dtype_)}};
    const int wanted = static_cast<int>(bytes / kPackBytes / kMaxThreads) + 1;
    const Plan plan{.threads = kMaxThreads, .blocks = std::min(wanted, blocks)};
    engine_.sequencer.fill_team_args(args.team, engine_.workspace.all, sum, plan,
                                     fingerprint({mark(), step, first_column, columns}), stream);
    args.team.uses_pdl = false;  // With PDL, two chunks' blocks would exceed the budget.
    const std::array extents{Extent{output_, shard_}};
    engine_.sequencer.launch(sum, plan.blocks, plan.threads, args, stream, extents);
  }

  Engine& engine_;
  std::byte* output_;
  GemmShape shape_;
  DType dtype_;
  const ChunkWork& gemm_;
  Stream stream_;
  int world_;
  std::size_t shard_;  ///< In bytes.
};

/// Runs a collective on the side stream, while the callback enqueues its work.
template <const Operation& Which, const Implementation& Collective>
void beside(Engine& engine, const Call& call) {
  const auto& [work, options, unused] = std::get<OverlapArguments>(call.more);
  check(Which, *work, options);
  Fork fork(engine, call.stream);
  const int budget = budget_of(engine, options);
  enqueue(
      engine,
      {Collective, call.input, call.output, call.shape, call.dtype, fork.side(), {}, {}, budget});
  call_back(engine, *work, {call.stream}, budget);
  fork.join();
}

template <const Implementation& Collective>
Outputs outputs_of(const Engine& engine, const Call& call) {
  return Collective.outputs(engine, call);
}

template <const Operation& Which, const Implementation& Collective>
constexpr Implementation kBeside{Implementation::all_ranks, shape_facts, outputs_of<Collective>,
                                 beside<Which, Collective>, beside<Which, Collective>};

/// The call's shape is that of the matrix that the ranks share, so the side of the product that
/// only the caller's GEMM knows of is left out.
u64 facts(const Call& call) {
  return fingerprint({shape_facts(call), static_cast<u64>(call.dtype)});
}

Outputs gathered_input(const Engine& engine, const Call& call) {
  return one_output(engine, call, part_of(kAllGatherGemm, call.shape, 0, 1, call.dtype).total());
}

void all_gather_gemm(Engine& engine, const Call& call) {
  const ChunkWork& gemm = *std::get<OverlapArguments>(call.more).work;
  const GemmShape shape = std::get<OverlapArguments>(call.more).shape;
  const void* const input = call.input;
  void* const gathered = call.output;
  const DType dtype = call.dtype;
  Stream stream = call.stream;
  const Operation& op = kAllGatherGemm;
  const int rank = engine.rank();
  const int world = engine.world();
  check(op, gemm, {});
  const std::size_t shard = part_of(op, {shape.m, shape.k}, 0, world, dtype).total();
  const bool in_place =
      check_buffers(op, input, gathered, dtype, {1, shard}, {.output = true}, rank, world);
  const auto multiply = [&](std::size_t first_row, std::size_t rows, const void* data) {
    if (rows != 0) call_back(engine, gemm, {stream, 0, first_row, rows, 0, shape.n, data});
  };
  if (shard == 0 || engine.multinode) {
    enqueue(engine, {ops::kAllGather, input, gathered, shard / size_of(dtype), dtype, stream});
    multiply(0, shape.m, gathered);
    return;
  }

  // Peers fetch the shard from the first of these that they can reach: the input, its place in the
  // gathered input, or the scratch memory.
  const auto part = [&](int of) { return static_cast<std::byte*>(gathered) + of * shard; };
  RegisteredSlice source = in_place ? RegisteredSlice{} : engine.buffers.find(input, shard);
  const RegisteredSlice whole =
      source ? RegisteredSlice{} : engine.buffers.find(gathered, world * shard);
  if (!source) source = whole ? whole : reserve_scratch(engine, op, shard, stream);
  const auto shard_of = [&](int of) { return address_on(of, source) + (whole ? of * shard : 0); };
  const u64 mark = fingerprint({shard, source.buffer_id, source.offset, u64{bool{whole}}});
  engine.sequencer.follow(barrier_kernel(engine), stream);
  if (shard_of(rank) != input) engine.device->copy(shard_of(rank), input, shard, stream);
  // Peers may still be producing their shards.
  enqueue_barrier(engine, stream, mark);

  const jit::Family family = engine.topology.family;
  Fork fork(engine, stream);
  const std::size_t rows = shape.m / world;
  const bool fetches_at_once = engine.topology.is_mesh();
  for (int step = 1; step < world && fetches_at_once; ++step) {
    const int owner = (rank + step) % world;
    engine.device->copy(part(owner), shard_of(owner), shard, fork.branch(owner));
  }
  for (int step = 0; step < world; ++step) {
    const int owner = (rank + step) % world;
    const int next = (owner + 1) % world;
    if (next != rank && fetches_at_once) {
      fork.merge(next);
    } else if (next != rank) {
      engine.device->copy(part(next), shard_of(next), shard, fork.side());
    } else {
      if (!in_place && !whole) engine.device->copy(part(rank), input, shard, fork.side());
      // No rank may reuse its shard until all have fetched it. Later calls follow only kernels.
      enqueue_barrier(engine, fork.side(), mark, poison_of(family, gathered, world * shard, dtype));
    }
    // A copy goes on after a failure, and the caller's GEMM would make stale rows plausible.
    if (step != 0) {
      engine.sequencer.poison_if_failed(
          barrier_kernel(engine), poison_of(family, part(owner), shard, dtype), stream, false);
    }
    multiply(owner * rows, rows, step == 0 ? input : part(owner));
    next != rank ? fork.hand_back() : fork.join();
  }
}

void gemm_reduce_scatter(Engine& engine, const Call& call) {
  const auto& [gemm, options, shape] = std::get<OverlapArguments>(call.more);
  check(kGemmReduceScatter, *gemm, options);
  Scatter scatter(engine, call.output, shape, call.dtype, *gemm, call.stream);
  if (shape.m == 0 || engine.multinode) {
    scatter.run_in_turn();
  } else if (options.schedule == Schedule::ring) {
    scatter.run_ring();
  } else {
    scatter.run_pipeline(options);
  }
}

}  // namespace

const Implementation ops::kOverlapAllGather = kBeside<jitccl::kAllGather, ops::kAllGather>;
const Implementation ops::kOverlapReduceScatter =
    kBeside<jitccl::kReduceScatter, ops::kReduceScatter>;
const Implementation ops::kOverlapAllGatherGemm{Implementation::all_ranks, facts, gathered_input,
                                                all_gather_gemm, all_gather_gemm};
const Implementation ops::kOverlapGemmReduceScatter{Implementation::all_ranks, facts,
                                                    outputs_of<ops::kReduceScatter>,
                                                    gemm_reduce_scatter, gemm_reduce_scatter};

}  // namespace jitccl
