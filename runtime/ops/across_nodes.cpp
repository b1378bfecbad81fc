#include "runtime/ops/across_nodes.hpp"

#include <fmt/core.h>

#include <bit>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/engine/barrier.hpp"
#include "runtime/engine/compare.hpp"

namespace jitccl::across_nodes {
namespace {

/// How jitccl's own kernel reduces the nodes' results, where NCCL cannot or would do it otherwise.
std::optional<PartsArgs::How> own_reduction(DType dtype, ReduceOp reduce) {
  if (reduce == ReduceOp::bit_and) return PartsArgs::bit_and;
  if (reduce == ReduceOp::bit_or) return PartsArgs::bit_or;
  if (reduce == ReduceOp::bit_xor) return PartsArgs::bit_xor;
  if (dtype == DType::boolean) {
    const bool is_any = reduce == ReduceOp::sum || reduce == ReduceOp::max;
    return is_any ? PartsArgs::bit_or : PartsArgs::bit_and;
  }
  if (reduce != ReduceOp::max && reduce != ReduceOp::min) {
    if (dtype != DType::i16 && dtype != DType::u16) return {};
    return reduce == ReduceOp::sum ? PartsArgs::sum_of_16_bits : PartsArgs::product_of_16_bits;
  }
  constexpr std::array kExtrema{std::pair(DType::i16, PartsArgs::extremum_of_i16),
                                std::pair(DType::u16, PartsArgs::extremum_of_u16),
                                std::pair(DType::f16, PartsArgs::extremum_of_f16),
                                std::pair(DType::bf16, PartsArgs::extremum_of_bf16),
                                std::pair(DType::f32, PartsArgs::extremum_of_f32),
                                std::pair(DType::f64, PartsArgs::extremum_of_f64)};
  for (const auto& [its_dtype, how] : kExtrema) {
    if (its_dtype == dtype) return how;
  }
  return {};
}

}  // namespace

void begin(Engine& engine, const Operation& op, DType dtype, const ReduceOptions& options,
           Stream stream) {
  multinode::Multinode& nodes = *engine.multinode;
  const custom::CodeRef code = custom::Access::code(options.epilogue);
  // The nodes' steps have algorithms of their own, so one that is asked for is only checked.
  const Algorithm algorithm = options.algorithm == Algorithm::automatic
                                  ? op.algorithms.front().algorithm
                                  : options.algorithm;
  const Specialization call{op.id, algorithm, dtype, options.reduce, 1, {}, code};
  validate(call);
  check_factor(op, options);
  if (facts_of(dtype).kind == DTypeFacts::integer && options.reduce == ReduceOp::avg) {
    throw Error(
        ErrorCode::unsupported,
        fmt::format("the average of {} cannot be exact across nodes; take the sum, and divide it",
                    name(dtype)));
  }
  const Specialization kind = canonical(call);
  const u64 key = fingerprint({static_cast<u64>(op.id), static_cast<u64>(kind.dtype),
                               static_cast<u64>(kind.reduce), code ? code->digest.low : 0});
  const auto load = [&] {
    const bool sums_to_all = op.id == Op::all_reduce || op.id == Op::all_reduce_rmsnorm;
    prepare_within_node(engine, sums_to_all ? Op::reduce_scatter : op.id, dtype,
                        {.reduce = options.reduce});
    if (sums_to_all) prepare_within_node(engine, Op::all_gather, dtype, {});
    if (op.id != Op::all_reduce_rmsnorm && !code) return;
    engine.group.while_idle("load the kernel that finishes a sum", [&] {
      prepare_within_node(nodes.local(), code ? Op::all_reduce : op.id, dtype,
                          {.epilogue = options.epilogue});
    });
  };
  nodes.load_once(key, stream, std::cref(load));
  nodes.watchdog().follow(stream);
}

void reduce_scatter_on_rail(Engine& engine, const StagedPiece& piece, std::byte* output,
                            std::size_t count, DType dtype, ReduceOp reduce, Stream stream) {
  multinode::Multinode& nodes = *engine.multinode;
  const std::optional<PartsArgs::How> how = own_reduction(dtype, reduce);
  if (!how) {
    nodes.rail().reduce_scatter(piece.stage[1], output, count, dtype, reduce, stream);
    return;
  }
  const std::size_t bytes = count * size_of(dtype);
  if (bytes == 0) return;
  nodes.all_to_all_on_rail(piece.stage[1], piece.stage[0], bytes, stream);
  const PartsArgs args{reinterpret_cast<Pack*>(piece.stage[0]),
                       reinterpret_cast<Pack*>(output),
                       static_cast<u32>(bytes / kPackBytes),
                       static_cast<u32>(nodes.layout().nodes()),
                       *how,
                       reduce == ReduceOp::min};
  engine.device->launch({.function = barrier_kernel(engine).reduce_parts.get(),
                         .blocks = std::min(static_cast<int>(args.packs / kMaxThreads) + 1,
                                            engine.topology.max_blocks),
                         .threads = kMaxThreads,
                         .args = std::as_bytes(std::span(&args, 1)),
                         .stream = stream,
                         .may_start_early = false});
}

void sum_to_all(Engine& engine, const void* input, void* output, std::size_t bytes, DType dtype,
                const ReduceOptions& options, u64 mark, Stream stream) {
  multinode::Multinode& nodes = *engine.multinode;
  const ReduceOp reduce = options.reduce;
  const std::size_t size = nodes.layout().node_size();
  const bool is_exact = own_reduction(dtype, reduce).has_value();
  // Then the nodes share a slice out among themselves, in whole packs.
  const std::size_t shares = is_exact ? nodes.layout().nodes() : 1;
  const std::size_t unit = size * shares * kPackBytes;
  const Rows whole{1, bytes};
  // Each element is summed on one rail and handed to the others, so all ranks get the same bits.
  const auto slice_of = [&](const Piece& piece) {
    return (piece.bytes + unit - 1) / unit * shares * kPackBytes;
  };
  const auto is_ragged = [&](const Piece& piece) { return slice_of(piece) * size != piece.bytes; };
  const auto scatter = [&](const StagedPiece& piece) {
    std::byte* const from = piece_of(input, whole, piece);
    if (is_ragged(piece)) nodes.copy(piece.stage[0], from, piece.bytes, stream);
    enqueue_within_node(engine, {ops::kReduceScatter,
                                 is_ragged(piece) ? piece.stage[0] : from,
                                 piece.stage[1],
                                 slice_of(piece) / size_of(dtype) * size,
                                 dtype,
                                 stream,
                                 {.reduce = reduce, .factor = options.factor}});
  };
  const auto sum = [&](const StagedPiece& piece, Stream on) {
    const std::size_t share = slice_of(piece) / shares;
    if (!is_exact) {
      nodes.rail().all_reduce(piece.stage[1], share / size_of(dtype), dtype, reduce, on);
      return;
    }
    std::byte* const own = piece.stage[1] + nodes.node() * share;
    reduce_scatter_on_rail(engine, piece, own, share / size_of(dtype), dtype, reduce, on);
    nodes.rail().all_gather(own, piece.stage[1], share, on);
  };
  const auto gather = [&](const StagedPiece& piece) {
    std::byte* const to = piece_of(output, whole, piece);
    enqueue_within_node(engine,
                        {ops::kAllGather, piece.stage[1], is_ragged(piece) ? piece.stage[0] : to,
                         slice_of(piece) / size_of(dtype), dtype, stream});
    if (is_ragged(piece)) nodes.copy(to, piece.stage[0], piece.bytes, stream);
  };
  nodes.in_pieces(whole, nodes.stage_bytes() / unit * size * shares, mark, stream,
                  {std::cref(scatter), std::cref(sum), std::cref(gather)});
}

void* room_for_sum(Engine& engine, const Operation& op, std::size_t bytes, Stream stream) {
  Engine& local = engine.multinode->local();
  reserve_scratch(local, op, bytes, stream);
  // Freeing it would wait for the device, on which a peer may be waiting for this rank.
  local.scratch.keep();
  return local.scratch.data();
}

void finish(Engine& engine, const Operation& op, const Call& call, Rows part,
            const std::function<void(void* output, u64 mark)>& sum) {
  multinode::Multinode& nodes = *engine.multinode;
  void* const result = call.output;
  const DType dtype = call.dtype;
  Stream stream = call.stream;
  const ReduceOptions& options = call.options;
  const Epilogue& epilogue = options.epilogue;
  const Extent output{result, part.total()};
  void* total = result;
  u64 mark = nodes.mark_of(
      op, dtype, part,
      fingerprint({static_cast<u64>(options.reduce), std::bit_cast<u64>(options.factor)}));
  const custom::CodeRef code = custom::Access::code(epilogue);
  if (code) {
    custom::Binding binding(*code, custom::Access::arguments(epilogue), dtype);
    const bool reads_output = std::ranges::count(binding.extents, output.data, &Extent::data) != 0;
    binding.add_buffers(*code, {}, output);
    if (reads_output) total = room_for_sum(engine, op, output.bytes, stream);
    // The node's own kernels know nothing of the epilogue, so a barrier compares it.
    mark = fingerprint({mark, code->digest.low});
    if (op.id == Op::all_reduce) mark = fingerprint({mark, binding.shape, binding.scalars});
    enqueue_barrier(engine, stream, mark);
    if (op.id == Op::all_reduce) {
      enqueue_comparison(engine, barrier_kernel(engine),
                         std::span(binding.extents).first(kMaxSlots), stream,
                         /*for_call_check=*/true);
    }
  }
  sum(total, mark);
  if (code) {
    enqueue_within_node(nodes.local(), {ops::kAllReduce,
                                        total,
                                        result,
                                        output.bytes / size_of(dtype),
                                        dtype,
                                        stream,
                                        {.epilogue = epilogue}});
  }
  nodes.watchdog().seal(stream, one_output(engine, call, output.bytes)[0]);
}

}  // namespace jitccl::across_nodes
