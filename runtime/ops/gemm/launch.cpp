#include "runtime/ops/gemm/launch.hpp"

#include <algorithm>

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/engine/compare.hpp"

namespace jitccl::gemm {
namespace {

template <class T>
T* as(const void* data) {
  return static_cast<T*>(const_cast<void*>(data));
}

/// A rank's inbox has a shard of the product from each peer.
std::size_t inbox_bytes(const Problem& call) {
  if (!call.op.reduces()) return 0;
  return (call.world - 1) * call.shard_rows() * call.shape.n * size_of(call.output_dtype);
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
    if (overlaps(Tensors::gathered)) refuse_argument(code, index, "overlaps the gathered input");
    if (call.op.peers_write_output && overlaps(Tensors::output)) {
      refuse_argument(code, index, "is the output, which peers write meanwhile");
    }
  }
}

}  // namespace

std::size_t fused_scratch_bytes(const Problem& call, bool has_shared_buffer) {
  if (has_shared_buffer || call.op.scatters_output) return inbox_bytes(call);
  return inbox_bytes(call) + (call.op.gathers_input ? call.gathered_bytes() : call.product_bytes());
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
  args_.input_scale = {options.input_scale.data, options.input_scale.is_vector ? 1U : 0U};
  args_.weight_scale = {options.weight_scale.data, options.weight_scale.is_vector ? 1U : 0U};
  args_.m = args_.shard_rows = static_cast<u32>(call.shape.m);
  args_.n = static_cast<u32>(call.shape.n);
  args_.k = static_cast<u32>(call.shape.k);
  args_.band = plan.band;
  std::ranges::copy(tensors.outputs(engine.topology.family, call), args_.poison);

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
  args_.shard_rows = static_cast<u32>(call_.shard_rows());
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
  // Where all ranks get the whole result, each finishes a shard for the others.
  const bool shares_epilogue = call_.op.signature.finishes_for_peers;
  const u64 mark = fingerprint(
      {args_.m, args_.n, args_.k, args_.band, shared.buffer_id, shared.offset, scratch.buffer_id,
       shares_epilogue ? epilogue_mark_ : 0, u64{shares_epilogue && args_.bias != nullptr}});
  std::array<Extent, kMaxSlots + 1> applied{extents_[Tensors::bias]};
  std::copy_n(extents_.begin() + Tensors::roles, kMaxSlots, applied.begin() + 1);
  enqueue_comparison(engine_, *kernel_, applied, stream);
  engine_.sequencer.fill_team_args(args_.team, engine_.workspace.all, *kernel_, plan_, mark,
                                   stream);
  args_.team.uses_pdl = false;  // Its blocks leave no room beside them.
  launch(stream, true);
}

void KernelLaunch::describe_matrices() {
  const Tiling& tiling = plan_.tiling;
  const std::size_t row_bytes = args_.k * size_of(call_.dtype);
  Device& device = *engine_.device;
  device.describe(&args_.input_map,
                  {args_.input, extents_[Tensors::input].bytes / row_bytes, row_bytes, tiling.m});
  if (call_.op.gathers_input && args_.inboxes.base[0] != nullptr) {
    device.describe(&args_.gathered_map,
                    {args_.inboxes.base[engine_.group.rank()], args_.m, row_bytes, tiling.m});
  }
  device.describe(&args_.weight_map,
                  call_.options.layout == WeightLayout::nk
                      ? Matrix{args_.weight, args_.n, row_bytes, tiling.n / tiling.cluster}
                      : Matrix{args_.weight, args_.k, args_.n * size_of(call_.dtype),
                               tiling.k / tiling.cluster});
}

void KernelLaunch::launch(Stream stream, bool counted) {
  if (args_.m != 0) describe_matrices();  // An empty call is still compared with the peers'.
  engine_.sequencer.launch(
      {.function = kernel_->entry.get(),
       .blocks = plan_.blocks,
       .threads = plan_.threads,
       .args = std::as_bytes(std::span(&args_, 1)),
       .stream = stream,
       .buffers = extents_,
       .shared_bytes = kernel_->shared_bytes,
       .cluster = plan_.tiling.cluster,
       // With PDL it would be resident early, and could keep out a kernel that a peer waits for.
       .may_start_early = false},
      counted);
}

}  // namespace jitccl::gemm
