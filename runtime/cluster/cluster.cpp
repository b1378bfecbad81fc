// What the operations across nodes have in common.

#include "runtime/cluster/cluster.hpp"

#include "runtime/log.hpp"
#include "runtime/ops/collectives.hpp"
#include "runtime/ops/compare.hpp"

namespace jitccl::cluster {
namespace {

std::vector<Network*> networks_of(const Cluster::Parts& parts) {
  std::vector networks{parts.rail.get()};
  if (parts.everyone) networks.push_back(parts.everyone.get());
  return networks;
}

Buffer make_stage(Engine& engine) {
  return engine.buffers.allocate(engine.workspace.region.bytes / 2);
}

}  // namespace

Cluster::Cluster(Engine& engine, Parts parts)
    : Route(engine),
      parts_(std::move(parts)),
      layout_(parts_.layout),
      node_(layout_.node_of(parts_.rank)),
      place_(layout_.place_of(parts_.rank)),
      staging_{make_stage(engine), make_stage(engine)},
      sentry_(engine, layout_, networks_of(parts_)),
      sent_(layout_.world()),
      received_(layout_.world()) {
  parts_.lone->sequencer.share_failures(engine.sequencer);
  for (int node = 0; node < layout_.nodes(); ++node) {
    if (node == node_) continue;
    marks_out_.push_back({node, sentry_.said(), sizeof(Mark)});
    marks_in_.push_back({node, sentry_.heard(node), sizeof(Mark)});
  }
}

Cluster::~Cluster() {
  attempt([&] { engine_.device->synchronize_all(); });  // While the sentry still watches.
}

void Cluster::greet() {
  Stream stream = engine_.side_queue().stream();
  along_rail(1, stream, {}, /*is_patient=*/true);
  engine_.device->synchronize(stream);
  engine_.sequencer.check();
}

void Cluster::pass_on_failure(Stream stream) {
  // The roll call's kernel puts the failure in place of the mark.
  if (!std::exchange(has_passed_on_, true)) along_rail(1, stream, {});
}

Counters Cluster::counters() {
  const Counters own = Route::counters();
  const Counters lone = parts_.lone->route->counters();
  return {own.compiles + lone.compiles, own.cache_hits + lone.cache_hits,
          own.damaged_entries + lone.damaged_entries, own.failed_stores + lone.failed_stores};
}

void Cluster::prepare(Op op, DType dtype, const ReduceOptions& options) {
  Stream stream = engine_.stream_after_all();
  begin(operation(op), dtype, options, stream);
  engine_.device->synchronize(stream);
  engine_.sequencer.check();
}

void Cluster::load_once(std::uint64_t key, Stream stream, const std::function<void()>& load) {
  if (std::ranges::find(loaded_, key) != loaded_.end()) return;
  // In a capture nothing runs yet, but the first replay may come while another node compiles.
  const bool meets = engine_.device->capture_id(stream) == 0;
  sentry_.follow(stream);
  if (meets) {
    Route::barrier(stream);
    along_rail(key, stream, {});
  }
  load();
  along_rail(key, stream, {}, /*is_patient=*/true);
  sentry_.seal(stream);
  loaded_.push_back(key);
}

void Cluster::begin(const Operation& op, DType dtype, const ReduceOptions& options, Stream stream) {
  const custom::CodeRef code = custom::Access::code(options.epilogue);
  // The nodes' steps have algorithms of their own, so one that is asked for is only checked.
  const Algorithm algorithm =
      options.algorithm == Algorithm::automatic ? op.methods.front().algorithm : options.algorithm;
  const Specialization call{op.id, algorithm, dtype, options.reduce};
  validate(call, code);
  if (dtype == DType::i32 && options.reduce == ReduceOp::avg) {
    throw Error(ErrorCode::unsupported,
                "the average of i32 cannot be exact across nodes; take the sum, and divide it");
  }
  const Specialization kind = canonical(call);
  const u64 key = fingerprint({static_cast<u64>(op.id), static_cast<u64>(kind.dtype),
                               static_cast<u64>(kind.reduce), code ? code->digest.low : 0});
  const auto load = [&] {
    const bool sums_to_all = op.id == Op::all_reduce || op.id == Op::all_reduce_rmsnorm;
    Route::prepare(sums_to_all ? Op::reduce_scatter : op.id, dtype, {.reduce = options.reduce});
    if (sums_to_all) Route::prepare(Op::all_gather, dtype, {});
    if (op.id != Op::all_reduce_rmsnorm && !code) return;
    engine_.group.while_idle("load the kernel that finishes a sum", [&] {
      parts_.lone->route->prepare(code ? Op::all_reduce : op.id, dtype,
                                  {.epilogue = options.epilogue});
    });
  };
  load_once(key, stream, std::cref(load));
  sentry_.follow(stream);
}

u64 Cluster::mark_of(const Operation& op, DType dtype, Rows part, u64 detail) const {
  return fingerprint({engine_.collective_calls, engine_.workspace.all.facts,
                      static_cast<u64>(op.id), static_cast<u64>(dtype), part.count, part.bytes,
                      detail});
}

void Cluster::along_rail(u64 mark, Stream stream, const std::function<void()>& work,
                         bool is_patient) {
  const Roll roll{.said = mark,
                  .expected = mark,
                  .nodes = static_cast<u16>(layout_.nodes()),
                  .own = static_cast<u16>(node_),
                  .place = static_cast<u16>(place_),
                  .partner = layout_.nodes() == 2
                                 ? static_cast<u32>(layout_.ranks_of(1 - node_)[place_])
                                 : kNobody,
                  .is_patient = is_patient};
  const auto both = [&] {
    parts_.rail->trade(marks_out_, marks_in_, stream);
    if (work) work();
  };
  sentry_.guard(roll, stream, std::cref(both));
}

void* Cluster::room_for_sum(const Operation& op, std::size_t bytes, Stream stream) const {
  Engine& lone = *parts_.lone;
  reserve_scratch(lone, op, bytes, stream);
  // Freeing it would wait for the device, on which a peer may be waiting for this rank.
  lone.scratch.keep();
  return lone.scratch.data();
}

void Cluster::finish(const Operation& op, Rows part, void* result, DType dtype,
                     const ReduceOptions& options, Stream stream, const Sum& sum) {
  const Epilogue& epilogue = options.epilogue;
  const Extent output{result, part.total()};
  void* total = result;
  u64 mark = mark_of(op, dtype, part, static_cast<u64>(options.reduce));
  const custom::CodeRef code = custom::Access::code(epilogue);
  if (code) {
    custom::Binding binding(*code, custom::Access::arguments(epilogue), dtype);
    const bool reads_output = std::ranges::count(binding.extents, output.data, &Extent::data) != 0;
    binding.add_buffers(*code, {}, output);
    if (reads_output) total = room_for_sum(op, output.bytes, stream);
    // The node's own kernels know nothing of the epilogue, so a barrier compares it.
    mark = fingerprint({mark, code->digest.low});
    if (op.id == Op::all_reduce) mark = fingerprint({mark, binding.shape, binding.scalars});
    enqueue_barrier(engine_, stream, mark);
    if (op.id == Op::all_reduce) {
      enqueue_comparison(engine_, barrier_kernel(engine_),
                         std::span(binding.extents).first(kMaxSlots), stream,
                         /*for_roll_call=*/true);
    }
  }
  sum(total, mark);
  if (code) {
    parts_.lone->route->all_reduce(total, result, output.bytes / size_of(dtype), dtype,
                                   {.epilogue = epilogue}, stream);
  }
  sentry_.seal(stream, poison(result, output.bytes, dtype));
}

void Cluster::in_pieces(Rows part,
                        const std::function<void(const Piece&, std::size_t)>& move) const {
  for_each_piece(part, staging_[0].size() / world() / kPackBytes, false, [&](const Piece& piece) {
    move(piece, (piece.bytes + kPackBytes - 1) / kPackBytes * kPackBytes);
  });
}

void Cluster::rearrange(std::byte* staged, const void* whole, Rows part, const Piece& piece,
                        std::size_t step, bool is_back, Stream stream) const {
  if (piece.bytes == 0) return;
  const std::size_t row_bytes = std::min(piece.bytes, part.bytes);
  const std::size_t pitch = part.bytes * world();
  std::byte* const first =
      static_cast<std::byte*>(const_cast<void*>(whole)) + piece.row * pitch + piece.column;
  const auto move = [&](std::byte* inner, std::size_t inner_pitch, std::byte* outer,
                        std::size_t outer_pitch, std::size_t rows) {
    engine_.device->copy_rows(
        is_back ? RowCopy{outer, outer_pitch, inner, inner_pitch, row_bytes, rows}
                : RowCopy{inner, inner_pitch, outer, outer_pitch, row_bytes, rows},
        stream);
  };
  if (piece.bytes == row_bytes && layout_.is_in_order()) {
    move(staged, step, first, part.bytes, world());
    return;
  }
  for (const int rank : layout_.ranks()) {
    move(std::exchange(staged, staged + step), row_bytes, first + rank * part.bytes, pitch,
         piece.bytes / row_bytes);
  }
}

void Cluster::copy(void* to, const void* from, std::size_t bytes, Stream stream) const {
  if (bytes != 0) engine_.device->copy(to, from, bytes, stream);
}

}  // namespace jitccl::cluster
