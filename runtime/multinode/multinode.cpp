#include "runtime/multinode/multinode.hpp"

#include "runtime/base/log.hpp"
#include "runtime/engine/barrier.hpp"

namespace jitccl::multinode {
namespace {

std::vector<Network*> networks_of(const Multinode::Parts& parts) {
  std::vector networks{parts.rail.get()};
  if (parts.everyone) networks.push_back(parts.everyone.get());
  return networks;
}

Buffer make_stage(Engine& engine) {
  return engine.buffers.allocate(engine.workspace.region.bytes / 2);
}

}  // namespace

Multinode::Multinode(Engine& engine, Parts parts)
    : engine_(engine),
      parts_(std::move(parts)),
      layout_(parts_.layout),
      node_(layout_.node_of(parts_.rank)),
      local_rank_(layout_.local_rank_of(parts_.rank)),
      staging_{make_stage(engine), make_stage(engine)},
      rail_queue_(engine.device->make_urgent_queue()),
      watchdog_(engine, layout_, networks_of(parts_)),
      sent_(layout_.world()),
      received_(layout_.world()) {
  parts_.local->sequencer.share_failures(engine.sequencer);
  for (int node = 0; node < layout_.nodes(); ++node) {
    if (node == node_) continue;
    headers_out_.push_back({node, watchdog_.sent(0), sizeof(CallHeader)});
    headers_in_.push_back({node, watchdog_.received(node), sizeof(CallHeader)});
  }
}

Multinode::~Multinode() {
  attempt([&] { engine_.device->synchronize_all(); });  // While the watchdog still watches.
}

void Multinode::test_rails() {
  Stream stream = engine_.side_queue().stream();
  along_rail(1, stream, {}, /*is_patient=*/true);
  engine_.device->synchronize(stream);
  engine_.sequencer.check();
}

void Multinode::pass_on_failure(Stream stream) {
  // The call check's kernel puts the failure in place of the mark.
  if (!std::exchange(has_passed_on_, true)) along_rail(1, stream, {});
}

void Multinode::load_once(std::uint64_t key, Stream stream, const std::function<void()>& load) {
  if (std::ranges::find(loaded_, key) != loaded_.end()) return;
  // In a capture nothing runs yet, but the first replay may come while another node compiles.
  const bool meets = engine_.device->capture_id(stream) == 0;
  watchdog_.follow(stream);
  if (meets) {
    enqueue_barrier(engine_, stream);
    along_rail(key, stream, {});
  }
  if (defers_loads_) throw LoadDeferred();
  load();
  along_rail(key, stream, {}, /*is_patient=*/true);
  watchdog_.seal(stream);
  loaded_.push_back(key);
}

u64 Multinode::mark_of(const Operation& op, DType dtype, Rows part, u64 detail) const {
  return fingerprint({engine_.collective_calls(), engine_.workspace.all.facts,
                      static_cast<u64>(op.id), static_cast<u64>(dtype), part.count, part.bytes,
                      detail});
}

void Multinode::along_rail(u64 mark, Stream stream, const std::function<void()>& work,
                           bool is_patient) {
  const CallCheck check{.fingerprint = mark,
                        .sends = 1,
                        .receives = static_cast<u16>(layout_.nodes()),
                        .own = static_cast<u16>(node_),
                        .local_rank = static_cast<u16>(local_rank_),
                        .partner = layout_.nodes() == 2
                                       ? static_cast<u32>(layout_.ranks_of(1 - node_)[local_rank_])
                                       : kNobody,
                        .is_patient = is_patient};
  const auto both = [&] {
    parts_.rail->send_and_receive(headers_out_, headers_in_, stream);
    if (work) work();
  };
  watchdog_.guard(check, stream, std::cref(both));
}

void Multinode::all_to_all_on_rail(const std::byte* input, std::byte* output, std::size_t bytes,
                                   Stream stream) {
  sends_.clear();
  receives_.clear();
  for (int node = 0; node < layout_.nodes() && bytes != 0; ++node) {
    sends_.push_back({node, const_cast<std::byte*>(input) + node * bytes, bytes});
    receives_.push_back({node, output + node * bytes, bytes});
  }
  parts_.rail->send_and_receive(sends_, receives_, stream);
}

void Multinode::count_on_links(int to, int from) {
  if (to != kNoRank) ++sent_[to];
  if (from != kNoRank) ++received_[from];
}

void Multinode::send_recv(std::span<const Message> messages, u64 mark, Stream stream) {
  const auto receives = std::ranges::count(messages, false, &Message::is_send);
  CallCheck check{.own = kNobody, .partner = static_cast<u32>(messages.front().peer)};
  CheckedMessages checked{};
  sends_.clear();
  receives_.clear();
  // A header goes only from sender to receiver, since a reply would break NCCL's order of sends.
  for (const auto& [data, bytes, dtype, peer, is_send] : messages) {
    const int index = (is_send ? check.sends : check.receives)++;
    const u64 position = ++(is_send ? sent_ : received_)[peer];
    checked.fingerprints[is_send ? receives + index : index] =
        fingerprint({position, mark, bytes, static_cast<u64>(dtype)});
    if (!is_send) checked.senders[index] = static_cast<u16>(peer);
    const int member = parts_.everyone ? peer : layout_.node_of(peer);
    std::vector<Network::Message>& list = is_send ? sends_ : receives_;
    list.push_back(
        {member, is_send ? watchdog_.sent(index) : watchdog_.received(index), sizeof(CallHeader)});
    if (bytes != 0) list.push_back({member, data, bytes});
  }
  const auto send_and_receive = [&] {
    (parts_.everyone ? parts_.everyone : parts_.rail)->send_and_receive(sends_, receives_, stream);
  };
  watchdog_.guard(check, stream, std::cref(send_and_receive), checked);
}

void Multinode::in_pieces(Rows part, std::size_t packs, u64 mark, Stream stream,
                          const PieceSteps& steps) {
  std::size_t bank = 0;
  std::optional<StagedPiece> on_rail;
  const auto cross = [&](const StagedPiece& piece, Stream on) {
    const auto work = [&] { steps.on_rail(piece, on); };
    along_rail(mark, on, std::cref(work));
  };
  const auto move = [&](const Piece& next) {
    const auto stage = [&](int which) {
      return static_cast<std::byte*>(staging_.at(which).data()) + bank * stage_bytes();
    };
    const StagedPiece piece{
        next, (next.bytes + kPackBytes - 1) / kPackBytes * kPackBytes, {stage(0), stage(1)}};
    bank ^= 1;
    steps.before(piece);
    if (piece.is_last && !on_rail) {
      cross(piece, stream);
      steps.after(piece);
      return;
    }
    if (on_rail) rail_queue_->lead(stream);
    rail_queue_->follow(stream);
    const std::optional<StagedPiece> crossed = std::exchange(on_rail, piece);
    cross(piece, rail_queue_->stream());
    if (crossed) steps.after(*crossed);
  };
  try {
    for_each_piece(part, packs, false, move);
  } catch (...) {
    // Otherwise a capture could not end, and the next call could overtake the rail.
    if (on_rail) attempt([&] { rail_queue_->lead(stream); });
    throw;
  }
  if (!on_rail) return;
  rail_queue_->lead(stream);
  steps.after(*on_rail);
}

void Multinode::rearrange(std::byte* staged, const void* whole, Rows part, const StagedPiece& piece,
                          bool is_back, Stream stream) const {
  if (piece.bytes == 0) return;
  const std::size_t row_bytes = std::min(piece.bytes, part.bytes);
  const std::size_t pitch = part.bytes * layout_.world();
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
    move(staged, piece.step, first, part.bytes, layout_.world());
    return;
  }
  for (const int rank : layout_.ranks()) {
    move(std::exchange(staged, staged + piece.step), row_bytes, first + rank * part.bytes, pitch,
         piece.bytes / row_bytes);
  }
}

void Multinode::copy(void* to, const void* from, std::size_t bytes, Stream stream) const {
  if (bytes != 0) engine_.device->copy(to, from, bytes, stream);
}

}  // namespace jitccl::multinode
