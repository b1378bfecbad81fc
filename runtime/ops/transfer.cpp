#include "runtime/ops/transfer.hpp"

#include <bit>

#include "runtime/engine/compare.hpp"
#include "templates/reduce_abi.cuh"

namespace jitccl {

Transfer::Transfer(Engine& engine, const Operation& op, const void* input, void* output,
                   DType dtype, Rows part, Split split)
    : engine_(engine),
      op_(op),
      input_(static_cast<const std::byte*>(input)),
      output_(static_cast<std::byte*>(output)),
      dtype_(dtype),
      part_(engine.topology.world == 1 ? Rows{1, part.total()} : part),
      split_(split),
      has_whole_packs_((!split.input && !split.output) || part_.bytes % kPackBytes == 0) {
  const int world = engine.topology.world;
  in_place_ = check_buffers(op, input, output, dtype, part, split, engine.group.rank(), world);
  const std::size_t input_bytes = part.total() * (split.input ? world : 1);
  const std::size_t output_bytes = part.total() * (split.output ? world : 1);
  extents_ = {{{input, input_bytes}, {output, output_bytes}}};
  if (!has_whole_packs_) return;
  registered_input_ = engine.buffers.find(input, input_bytes);
  const bool is_same = input == output && input_bytes == output_bytes;
  registered_output_ = is_same ? registered_input_ : engine.buffers.find(output, output_bytes);
}

BufferKind Transfer::reach_buffers(const Call& call, std::size_t bytes) {
  // Where only one buffer is split, peers never need to reach the other.
  const bool lacks_input = !registered_input_ && (split_.input || !split_.output);
  const bool lacks_output = !registered_output_ && (split_.output || !split_.input);
  if (lacks_input || lacks_output) {
    const auto shared = engine_.share_if_captured(
        {lacks_input ? extents_[0] : Extent{}, lacks_output ? extents_[1] : Extent{}}, in_place_,
        call.stream, [&] {
          return has_whole_packs_ && bytes >= kPackBytes &&
                 gains_from_sharing(op_, engine_.topology, {bytes, {}, call.options.algorithm});
        });
    if (!shared) return BufferKind::plain;
    if (lacks_input) registered_input_ = shared->slices[0];
    if (lacks_output) registered_output_ = shared->slices[1];
    in_place_ = shared->is_in_place;
  }
  return in_place_ && split_.input == split_.output ? BufferKind::registered_in_place
                                                    : BufferKind::registered;
}

void Transfer::choose(const Call& call) {
  const ReduceOptions& options = call.options;
  check_factor(op_, options);
  const custom::CodeRef code = custom::Access::code(options.epilogue);
  if (code) {
    epilogue_.emplace(*code, custom::Access::arguments(options.epilogue), dtype_);
    epilogue_->add_buffers(*code, extents_[0], extents_[1]);
  }
  const int world = engine_.topology.world;
  const std::size_t bytes = part_.total() * (split_.input ? world : 1);
  Specialization kernel{op_.id, {}, dtype_, options.reduce, world, {}, code};
  plan_ = plan_call(engine_, kernel, {bytes, reach_buffers(call, bytes), options.algorithm});
  plan_.blocks = std::min(plan_.blocks, call.max_blocks);
  kernel.algorithm = plan_.method->algorithm;
  kernel_ = &engine_.kernels.get(kernel);
}

std::size_t Transfer::lay_paths() {
  const auto reach = [&](Path path, const RegisteredSlice& registered) {
    const bool may = path == Path::direct || (path == Path::direct_unless_in_place && !in_place_);
    return may ? registered : RegisteredSlice{};
  };
  source_ = reach(plan_.method->input, registered_input_);
  sink_ = reach(plan_.method->output, registered_output_);
  const Channel& channel = engine_.workspace.all;
  return plan_.method->capacity({static_cast<std::size_t>(channel.world), channel.mailbox_rows(),
                                 std::size_t{channel.outbox.bank_packs} * plan_.blocks,
                                 source_ ? kUnlimited : channel.sources.bank_packs});
}

Plan Transfer::divide(CollectiveArgs& args) const {
  const AlgorithmRow& method = *plan_.method;
  const Channel& channel = engine_.workspace.all;
  // Where the buffers have no parts, the ranks of two stages share the rows.
  const std::size_t rows =
      share_of(args.bytes, kPackBytes * (method.stages == 2 ? method.owners(channel.world) : 1), 1);
  const auto is_staged = [](Path path, const Window& window) {
    return path >= Path::staging && window.bank_packs != 0;
  };
  Plan grid = plan_;
  if (method.output == Path::outbox) {
    args.step_rows = static_cast<u32>(share_of(rows, grid.blocks, kRowGroup));
  } else if (method.output != Path::mailbox &&
             (is_staged(method.input, args.sources) || is_staged(method.output, args.sinks))) {
    const Steps steps(method, rows, kRowGroup, grid.blocks, channel.world,
                      channel.sources.bank_packs);
    args.step_rows = static_cast<u32>(steps.rows);
    grid.blocks = steps.blocks;
  }
  return grid;
}

void Transfer::enqueue(const Call& call, int root) {
  Stream stream = call.stream;
  choose(call);
  const std::size_t capacity = lay_paths();
  Channel& channel = engine_.workspace.all;
  const AlgorithmRow& method = *plan_.method;
  const Window& staging = method.input == Path::mailbox ? channel.mailbox : channel.sources;
  const Window& results = method.output == Path::mailbox  ? channel.mailbox
                          : method.output == Path::outbox ? channel.outbox
                                                          : channel.sinks;
  const std::size_t pitch = part_.bytes * channel.world;
  u64 mark =
      fingerprint({part_.count, part_.bytes, static_cast<u64>(dtype_), static_cast<u64>(root),
                   source_.buffer_id, source_.offset, sink_.buffer_id, sink_.offset});
  const double factor = call.options.factor;
  const bool is_scaled = call.options.reduce == ReduceOp::premul_sum;
  if (is_scaled) mark = fingerprint({mark, std::bit_cast<u64>(factor)});
  // Where all ranks get the whole result, any of them may run the epilogue for the others.
  if (epilogue_ && !split_.input) mark = fingerprint({mark, epilogue_->shape, epilogue_->scalars});
  if (epilogue_) {
    enqueue_comparison(engine_, *kernel_, std::span(epilogue_->extents).first(kMaxSlots), stream);
  }
  const Poison poison = poison_of(engine_.topology.family, output_, extents_[1].bytes, dtype_);

  for_each_piece(part_, capacity, source_ || sink_, [&](const Piece& piece) {
    const std::size_t in = piece.row * (split_.input ? pitch : part_.bytes) + piece.column;
    const std::size_t out = piece.row * (split_.output ? pitch : part_.bytes) + piece.column;
    const bool direct = !piece.is_ragged_end;
    CollectiveArgs args{
        .input = input_ + in,
        .output = output_ + out,
        .bytes = static_cast<u32>(piece.bytes),
        .row_bytes = static_cast<u32>(std::min(piece.bytes, part_.bytes)),
        .pitch = pitch,
        .step = part_.bytes,
        .root = root,
        .sources = direct && source_ ? source_.region->window(source_.offset + in) : staging,
        .sinks = direct && sink_ ? sink_.region->window(sink_.offset + out) : results,
        // A failure lasts, so the last launch knows of any before it.
        .poison = {piece.is_last ? poison : Poison{}},
    };
    const Plan grid = divide(args);
    engine_.sequencer.fill_team_args(args.team, channel, *kernel_, grid, mark, stream);
    // With PDL, the next piece's blocks would be resident too, beyond the budget.
    if (call.max_blocks < kMaxBlocks) args.team.uses_pdl = false;
    if (epilogue_) {
      engine_.sequencer.launch(*kernel_, grid.blocks, grid.threads,
                               EpilogueArgs{args, out / size_of(dtype_), epilogue_->slots}, stream,
                               epilogue_->extents);
    } else if (is_scaled) {
      engine_.sequencer.launch(*kernel_, grid.blocks, grid.threads,
                               PremulArgs{args, factor, static_cast<float>(factor)}, stream,
                               extents_);
    } else {
      engine_.sequencer.launch(*kernel_, grid.blocks, grid.threads, args, stream, extents_);
    }
  });
}

}  // namespace jitccl
