#include "runtime/ops/collectives.hpp"
#include "runtime/ops/transfer.hpp"
#include "runtime/ops/usual_rules.hpp"

namespace jitccl {
namespace {

constexpr Algorithm kPush = Algorithm::push;
constexpr Algorithm kWrite = Algorithm::write;

constexpr std::array kMethods{Method{kWrite, 1, "send_recv_write", Work::message},
                              Method{kPush, 1, "send_recv_push", Work::message}};
constexpr std::array kSharedRules{
    Rule{8, 8 * kKiB, kPush, 96, 512},    Rule{8, 32 * kKiB, kPush, 160, 512},
    Rule{2, 1 * kMiB, kPush, 288, 512},   Rule{8, 64 * kKiB, kPush, 288, 512},
    Rule{4, 512 * kKiB, kPush, 512, 512}, Rule{8, 256 * kKiB, kPush, 512, 512},
    Rule{8, 1 * kMiB, kWrite, 160, 512},  Rule{8, kAnySize, kWrite, 256, 512},
};

/// Loading waits for every kernel in the context, and a third thread's may be waiting for this one.
void check_may_load(Engine& engine) {
  const Topology& topology = engine.topology;
  if (engine.kernels.has_link_kernels() || topology.world <= 2 || !topology.shares_context())
    return;
  refuse(kSendRecv,
         "more than two ranks that are threads sharing a GPU must all call prepare(Op::send_recv) "
         "first");
}

}  // namespace

const Operation kSendRecv{Op::send_recv,
                          "send_recv",
                          kAllDTypes,
                          {},
                          kMethods,
                          usual_rules<kWrite, 256 * kKiB, kSharedRules>,
                          {.args_type = "LinkArgs", .has_world = false}};

void check_link_buffers(const void* input, int to, const void* output, int from, std::size_t bytes,
                        DType dtype) {
  if (to != kNoRank) check_buffer(kSendRecv, "input", input, bytes, dtype);
  if (from != kNoRank) check_buffer(kSendRecv, "output", output, bytes, dtype);
  if (to != kNoRank && from != kNoRank) check_disjoint(kSendRecv, input, bytes, output, bytes);
}

void count_on_links(Engine& engine, int to, int from) {
  if (to != kNoRank) ++engine.workspace.to[to].position;
  if (from != kNoRank) ++engine.workspace.from[from].position;
}

void enqueue_send_recv(Engine& engine, const void* input, int to, void* output, int from,
                       std::size_t count, DType dtype, const MoveOptions& options, Stream stream) {
  const int rank = engine.group.rank();
  check_peers(kSendRecv, to, from, rank, engine.topology.world);
  const std::array links{to == kNoRank ? nullptr : &engine.workspace.to[to],
                         from == kNoRank ? nullptr : &engine.workspace.from[from]};
  count_on_links(engine, to, from);
  const std::size_t bytes = byte_count(kSendRecv, count, dtype);
  check_link_buffers(input, to, output, from, bytes, dtype);
  if (to == rank && bytes != 0) engine.device->copy(output, input, bytes, stream);
  if (to == rank || (to == kNoRank && from == kNoRank)) return;
  check_may_load(engine);

  const Channel& either = links[0] != nullptr ? *links[0] : *links[1];
  Place sink = engine.buffers.find(output, bytes);
  const Plan chosen = plan(kSendRecv, engine.topology,
                           {bytes, sink ? Reach::registered : Reach::plain, options.algorithm});
  const Kernel& kernel = engine.kernels.get_for_links(chosen.method->algorithm, to, from);
  std::size_t capacity = sink ? kUnlimited : either.sinks.bank_packs;
  if (chosen.method->algorithm == kPush) {
    sink = {};
    capacity = either.mailbox_rows();
  }
  const u64 mark = fingerprint({bytes, static_cast<u64>(dtype), sink.buffer_id, sink.offset});
  const std::array extents{Extent{input, to == kNoRank ? 0 : bytes},
                           Extent{output, from == kNoRank ? 0 : bytes}};

  for_each_piece({1, bytes}, capacity, static_cast<bool>(sink), [&](const Piece& piece) {
    LinkArgs args{};
    int blocks = 0;
    const auto enlist = [&](CollectiveArgs& side, Channel& link) {
      side.bytes = static_cast<u32>(piece.bytes);
      side.sources = link.mailbox;
      side.sinks = link.sinks;
      if (sink && !piece.is_ragged_end) {
        side.sinks = {
            {nullptr, sink.region->window(sink.offset + piece.column).base[link.team.members[1]]}};
      }
      engine.sequencer.enlist(side.team, link, kernel, chosen, mark, stream);
      side.team.first_block = static_cast<u16>(std::exchange(blocks, blocks + chosen.blocks));
    };
    if (links[0] != nullptr) {
      args.send.input = static_cast<const std::byte*>(input) + piece.column;
      enlist(args.send, *links[0]);
    }
    if (links[1] != nullptr) {
      args.receive.output = static_cast<std::byte*>(output) + piece.column;
      if (piece.is_last)
        args.receive.poison[0] = poison_of(engine.topology.family, output, bytes, dtype);
      enlist(args.receive, *links[1]);
    }
    engine.sequencer.launch(kernel, blocks, chosen.threads, args, stream, extents);
  });
}

}  // namespace jitccl
