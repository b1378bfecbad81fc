#include <fmt/core.h>

#include <bit>

#include "runtime/ops/across_nodes.hpp"
#include "templates/norm_abi.cuh"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::size_t kMaxHidden = 16384;
/// The most positions that a launch has. It keeps NormArgs::row_reciprocal exact.
constexpr std::size_t kMaxPositions = std::size_t{1} << 26;

using Extents = std::array<Extent, 8>;

std::pair<std::size_t, std::size_t> sides_of(const Call& call) {
  return {call.shape.extents()[0], call.shape.extents()[1]};
}

Extents check_tensors(const Call& call) {
  const void* const input = call.input;
  void* const output = call.output;
  const DType dtype = call.dtype;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = std::get<RmsNorm>(call.more);
  const Operation& op = kAllReduceRmsNorm;
  if (hidden == 0 || hidden % 8 != 0 || hidden > kMaxHidden) {
    refuse(op, fmt::format("the hidden size must be a multiple of 8 from 8 to {}, not {}",
                           kMaxHidden, hidden));
  }
  const std::size_t bytes = part_of(op, {tokens, hidden}, 0, 1, dtype).total();
  if (!(norm.epsilon >= 0)) refuse(op, "epsilon must not be negative");
  const int scales =
      (norm.static_scale != nullptr ? 1 : 0) + (norm.token_scales != nullptr ? 1 : 0);
  if (scales != (norm.fp8_output != nullptr ? 1 : 0)) {
    refuse(op, "fp8_output goes with exactly one of static_scale and token_scales");
  }
  if (bytes == 0) return {};
  if (output == nullptr && (norm.residual_out == nullptr || norm.fp8_output == nullptr)) {
    refuse(op, "the output may be null only if residual_out and fp8_output are given");
  }
  check_buffer(op, "input", input, bytes, dtype);
  check_buffer(op, "weight", norm.weight, bytes, dtype);

  struct Tensor {
    std::string_view role;
    const void* data;
    std::size_t bytes;
    DType dtype;
  };
  // The written ones come first. Each of the first two may be one of the inputs of its size.
  const std::array tensors{
      Tensor{"output", output, bytes, dtype},
      Tensor{"residual_out", norm.residual_out, bytes, dtype},
      Tensor{"fp8_output", norm.fp8_output, tokens * hidden, DType::u8},
      Tensor{"token_scales", norm.token_scales, tokens * sizeof(float), DType::f32},
      Tensor{"input", input, bytes, dtype},
      Tensor{"residual", norm.residual, bytes, dtype},
      Tensor{"weight", norm.weight, bytes / tokens, dtype},
      Tensor{"static_scale", norm.static_scale, sizeof(float), DType::f32}};
  Extents extents;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& one = tensors[i];
    if (one.data == nullptr) continue;
    extents[i] = {one.data, one.bytes};
    check_buffer(op, one.role, one.data, one.bytes, one.dtype);
    for (std::size_t j = i + 1; i < 4 && j < tensors.size(); ++j) {
      const Tensor& other = tensors[j];
      const bool in_place = i < 2 && (j == 4 || j == 5) && one.data == other.data;
      if (other.data == nullptr || in_place ||
          !overlap(one.data, one.bytes, other.data, other.bytes))
        continue;
      refuse(op, fmt::format("the {} and the {} overlap", one.role, other.role));
    }
  }
  return extents;
}

/// The most tokens that one launch can take. Rows are padded to `width` packs.
std::size_t capacity_of(const Plan& plan, const Engine& engine, std::size_t width, bool staged) {
  const Workspace& workspace = engine.workspace;
  const Channel& channel = workspace.all;
  const std::size_t wave = wave_size(engine.topology.family);
  std::size_t positions = channel.mailbox_rows();
  if (plan.method->algorithm == push_two_stage) {
    positions = positions / 2 / wave * wave * channel.world;
  } else if (plan.method->algorithm == one_stage) {
    return (staged ? channel.sources.bank_packs : kMaxPositions) / width;
  } else if (plan.method->algorithm == two_stage) {
    positions = std::size_t{channel.sinks.bank_packs} / kNormStripe * kNormStripe;
    return std::min(positions * (staged ? 1 : channel.world), kMaxPositions) / width;
  }
  return std::min({positions, workspace.statistics.size() / 2 * kNormGroup, kMaxPositions}) / width;
}

template <class T>
T* advanced(T* data, std::size_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return data == nullptr ? nullptr : reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + bytes);
}

u64 facts(const Call& call) {
  const auto& norm = std::get<RmsNorm>(call.more);
  return fingerprint(
      {std::bit_cast<u32>(norm.epsilon), u64{norm.one_plus_weight}, u64{norm.residual != nullptr}});
}

Outputs outputs(const Engine& engine, const Call& call) {
  const jit::Family family = engine.topology.family;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = std::get<RmsNorm>(call.more);
  const std::size_t bytes = part_of(kAllReduceRmsNorm, call.shape, 0, 1, call.dtype).total();
  return {poison_of(family, call.output, bytes, call.dtype),
          poison_of(family, norm.residual_out, bytes, call.dtype),
          poison_of(family, norm.fp8_output, tokens * hidden, DType::f8_e4m3),
          poison_of(family, norm.token_scales, tokens * sizeof(float), DType::f32)};
}

void within_node(Engine& engine, const Call& call) {
  const void* const input = call.input;
  void* const output = call.output;
  const DType dtype = call.dtype;
  const auto [tokens, hidden] = sides_of(call);
  const auto& norm = std::get<RmsNorm>(call.more);
  const Operation& op = kAllReduceRmsNorm;
  const Extents extents = check_tensors(call);
  Channel& channel = engine.workspace.all;
  const std::size_t row_bytes = hidden * size_of(dtype);
  RegisteredSlice source = engine.buffers.find(input, tokens * row_bytes);
  const bool in_place = input == output || input == norm.residual_out;
  const BufferKind buffer_kind =
      in_place ? BufferKind::registered_in_place : BufferKind::registered;
  const std::size_t wave = wave_size(engine.topology.family);
  const std::size_t width = (row_bytes / kPackBytes + wave - 1) / wave * wave;
  Request request{tokens * row_bytes, source ? buffer_kind : BufferKind::plain, norm.algorithm};
  Plan chosen = plan(op, engine.topology, request);
  // A small workspace's mailbox may not hold one row.
  if (norm.algorithm == automatic && capacity_of(chosen, engine, width, true) == 0) {
    request.algorithm = two_stage;
    chosen = plan(op, engine.topology, request);
  }
  const Algorithm algorithm = chosen.method->algorithm;
  const Kernel& kernel =
      engine.kernels.get({op.id, algorithm, dtype, ReduceOp::sum, channel.world});
  const bool pushes = chosen.method->input == Path::mailbox;
  if (pushes || (chosen.method->input == Path::direct_unless_in_place && in_place)) source = {};

  const std::size_t capacity = capacity_of(chosen, engine, width, !source);
  if (capacity == 0)
    refuse(op, "one row does not fit the workspace; JITCCL_WORKSPACE_SIZE sets its size");
  const u64 mark = fingerprint({tokens, hidden, source.buffer_id, source.offset});
  const Window& staging = pushes ? channel.mailbox : channel.sources;

  const auto groups = static_cast<u32>(width / kNormGroup);
  const bool aligned = std::ranges::all_of(
      std::array<const void*, 5>{input, output, norm.residual, norm.residual_out, norm.weight},
      [](const void* data) { return reinterpret_cast<std::uintptr_t>(data) % kPackBytes == 0; });

  const Outputs written = outputs(engine, call);

  std::size_t done = 0;
  do {
    const std::size_t rows = std::min(tokens - done, capacity);
    const std::size_t at = done * row_bytes;
    NormArgs args{
        .sum = {.input = advanced(input, at),
                .output = advanced(output, at),
                .bytes = static_cast<u32>(rows * row_bytes),
                .sources = source ? source.region->window(source.offset + at) : staging,
                .sinks = channel.sinks},
        .residual = advanced(norm.residual, at),
        // The kernel needs somewhere to keep sum + residual until it knows the row's norm.
        .residual_out = advanced(norm.residual_out != nullptr ? norm.residual_out : output, at),
        .weight = norm.weight,
        .fp8_output = advanced(norm.fp8_output, done * hidden),
        .static_scale = norm.static_scale,
        .token_scales = advanced(norm.token_scales, done * sizeof(float)),
        .statistics = engine.workspace.statistics.data(),
        .statistic_slots = static_cast<u32>(engine.workspace.statistics.size() / 2),
        .tokens = static_cast<u32>(rows),
        .block_rows = static_cast<u32>((rows + chosen.blocks - 1) / chosen.blocks),
        .row_packs = static_cast<u32>(row_bytes / kPackBytes),
        .row_groups = groups,
        .row_reciprocal = ((1U << 31) + groups - 1) / groups,
        .aligned_packs = aligned ? static_cast<u32>(rows * row_bytes / kPackBytes) : 0,
        .inverse_hidden = 1 / static_cast<float>(hidden),
        .epsilon = norm.epsilon,
        .one_plus_weight = norm.one_plus_weight,
    };
    if (done + rows == tokens) std::copy_n(written.begin(), std::size(args.poison), args.poison);
    engine.sequencer.fill_team_args(args.sum.team, channel, kernel, chosen, mark, call.stream);
    engine.sequencer.launch(kernel, chosen.blocks, chosen.threads, args, call.stream, extents);
    done += rows;
  } while (done < tokens);
}

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  const Operation& op = kAllReduceRmsNorm;
  check_tensors(call);
  const Rows whole = part_of(op, call.shape, 0, 1, call.dtype);
  across_nodes::begin(engine, op, call.dtype, {.algorithm = std::get<RmsNorm>(call.more).algorithm},
                      call.stream);
  void* const sum = across_nodes::room_for_sum(engine, op, whole.bytes, call.stream);
  across_nodes::sum_to_all(engine, call.input, sum, whole.bytes, call.dtype, kUsualOptions,
                           nodes.mark_of(op, call.dtype, whole, sides_of(call).second),
                           call.stream);
  Call of_sum = call;
  of_sum.input = sum;
  within_node(nodes.local(), of_sum);
  nodes.watchdog().seal(call.stream);
}

}  // namespace

const Implementation ops::kAllReduceRmsNorm{Implementation::all_ranks, facts, outputs, within_node,
                                            over_rails};

}  // namespace jitccl
