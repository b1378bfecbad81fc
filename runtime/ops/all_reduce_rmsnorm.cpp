#include <fmt/core.h>

#include <bit>

#include "runtime/dispatch/pieces.hpp"
#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/moe/tiles.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

/// The most positions that a launch has. It keeps NormArgs::row_reciprocal exact.
constexpr std::size_t kMaxPositions = std::size_t{1} << 26;

using Extents = std::array<Extent, 10>;

/// It is null unless the input is the results of experts.
const MoeNorm* experts_of(const Call& call) { return std::get_if<MoeNorm>(&call.more); }

const RmsNorm& norm_of(const Call& call) {
  return experts_of(call) != nullptr ? experts_of(call)->norm : std::get<RmsNorm>(call.more);
}

const Operation& operation_of(const Call& call) {
  return experts_of(call) != nullptr ? kMoeAllReduceRmsNorm : kAllReduceRmsNorm;
}

/// It has no terms unless the input is the results of experts.
ExpertSumArgs expert_sum_of(const Call& call) {
  if (experts_of(call) == nullptr) return {};
  const Operation& op = kMoeAllReduceRmsNorm;
  const auto& [norm, sum, top_k] = *experts_of(call);
  const auto extents = call.shape.extents();
  moe::check_top_k(op, top_k);
  const std::size_t terms = std::min(extents[0], moe::kMaxEntries + 1) * top_k;
  if (terms > moe::kMaxEntries) refuse(op, "tokens x top_k is above the limit of 2^28");
  const std::size_t rows = sum.rows != nullptr ? sum.input_rows : terms;
  moe::check_row_count(op, rows);
  return {call.input,
          sum.rows,
          sum.weights,
          static_cast<u32>(rows),
          static_cast<u32>(extents[1] * size_of(call.dtype)),
          static_cast<u32>(top_k)};
}

std::pair<std::size_t, std::size_t> sides_of(const Call& call) {
  return {call.shape.extents()[0], call.shape.extents()[1]};
}

DType residual_dtype(const Call& call) {
  return norm_of(call).residual_is_f32 ? DType::f32 : call.dtype;
}

/// The scales that the call writes, if any.
Extent scales_of(const Call& call) {
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = norm_of(call);
  if (norm.block_scales == nullptr) return {norm.token_scales, tokens * sizeof(float)};
  return {norm.block_scales, tokens * (hidden / kScaleBlock) * sizeof(float)};
}

Extents check_tensors(const Call& call) {
  const void* const input = call.input;
  void* const output = call.output;
  const DType dtype = call.dtype;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = norm_of(call);
  const Operation& op = operation_of(call);
  if (hidden == 0 || hidden % 8 != 0 || hidden > kMaxHidden) {
    refuse(op, fmt::format("the hidden size must be a multiple of 8 from 8 to {}, not {}",
                           kMaxHidden, hidden));
  }
  const std::size_t bytes = part_of(op, {tokens, hidden}, 0, 1, dtype).total();
  if (!(norm.epsilon >= 0)) refuse(op, "epsilon must not be negative");
  const int scales = (norm.static_scale != nullptr ? 1 : 0) +
                     (norm.token_scales != nullptr ? 1 : 0) +
                     (norm.block_scales != nullptr ? 1 : 0);
  if (scales != (norm.fp8_output != nullptr ? 1 : 0)) {
    refuse(op, "fp8_output goes with exactly one of static_scale, token_scales and block_scales");
  }
  if (norm.block_scales != nullptr && hidden % kScaleBlock != 0) {
    refuse(op, fmt::format("block_scales need a hidden size that is a multiple of {}, not {}",
                           kScaleBlock, hidden));
  }
  const auto [written_scales, scale_bytes] = scales_of(call);
  const ExpertSumArgs experts = expert_sum_of(call);
  const std::size_t terms = tokens * experts.top_k;
  const std::size_t input_bytes =
      terms != 0 ? std::size_t{experts.row_count} * experts.row_bytes : bytes;
  if (bytes == 0) return {};
  if (output == nullptr && (norm.residual_out == nullptr || norm.fp8_output == nullptr)) {
    refuse(op, "the output may be null only if residual_out and fp8_output are given");
  }
  check_buffer(op, "input", input, input_bytes, dtype);
  const DType of_weight = norm.weight_is_f32 ? DType::f32 : dtype;
  const DType of_residual = residual_dtype(call);
  const std::size_t residual_bytes = tokens * hidden * size_of(of_residual);
  if (of_residual != dtype && norm.residual_out == nullptr) {
    refuse(op, "a residual in f32 needs residual_out");
  }
  check_buffer(op, "weight", norm.weight, bytes, of_weight);

  // The four that are written come first. The input or the residual may be one of the first two.
  std::array tensors{NamedBuffer{"output", output, bytes, dtype},
                     NamedBuffer{"residual_out", norm.residual_out, residual_bytes, of_residual},
                     NamedBuffer{"fp8_output", norm.fp8_output, tokens * hidden, DType::u8},
                     NamedBuffer{norm.block_scales != nullptr ? "block_scales" : "token_scales",
                                 written_scales, scale_bytes, DType::f32},
                     NamedBuffer{"input", input, input_bytes, dtype, terms == 0 ? 2U : 0U},
                     NamedBuffer{"residual", norm.residual, residual_bytes, of_residual, 2},
                     NamedBuffer{"weight", norm.weight, hidden * size_of(of_weight), of_weight},
                     NamedBuffer{"static_scale", norm.static_scale, sizeof(float), DType::f32},
                     NamedBuffer{"rows", experts.rows, terms * sizeof(int), DType::i32},
                     NamedBuffer{"weights", experts.weights, terms * sizeof(float), DType::f32}};
  for (NamedBuffer& optional : tensors) {
    if (optional.data == nullptr) optional.bytes = 0;
  }
  check_apart(op, tensors, /*written=*/4);
  return extents_of(tensors);
}

/// A token's row in the kernels' terms.
struct Row {
  Row(const Engine& engine, std::size_t bytes)
      : packs(bytes / kPackBytes),
        width(share_of(packs, 1, wave_size(engine.topology.family))),
        stripe_rows(share_of(packs, engine.topology.world, kRowGroup)) {}

  std::size_t packs;
  std::size_t width;        ///< It is padded to whole waves.
  std::size_t stripe_rows;  ///< What it takes of each rank's share of the sums.
};

/// The most tokens that one launch can take.
std::size_t capacity_of(const Plan& plan, const Engine& engine, Row row, bool staged) {
  const Workspace& workspace = engine.workspace;
  const Channel& channel = workspace.all;
  const std::size_t most = kMaxPositions / row.width;
  const std::size_t in_staging = staged ? channel.sources.bank_packs / row.width : most;
  const Algorithm algorithm = plan.method->algorithm;
  if (algorithm == one_stage) return std::min(in_staging, most);
  if (algorithm == pull_two_stage) {
    const std::size_t in_outbox =
        std::size_t{channel.outbox.bank_packs} * channel.world / row.packs;
    return std::min({in_outbox * plan.blocks, in_staging, most});
  }
  if (algorithm == two_stage) {
    // A pipeline that lacks room for all its slots can still use some of them, once.
    const std::size_t slots =
        channel.sinks.bank_packs / (row.stripe_rows * std::max(channel.world - 1, 1));
    return slots < kPipelineSlots ? slots : most;
  }
  if (algorithm == push_two_stage)
    return std::min(channel.mailbox_rows() / 2 / row.stripe_rows, most);
  const std::size_t positions =
      std::min(channel.mailbox_rows(), workspace.statistics.size() / 2 * kNormGroup);
  return std::min(positions / row.width, most);
}

/// Sets how many tokens a block takes at once in a launch, and returns its grid.
Plan divide(NormArgs& args, Plan grid, const Channel& channel, Row row) {
  if (grid.method->algorithm == push) return grid;
  std::size_t tokens = share_of(args.tokens, grid.blocks, 1);
  if (grid.method->algorithm == two_stage) {
    const Steps steps(*grid.method, args.tokens * row.stripe_rows, row.stripe_rows, grid.blocks,
                      channel.world, channel.sinks.bank_packs);
    args.sum.step_rows = static_cast<u32>(steps.rows);
    tokens = steps.rows / row.stripe_rows;
    grid.blocks = steps.blocks;
  }
  args.block_rows = static_cast<u32>(tokens);
  for (std::size_t packs = 1; packs <= kNormBatch; ++packs) {
    args.tile_rows[packs - 1] = std::max<u32>(packs * grid.threads / row.width, 1);
  }
  grid.blocks =
      static_cast<int>(std::min<std::size_t>(grid.blocks, share_of(args.tokens, tokens, 1)));
  return grid;
}

/// The two forms trade the same packs, so the ranks need not pick alike.
const Function& form_of(const Kernel& kernel, const NormArgs& args, const Plan& grid) {
  const bool has_thread_each =
      std::cmp_less_equal(args.tokens * args.row_groups * kNormGroup, grid.blocks * grid.threads);
  return kernel.short_form && args.is_usual && has_thread_each ? kernel.short_form : kernel.entry;
}

bool has_one_dtype(const Call& call) {
  return call.dtype == DType::f32 ||
         !(norm_of(call).weight_is_f32 || norm_of(call).residual_is_f32);
}

template <class T>
T* advanced(T* data, std::size_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return data == nullptr ? nullptr : reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + bytes);
}

u64 facts(const Call& call) {
  const auto& norm = norm_of(call);
  return fingerprint({std::bit_cast<u32>(norm.epsilon), u64{norm.one_plus_weight},
                      u64{norm.residual != nullptr},
                      u64{norm.weight_is_f32 || call.dtype == DType::f32},
                      static_cast<u64>(residual_dtype(call))});
}

Outputs outputs(const Engine& engine, const Call& call) {
  const jit::Family family = engine.topology.family;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = norm_of(call);
  const std::size_t bytes = part_of(kAllReduceRmsNorm, call.shape, 0, 1, call.dtype).total();
  return {poison_of(family, call.output, bytes, call.dtype),
          poison_of(family, norm.residual_out, tokens * hidden * size_of(residual_dtype(call)),
                    residual_dtype(call)),
          poison_of(family, norm.fp8_output, tokens * hidden, DType::f8_e4m3),
          poison_of(family, scales_of(call).data, scales_of(call).bytes, DType::f32)};
}

void within_node(Engine& engine, const Call& call) {
  const void* const input = call.input;
  void* const output = call.output;
  const DType dtype = call.dtype;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = norm_of(call);
  const Operation& op = operation_of(call);
  const Extents extents = check_tensors(call);
  Channel& channel = engine.workspace.all;
  const std::size_t row_bytes = hidden * size_of(dtype);
  const Row row(engine, row_bytes);
  Request request{tokens * row_bytes, BufferKind::plain, norm.algorithm};
  // Peers cannot read a weighted sum in place, as it exists only in the kernel.
  const ExpertSumArgs experts = expert_sum_of(call);
  const bool is_plain = experts_of(call) == nullptr;
  const auto [reached, in_place] =
      reach(engine, op, request, call.stream, {Extent{input, is_plain ? request.bytes : 0}},
            input == output || input == norm.residual_out);
  RegisteredSlice source = reached[0];
  if (source) {
    request.buffer_kind = in_place ? BufferKind::registered_in_place : BufferKind::registered;
  }
  Specialization wanted{op.id, {}, dtype, ReduceOp::sum, channel.world};
  Plan chosen = plan_call(engine, wanted, request);
  // A small workspace's mailbox may not hold one row, and neither may a block's outbox.
  if ((norm.algorithm == automatic || norm.algorithm == pull_two_stage) &&
      capacity_of(chosen, engine, row, true) == 0) {
    request.algorithm = two_stage;
    chosen = plan(op, engine.topology, request);
  }
  wanted.algorithm = chosen.method->algorithm;
  const Kernel& kernel = engine.kernels.get(wanted);
  const bool pushes = chosen.method->input == Path::mailbox;
  if (pushes || (chosen.method->input == Path::direct_unless_in_place && in_place)) source = {};

  const std::size_t capacity = capacity_of(chosen, engine, row, !source);
  if (capacity == 0)
    refuse(op, "one row does not fit the workspace; JITCCL_WORKSPACE_SIZE sets its size");
  const u64 mark = fingerprint({tokens, hidden, source.buffer_id, source.offset});
  const Window& staging = pushes ? channel.mailbox : channel.sources;

  const auto groups = static_cast<u32>(row.width / kNormGroup);
  const bool aligned = std::ranges::all_of(
      std::array<const void*, 5>{input, output, norm.residual, norm.residual_out, norm.weight},
      [](const void* data) { return reinterpret_cast<std::uintptr_t>(data) % kPackBytes == 0; });

  const Outputs written = outputs(engine, call);

  std::size_t done = 0;
  do {
    const std::size_t rows = std::min(tokens - done, capacity);
    const std::size_t at = done * row_bytes;
    const std::size_t in_residual = done * hidden * size_of(residual_dtype(call));
    NormArgs args{
        .sum = {.input = is_plain ? advanced(input, at) : nullptr,
                .output = advanced(output, at),
                .bytes = static_cast<u32>(rows * row_bytes),
                .sources = source ? source.region->window(source.offset + at) : staging,
                .sinks = chosen.method->output == Path::outbox ? channel.outbox : channel.sinks},
        .residual = advanced(norm.residual, in_residual),
        // The kernel needs somewhere to keep sum + residual until it knows the row's norm.
        .residual_out =
            advanced(norm.residual_out != nullptr ? norm.residual_out : output, in_residual),
        .weight = norm.weight,
        .fp8_output = advanced(norm.fp8_output, done * hidden),
        .static_scale = norm.static_scale,
        .token_scales = advanced(norm.token_scales, done * sizeof(float)),
        .block_scales = advanced(norm.block_scales, done * (hidden / kScaleBlock) * sizeof(float)),
        .statistics = engine.workspace.statistics.data(),
        .statistic_slots = static_cast<u32>(engine.workspace.statistics.size() / 2),
        .tokens = static_cast<u32>(rows),
        .row_packs = static_cast<u32>(row.packs),
        .row_groups = groups,
        .row_reciprocal = ((1U << 31) + groups - 1) / groups,
        .aligned_packs = aligned ? static_cast<u32>(rows * row_bytes / kPackBytes) : 0,
        .inverse_hidden = 1 / static_cast<float>(hidden),
        .epsilon = norm.epsilon,
        .one_plus_weight = norm.one_plus_weight,
        .is_usual = aligned && has_one_dtype(call),
        .has_wide_weight = norm.weight_is_f32,
        .has_wide_residual = norm.residual_is_f32,
    };
    if (done + rows == tokens) std::copy_n(written.begin(), std::size(args.poison), args.poison);
    const Plan grid = divide(args, chosen, channel, row);
    engine.sequencer.fill_team_args(args.sum.team, channel, kernel, grid, mark, call.stream);
    const auto launch = [&](const auto& all) {
      engine.sequencer.launch({form_of(kernel, args, grid).get(), grid.blocks, grid.threads,
                               std::as_bytes(std::span(&all, 1)), call.stream, extents},
                              true);
    };
    is_plain ? launch(args) : launch(MoeNormArgs{args, experts, static_cast<u32>(done)});
    done += rows;
  } while (done < tokens);
}

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  const Operation& op = kAllReduceRmsNorm;
  check_tensors(call);
  const Rows whole = part_of(op, call.shape, 0, 1, call.dtype);
  across_nodes::begin(engine, op, call.dtype, {.algorithm = norm_of(call).algorithm}, call.stream);
  void* const sum = across_nodes::room_for_sum(engine, op, whole.bytes, call.stream);
  across_nodes::sum_to_all(engine, call.input, sum, whole.bytes, call.dtype, kUsualOptions,
                           nodes.mark_of(op, call.dtype, whole, sides_of(call).second),
                           call.stream);
  Call of_sum = call;
  of_sum.input = sum;
  within_node(nodes.local(), of_sum);
  nodes.watchdog().seal(call.stream);
}

Call trial(const Call& call, const void* zeros) {
  constexpr std::size_t kUsualHidden = 4096;
  const std::size_t hidden = std::min(call.count(), kUsualHidden);
  Call completed = call;
  completed.shape = {call.count() / hidden, hidden};
  completed.more = RmsNorm{.weight = zeros};
  return completed;
}

}  // namespace

const Implementation ops::kAllReduceRmsNorm{
    Implementation::all_ranks, facts, outputs, within_node, over_rails, prepare_collective, trial};

const Implementation ops::kMoeAllReduceRmsNorm{
    Implementation::all_ranks,
    facts,
    outputs,
    within_node,
    [](Engine&, const Call& call) { moe::refuse_across_nodes(operation_of(call)); },
    moe::prepare};

}  // namespace jitccl
