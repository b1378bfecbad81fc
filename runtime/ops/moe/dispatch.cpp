#include <fmt/core.h>

#include "runtime/ops/moe/tiles.hpp"

namespace jitccl::moe {
namespace {

constexpr std::size_t kOutputs = std::extent_v<decltype(DispatchArgs::poison)>;
constexpr std::size_t kMaxAlignment = 65536;

const Routed<MoeDispatch>& routed(const Call& call) {
  return std::get<Routed<MoeDispatch>>(call.more);
}

void check_options(const MoeDispatch& routing, int world) {
  const Operation& op = kMoeDispatch;
  const int most = world * static_cast<int>(kMaxLocalExperts);
  if (routing.experts < 1 || routing.experts > most) {
    refuse(op, fmt::format("there are {} experts. Valid values: 1 to {}", routing.experts, most));
  }
  if (routing.alignment < 1 || routing.alignment > kMaxAlignment) {
    refuse(op, fmt::format("the alignment is {}. Valid values: 1 to {}", routing.alignment,
                           kMaxAlignment));
  }
  if (routing.scale_bytes > kMaxLaunchBytes) refuse(op, "scale_bytes is above the limit of 1 GiB");
  check_row_count(op, routing.grouped_rows);
  if (routing.rows == nullptr && (routing.grouped != nullptr || routing.expert_counts != nullptr)) {
    refuse(op, "grouped and expert_counts need rows");
  }
  if (routing.scales != nullptr && routing.scale_bytes == 0) refuse(op, "scales need scale_bytes");
}

/// The first kOutputs are written. Those that the call does not have are empty.
std::array<NamedBuffer, kOutputs + 4> arguments_of(const Engine& engine, const Call& call) {
  const auto& [shape, it] = routed(call);
  const int world = engine.topology.world;
  const std::size_t row = check_shape(kMoeDispatch, shape, world, call.dtype);
  check_options(it, world);
  const std::size_t slots = world * shape.capacity;
  const std::size_t by_source = call.output != nullptr || it.grouped == nullptr ? slots : 0;
  const std::size_t grouped = it.grouped != nullptr ? it.grouped_rows : 0;
  const std::size_t received = slots * shape.top_k * sizeof(u32);
  const std::size_t sent = shape.tokens * shape.top_k * sizeof(u32);
  const bool has_weights = it.received_weights != nullptr;
  const std::size_t experts = local_experts(it.experts, world, engine.group.rank());
  return {
      {{"output", call.output, by_source * row, call.dtype},
       {"grouped", it.grouped, grouped * row, call.dtype},
       {"received_scales", it.received_scales, by_source * it.scale_bytes, DType::u8},
       {"grouped_scales", it.grouped_scales, grouped * it.scale_bytes, DType::u8},
       {"received_ids", it.received_ids, received, DType::i32},
       {"received_weights", it.received_weights, has_weights ? received : 0, DType::f32},
       {"rows", it.rows, it.rows != nullptr ? received : 0, DType::i32},
       {"expert_counts", it.expert_counts, it.rows != nullptr ? experts * sizeof(u32) : 0,
        DType::i32},
       {"input", call.input, shape.tokens * row, call.dtype},
       {"scales", it.scales, shape.tokens * it.scale_bytes, DType::u8},
       {"ids", it.ids, it.ids_are_i64 ? 2 * sent : sent, it.ids_are_i64 ? DType::i64 : DType::i32},
       {"weights", it.weights, has_weights ? sent : 0, DType::f32}}};
}

u64 facts(const Call& call) {
  const auto& [shape, it] = routed(call);
  return fingerprint({shape.capacity, shape.hidden, static_cast<u64>(shape.top_k),
                      static_cast<u64>(call.dtype), static_cast<u64>(it.experts), it.scale_bytes,
                      u64{it.received_weights != nullptr}, u64{it.grouped != nullptr}});
}

Outputs outputs(const Engine& engine, const Call& call) {
  const auto all = arguments_of(engine, call);
  Outputs written{};
  std::transform(all.begin(), all.begin() + kOutputs, written.begin(), [&](const NamedBuffer& one) {
    return poison_of(engine.topology.family, const_cast<void*>(one.data), one.bytes, one.dtype);
  });
  return written;
}

/// The outputs by source as the peers reach them, if they can and have a use for them.
std::array<RegisteredSlice, 2> reach_outputs(Engine& engine, const Call& call,
                                             const GraphBuffers::Buffers& outputs,
                                             const Request& request) {
  const auto& [shape, it] = routed(call);
  const Channel& channel = engine.workspace.all;
  // All routing then waits in staging memory at once, and threads count their tiles in 32 bits.
  const std::size_t row_bytes = std::max(shape.hidden * size_of(call.dtype), it.scale_bytes);
  if (it.grouped != nullptr || shape.capacity * tiles_of(row_bytes) * kTileLanes > kMaxEntries ||
      channel.world * shape.capacity * shape.top_k > channel.sinks.bank_packs) {
    return {};
  }
  return reach(engine, kMoeDispatch, request, call.stream, outputs).slices;
}

struct Contents {
  bool routing;
  bool tokens;
};

DispatchArgs args_of(const Engine& engine, const Call& call, std::span<const NamedBuffer> all,
                     Contents sends) {
  const auto& [shape, it] = routed(call);
  const Channel& channel = engine.workspace.all;
  const std::size_t row_bytes = shape.hidden * size_of(call.dtype);
  const auto payload = [&](const void* input, std::size_t first_output, std::size_t bytes) {
    const auto output = [&](const NamedBuffer& one) {
      return one.bytes != 0 ? const_cast<void*>(one.data) : nullptr;
    };
    if (!sends.tokens) return Payload{};
    return Payload{input, output(all[first_output]), output(all[first_output + 1]),
                   static_cast<u32>(bytes), static_cast<u32>(tiles_of(bytes))};
  };
  const std::size_t tiles = 1 + tiles_of(row_bytes) + tiles_of(it.scale_bytes);
  DispatchArgs args{tile_args(kMoeDispatch, channel, shape, tiles),
                    {payload(call.input, 0, row_bytes), payload(it.scales, 2, it.scale_bytes)},
                    {},
                    it.ids,
                    it.weights,
                    it.received_ids,
                    it.received_weights,
                    it.rows,
                    it.expert_counts};
  args.token_tiles = u32{sends.routing} + args.payloads[0].tiles + args.payloads[1].tiles;
  for (int rank = 0; rank <= channel.world; ++rank) {
    args.first_experts[rank] = first_expert(it.experts, channel.world, rank);
  }
  args.grouped_rows = static_cast<u32>(it.grouped_rows);
  args.alignment = static_cast<u32>(it.alignment);
  args.has_wide_ids = it.ids_are_i64;
  args.sends_routing = sends.routing;
  // A failure lasts, so the last launch knows of any before it.
  if (sends.tokens) std::copy_n(outputs(engine, call).begin(), kOutputs, args.poison);
  return args;
}

void launch(Engine& engine, const Call& call, DispatchArgs args, std::span<const Extent> extents) {
  const Operation& op = kMoeDispatch;
  Channel& channel = engine.workspace.all;
  const auto& [tokens, scales] = args.payloads;
  const std::size_t route_packs = args.sends_routing ? args.top_k : 0;
  // A launch with no tokens is planned by its routes.
  const std::size_t row_bytes = tokens.tiles != 0 ? tokens.row_bytes : route_packs * kPackBytes;
  Request request{args.capacity * row_bytes, BufferKind::plain, routed(call).routing.algorithm};
  auto sinks = reach_outputs(engine, call, {extents[0], extents[2]}, request);
  if (sinks[0]) request.buffer_kind = BufferKind::registered;
  Specialization wanted{op.id, {}, call.dtype, ReduceOp::sum, channel.world};
  Plan grid = plan_call(engine, wanted, request);
  const std::size_t packs = route_packs + packs_of(tokens.row_bytes) + packs_of(scales.row_bytes);
  if (grid.method->algorithm == Algorithm::push &&
      !cut_into_shares(args, channel, grid, packs, /*mails_packs=*/true)) {
    grid = stand_in_for(grid, engine, op, request);
  }
  wanted.algorithm = grid.method->algorithm;
  if (!grid.method->can_be_direct()) sinks = {};
  if (sinks[0]) {
    args.data = sinks[0].region->window(sinks[0].offset);
    if (sinks[1]) args.scale_outputs = sinks[1].region->window(sinks[1].offset);
    grid = within_tiles(args, grid);
  } else if (wanted.algorithm != Algorithm::push) {
    grid = cut_into_pieces(args, grid, wanted.algorithm == Algorithm::write ? channel.world : 1);
  }
  const Kernel& kernel = engine.kernels.get(wanted);
  const u64 mark =
      fingerprint({sinks[0].buffer_id, sinks[0].offset, sinks[1].buffer_id, sinks[1].offset});
  engine.sequencer.fill_team_args(args.team, channel, kernel, grid, mark, call.stream);
  engine.sequencer.launch(kernel, grid.blocks, grid.threads, args, call.stream, extents);
}

void within_node(Engine& engine, const Call& call) {
  const auto all = arguments_of(engine, call);
  check_apart(kMoeDispatch, all, kOutputs);
  const auto send = [&](Contents contents) {
    launch(engine, call, args_of(engine, call, all, contents), extents_of(all));
  };
  // A token can go straight to its rows only once all routing has arrived.
  const bool routes_first = routed(call).routing.grouped != nullptr;
  if (routes_first) send({.routing = true, .tokens = false});
  send({.routing = !routes_first, .tokens = true});
}

}  // namespace
}  // namespace jitccl::moe

const jitccl::Implementation jitccl::ops::kMoeDispatch{
    Implementation::all_ranks,
    moe::facts,
    moe::outputs,
    moe::within_node,
    [](Engine&, const Call&) { moe::refuse_across_nodes(jitccl::kMoeDispatch); },
    moe::prepare};
