#include "runtime/ops/moe/tiles.hpp"

namespace jitccl::moe {
namespace {

const Routed<MoeCombine>& routed(const Call& call) {
  return std::get<Routed<MoeCombine>>(call.more);
}
bool is_grouped(const Call& call) { return routed(call).routing.grouped.rows != nullptr; }

/// The output comes first, and the input second.
std::array<NamedBuffer, 4> arguments_of(const Engine& engine, const Call& call) {
  const Operation& op = kMoeCombine;
  const auto& [shape, it] = routed(call);
  const std::size_t row = check_shape(op, shape, engine.topology.world, call.dtype);
  check_row_count(op, it.grouped.input_rows);
  const std::size_t slots = engine.topology.world * shape.capacity;
  const std::size_t entries = slots * shape.top_k * sizeof(u32);
  if (is_grouped(call) ? it.received_ids != nullptr : it.grouped.weights != nullptr) {
    refuse(op, "it takes either received_ids, or the rows and weights of a grouped input");
  }
  return {
      {{"output", call.output, shape.tokens * row, call.dtype},
       {"input", call.input, (is_grouped(call) ? it.grouped.input_rows : slots) * row, call.dtype},
       is_grouped(call) ? NamedBuffer{"rows", it.grouped.rows, entries, DType::i32}
                        : NamedBuffer{"received_ids", it.received_ids, entries, DType::i32},
       {"weights", it.grouped.weights, it.grouped.weights != nullptr ? entries : 0, DType::f32}}};
}

u64 facts(const Call& call) {
  const MoeShape& shape = routed(call).shape;
  return fingerprint(
      {shape.capacity, shape.hidden, static_cast<u64>(shape.top_k), u64{is_grouped(call)}});
}

Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, arguments_of(engine, call).front().bytes);
}

void within_node(Engine& engine, const Call& call) {
  const auto& [shape, it] = routed(call);
  const Operation& op = kMoeCombine;
  const auto all = arguments_of(engine, call);
  check_apart(op, all, 1);
  const auto extents = extents_of(all);
  Channel& channel = engine.workspace.all;
  const std::size_t row_bytes = shape.hidden * size_of(call.dtype);
  CombineArgs args{
      tile_args(op, channel, shape, tiles_of(row_bytes)),
      {call.input, it.grouped.rows, it.grouped.weights, static_cast<u32>(it.grouped.input_rows),
       static_cast<u32>(row_bytes), static_cast<u32>(shape.top_k)},
      is_grouped(call) ? it.grouped.rows : it.received_ids,
      call.output,
      {outputs(engine, call).front()}};

  Request request{shape.capacity * row_bytes, BufferKind::plain, it.algorithm};
  RegisteredSlice source;
  if (!is_grouped(call) && row_bytes % kPackBytes == 0) {
    source = reach(engine, op, request, call.stream, {extents[1]}).slices[0];
  }
  if (source) request.buffer_kind = BufferKind::registered;
  Specialization wanted{op.id, {}, call.dtype, ReduceOp::sum, channel.world};
  Plan grid = plan_call(engine, wanted, request);
  const bool pushes = grid.method->algorithm == Algorithm::push;
  const bool fits = cut_into_shares(args, channel, grid, packs_of(row_bytes), pushes);
  if (pushes && !fits) grid = stand_in_for(grid, engine, op, request);
  if (!fits || !grid.method->can_be_direct()) source = {};
  if (source) {
    args.data = source.region->window(source.offset);
  } else if (!pushes || !fits) {
    grid = cut_into_pieces(args, grid, channel.world);
  }
  wanted.algorithm = grid.method->algorithm;
  const Kernel& kernel = engine.kernels.get(wanted);
  engine.sequencer.fill_team_args(args.team, channel, kernel, grid,
                                  fingerprint({source.buffer_id, source.offset}), call.stream);
  engine.sequencer.launch(kernel, grid.blocks, grid.threads, args, call.stream, extents);
}

}  // namespace
}  // namespace jitccl::moe

const jitccl::Implementation jitccl::ops::kMoeCombine{
    Implementation::all_ranks,
    moe::facts,
    moe::outputs,
    moe::within_node,
    [](Engine&, const Call&) { moe::refuse_across_nodes(jitccl::kMoeCombine); },
    moe::prepare};
