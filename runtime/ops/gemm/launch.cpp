#include "runtime/ops/gemm/launch.hpp"

#include <algorithm>

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/engine/compare.hpp"

namespace jitccl::gemm {
namespace {

constexpr std::size_t kSlabBytes = 128;
/// About what an H100 reads while one kernel ends and the next begins. More only delays that one.
constexpr std::size_t kPrefetchedBytes = 6 * kMiB;

template <class T>
T* as(const void* data) {
  return static_cast<T*>(const_cast<void*>(data));
}

/// A rank's inbox has a shard of the product from each peer.
std::size_t inbox_bytes(const Problem& call) {
  if (!call.op.reduces()) return 0;
  return (call.world - 1) * call.shard_rows() * call.output_pitch();
}

ScaleArgs args_of(const Scale& scale) {
  if (scale.is_blockwise) return {.blocks = scale.data};
  return {scale.data, scale.is_vector ? 1U : 0U};
}

void check_epilogue(const Problem& call, const custom::Code& code, const Tensors& tensors,
                    custom::Binding& binding) {
  binding.add_buffers(code, tensors.of[Tensors::input], tensors.of[Tensors::output]);
  for (std::size_t index = 0; index < code.parameters.size(); ++index) {
    const auto overlaps = [&](Tensors::Role role) {
      const auto [data, bytes] = binding.extents.at(index);
      return bytes != 0 &&
             overlap(data, bytes, tensors.of.at(role).data, tensors.of.at(role).bytes);
    };
    if (overlaps(Tensors::gathered) || overlaps(Tensors::gathered_scale))
      refuse_argument(code, index, "overlaps the gathered input");
    if (call.op.peers_write_output && overlaps(Tensors::output)) {
      refuse_argument(code, index, "is the output, which peers write meanwhile");
    }
  }
}

}  // namespace

std::size_t fused_scratch_bytes(const Problem& call, bool has_shared_buffer) {
  if (has_shared_buffer || call.op.scatters_output) return inbox_bytes(call);
  const std::size_t pitch = call.op.gathers_input ? call.input_pitch() : call.output_pitch();
  return inbox_bytes(call) + call.world * call.shard_rows() * pitch;
}

KernelLaunch::KernelLaunch(Engine& engine, const Problem& call, const Tensors& tensors,
                           const Plan& plan, bool finishes)
    : engine_(engine), call_(call), plan_(plan) {
  const GemmOptions& options = call.options;
  plan_.threads = threads_of(engine.device->info().target, plan.tiling);
  std::ranges::copy(tensors.of, extents_.begin());
  args_.input = as<u8>(tensors.of[Tensors::input].data);
  args_.weight = as<u8>(tensors.of[Tensors::weight].data);
  args_.output = as<Pack>(tensors.of[Tensors::output].data);
  args_.input_scale = args_of(options.input_scale);
  args_.weight_scale = args_of(options.weight_scale);
  args_.m = args_.shard_rows = static_cast<u32>(call.shape.m);
  args_.n = static_cast<u32>(call.output_columns());
  args_.weight_columns = static_cast<u32>(call.shape.n);
  args_.k = static_cast<u32>(call.shape.k);
  args_.band = plan.band;
  args_.tile_rows = plan.tile_rows;
  args_.tile_columns = plan.tile_columns;
  std::copy_n(tensors.outputs(engine.topology.family, call).begin(), std::size(args_.poison),
              args_.poison);

  const custom::CodeRef code = custom::Access::code(call.epilogue());
  if (code) {
    custom::Binding binding(*code, custom::Access::arguments(call.epilogue()), call.output_dtype);
    check_epilogue(call, *code, tensors, binding);
    args_.arguments = binding.slots;
    std::copy_n(binding.extents.begin(), kMaxSlots, extents_.begin() + Tensors::roles);
    epilogue_mark_ = fingerprint({binding.shape, binding.scalars});
  }
  if (!finishes) return;
  code_ = code;
  args_.bias = as<Pack>(options.bias);
}

void KernelLaunch::load() {
  kernel_ = &engine_.kernels.get(call_.specialization(plan_.choice(), code_));
}

void KernelLaunch::load_alone() {
  if (engine_.topology.shares_context()) {
    load();
  } else {
    kernel_ = &engine_.kernels.get_alone(call_.specialization(plan_.choice(), code_));
  }
}

void KernelLaunch::read_from(Extent input) {
  extents_[Tensors::input] = input;
  args_.input = as<u8>(input.data);
}

void KernelLaunch::scale_by(Extent input_blocks) {
  // They are the caller's gathered scales, or lie in the scratch memory beside the gathered rows.
  extents_[Tensors::input_scale] = {engine_.scratch.data(), engine_.scratch.size()};
  args_.input_scale.blocks = as<float>(input_blocks.data);
}

void KernelLaunch::follow(Stream stream) { engine_.sequencer.follow(*kernel_, stream); }

void KernelLaunch::write_to(Extent output) {
  extents_[Tensors::output] = output;
  args_.output = as<Pack>(output.data);
  args_.poison[0] = {};  // The collective that follows poisons the caller's output.
}

void KernelLaunch::run_plain(Stream stream, bool ordered) {
  if (call_.shape.m == 0) return;
  engine_.sequencer.fill_local_args(args_.team, *kernel_, stream, ordered);
  launch(stream, ordered);
}

void KernelLaunch::run_fused(const RegisteredSlice& shared, const RegisteredSlice& scratch,
                             Stream stream) {
  const int rank = engine_.group.rank();
  const auto window = [](const RegisteredSlice& place, std::size_t offset) {
    return place ? place.region->window(place.offset + offset) : Window{};
  };
  // Where peers write what the caller's buffer is to hold.
  const Window delivered = shared ? window(shared, 0) : window(scratch, inbox_bytes(call_));
  args_.spreads = engine_.topology.is_mesh();
  args_.arrivals = engine_.workspace.arrivals;
  if (call_.op.gathers_input) {
    args_.inboxes = delivered;
    args_.gathered = as<Pack>(call_.options.gathered);
  } else {
    args_.inboxes = window(scratch, 0);
    args_.outputs = delivered;
    args_.outputs.base[rank] = args_.output;
    args_.staged_output = shared ? nullptr : delivered.base[rank];
  }
  run_with_peers(fingerprint({shared.buffer_id, shared.offset, scratch.buffer_id}), stream);
}

void KernelLaunch::run_push(Stream stream) {
  args_.inboxes = engine_.workspace.all.mailbox;
  run_with_peers(0, stream);
}

void KernelLaunch::run_with_peers(u64 memory_mark, Stream stream) {
  args_.shard_rows = static_cast<u32>(call_.shard_rows());
  // Where all ranks get the whole result, each finishes a shard for the others.
  const bool shares_epilogue = call_.op.signature.finishes_for_peers;
  const u64 mark = fingerprint(
      {args_.m, args_.n, args_.k, args_.band, args_.tile_rows, args_.tile_columns, memory_mark,
       shares_epilogue ? epilogue_mark_ : 0, u64{shares_epilogue && args_.bias != nullptr}});
  std::array<Extent, kMaxSlots + 1> applied{extents_[Tensors::bias]};
  std::copy_n(extents_.begin() + Tensors::roles, kMaxSlots, applied.begin() + 1);
  enqueue_comparison(engine_, *kernel_, applied, stream);
  engine_.sequencer.fill_team_args(args_.team, engine_.workspace.all, *kernel_, plan_, mark,
                                   stream);
  launch(stream, true);
}

void KernelLaunch::describe_matrices() {
  const Tiling& tiling = plan_.tiling;
  const std::size_t pitch = call_.input_pitch();
  const int slabs =
      args_.has_deep_boxes ? static_cast<int>(tiling.k * size_of(call_.dtype) / kSlabBytes) : 1;
  Device& device = *engine_.device;
  const std::size_t rows = extents_[Tensors::input].bytes / pitch;
  // A map cannot be empty. The weight stands in for an input with no rows, whose tiles go unused.
  device.describe(&args_.input_map,
                  {rows != 0 ? args_.input : args_.weight, std::max<std::size_t>(rows, 1), pitch,
                   plan_.tile_rows, slabs});
  if (call_.op.gathers_input && args_.inboxes.base[0] != nullptr) {
    device.describe(&args_.gathered_map, {args_.inboxes.base[engine_.group.rank()], args_.m, pitch,
                                          plan_.tile_rows, slabs});
  }
  device.describe(
      &args_.weight_map,
      call_.options.layout == WeightLayout::nk
          ? Matrix{args_.weight, call_.shape.n, pitch, plan_.tile_columns / tiling.cluster, slabs}
          : Matrix{args_.weight, args_.k, call_.shape.n * size_of(call_.dtype),
                   tiling.k / tiling.cluster});
}

void KernelLaunch::lay_out_stages() {
  const Tiling& tiling = plan_.tiling;
  const std::size_t stage_depth = tiling.k * size_of(call_.dtype);
  const std::size_t rows = plan_.tile_rows + plan_.tile_columns;
  args_.stage_bytes = static_cast<u32>(rows * stage_depth);
  args_.depth = static_cast<u32>(ceil_div(call_.shape.k, tiling.k));
  // A deep box cannot end within a slab, and a cluster's blocks share out the rows of each.
  args_.has_deep_boxes =
      stage_depth > kSlabBytes && call_.input_pitch() % kSlabBytes == 0 && tiling.cluster == 1;
  // Blocks that lie below one another would each ask for the same weights.
  if (!args_.team.uses_pdl || call_.shape.m > args_.tile_rows) return;
  args_.prefetched_stages = static_cast<u32>(std::min<std::size_t>(
      args_.depth, kPrefetchedBytes / (plan_.blocks * plan_.tile_columns * stage_depth)));
}

void KernelLaunch::launch(Stream stream, bool counted) {
  args_.team.uses_pdl = engine_.sequencer.can_overlap_heavy_kernels();
  lay_out_stages();
  if (args_.m != 0) describe_matrices();  // An empty call is still compared with the peers'.
  engine_.sequencer.launch({.function = kernel_->entry.get(),
                            .blocks = plan_.blocks,
                            .threads = plan_.threads,
                            .args = std::as_bytes(std::span(&args_, 1)),
                            .stream = stream,
                            .buffers = extents_,
                            .shared_bytes = kernel_->shared_bytes,
                            .cluster = plan_.tiling.cluster,
                            .may_start_early = args_.team.uses_pdl},
                           counted);
}

}  // namespace jitccl::gemm
