// The collectives whose parts differ in size, among them those with a root. Those that only move
// data send a message to every rank, even an empty one, so that all compare their calls. The
// reductions are all-reduces of which each rank keeps its part.

#include <fmt/core.h>

#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/engine/barrier.hpp"
#include "runtime/ops/links.hpp"

namespace jitccl {
namespace {

/// How one of a call's buffers is divided among the ranks.
class Division {
 public:
  struct Part {
    std::size_t start = 0;
    std::size_t bytes = 0;
  };
  static constexpr int kEveryRank = -2;

  /// The parts lie side by side, and `count_of(rank)` gives their sizes.
  template <class CountOf>
  static Division side_by_side(OpName op, int world, DType dtype, CountOf count_of) {
    Division division;
    std::size_t total = 0;
    for (int rank = 0; rank < world; ++rank) {
      division.parts_.at(rank) = {division.bytes_, byte_count(op, count_of(rank), dtype)};
      division.bytes_ = byte_count(op, total += count_of(rank), dtype);
    }
    return division;
  }
  static Division by_counts(OpName op, int world, DType dtype, Counts counts) {
    if (std::ssize(counts) != world) {
      refuse(op, fmt::format("it needs a count for each of the {} ranks, and has {}", world,
                             counts.size()));
    }
    return side_by_side(op, world, dtype, [&](int rank) { return counts[rank]; });
  }
  /// The whole buffer is the part of one rank, or of every rank.
  static Division whole(std::size_t bytes, int owner = kEveryRank) {
    Division division;
    division.bytes_ = bytes;
    if (owner == kEveryRank) division.parts_.fill({0, bytes});
    if (owner != kEveryRank) division.parts_.at(owner) = {0, bytes};
    return division;
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] Part operator[](int rank) const { return parts_.at(rank); }

 private:
  std::array<Part, kMaxJobRanks> parts_{};
  std::size_t bytes_ = 0;
};

/// Which part of the input goes to each rank, and which part of the output comes from each.
struct Layout {
  OpName op;
  Division input;
  Division output;
  bool may_be_in_place = true;
};
using LayoutOf = Layout (*)(const Engine& engine, const Call& call);

Layout all_gather_v(const Engine& engine, const Call& call) {
  constexpr OpName kName = "all_gather_v";
  const auto output =
      Division::by_counts(kName, engine.world(), call.dtype, std::get<Parts>(call.more).outputs);
  return {kName, Division::whole(output[engine.rank()].bytes), output};
}

Layout reduce_scatter_v(const Engine& engine, const Call& call) {
  constexpr OpName kName = "reduce_scatter_v";
  const auto input =
      Division::by_counts(kName, engine.world(), call.dtype, std::get<Parts>(call.more).inputs);
  return {kName, input, Division::whole(input[engine.rank()].bytes)};
}

Layout all_to_all_v(const Engine& engine, const Call& call) {
  constexpr OpName kName = "all_to_all_v";
  const auto [inputs, outputs] = std::get<Parts>(call.more);
  return {kName, Division::by_counts(kName, engine.world(), call.dtype, inputs),
          Division::by_counts(kName, engine.world(), call.dtype, outputs), false};
}

/// The buffer that every rank has, and then the one with a part for each rank, which the root has.
std::pair<Division, Division> around_root(OpName op, const Engine& engine, const Call& call) {
  const int root = std::get<Root>(call.more).rank;
  check_rank(op, "root", root, engine.world());
  const std::size_t count = engine.rank() == root ? call.count() : 0;
  return {Division::whole(byte_count(op, call.count(), call.dtype), root),
          Division::side_by_side(op, engine.world(), call.dtype, [&](int) { return count; })};
}

Layout gather(const Engine& engine, const Call& call) {
  const auto [own, all] = around_root("gather", engine, call);
  return {"gather", own, all};
}

Layout scatter(const Engine& engine, const Call& call) {
  const auto [own, all] = around_root("scatter", engine, call);
  return {"scatter", all, own};
}

Layout reduce(const Engine& engine, const Call& call) {
  const Division input = around_root("reduce", engine, call).first;
  return {"reduce", input, Division::whole(input[engine.rank()].bytes)};
}

template <LayoutOf Which>
Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, Which(engine, call).output.bytes());
}

std::byte* at(const void* buffer, std::size_t offset) {
  return static_cast<std::byte*>(const_cast<void*>(buffer)) + offset;
}

/// Checks the buffers, and returns whether the rank's own part is the same memory in both.
bool check(const Engine& engine, const Call& call, const Layout& layout) {
  const auto& [op, input, output, may_be_in_place] = layout;
  check_buffer(op, "input", call.input, input.bytes(), call.dtype);
  check_buffer(op, "output", call.output, output.bytes(), call.dtype);
  const int rank = engine.rank();
  if (input[rank].bytes != output[rank].bytes) {
    refuse(op, "the rank's counts for itself differ between the input and the output");
  }
  if (input.bytes() == 0 || output.bytes() == 0) return false;
  if (may_be_in_place && at(call.input, input[rank].start) == at(call.output, output[rank].start))
    return true;
  check_disjoint(op, call.input, input.bytes(), call.output, output.bytes());
  return false;
}

template <LayoutOf Which>
void exchange(Engine& engine, const Call& call) {
  const Layout layout = Which(engine, call);
  const bool is_in_place = check(engine, call, layout);
  const int rank = engine.rank();
  ShortList<Message> list;
  for (int peer = 0; peer < engine.world(); ++peer) {
    if (peer == rank) continue;
    check_reachable(engine, layout.op, peer);
    const auto [sent, received] = std::pair(layout.input[peer], layout.output[peer]);
    list.items.push_back({at(call.input, sent.start), sent.bytes, call.dtype, peer, true});
    list.items.push_back(
        {at(call.output, received.start), received.bytes, call.dtype, peer, false});
  }
  const Kernel& barrier = barrier_kernel(engine);
  const auto load = [&] { engine.kernels.prepare_links(); };
  if (engine.multinode) {
    engine.multinode->load_once(fingerprint({static_cast<u64>(Op::send_recv)}), call.stream,
                                std::cref(load));
    // A late rank is then named by its own node, as in the other operations.
    enqueue_barrier(engine, call.stream);
  } else {
    load();
  }
  engine.sequencer.follow(barrier, call.stream);
  const u64 mark = fingerprint({engine.collective_calls(), engine.workspace.all.facts});
  enqueue_messages(engine, list.items, mark, call.stream);
  if (const auto [start, bytes] = layout.output[rank]; bytes != 0 && !is_in_place) {
    engine.device->copy(at(call.output, start), at(call.input, layout.input[rank].start), bytes,
                        call.stream);
  }
  engine.sequencer.poison_if_failed(barrier, one_output(engine, call, layout.output.bytes())[0],
                                    call.stream, true);
}

template <LayoutOf Which>
void reduce_and_keep(Engine& engine, const Call& call) {
  const Layout layout = Which(engine, call);
  check(engine, call, layout);
  if (custom::Access::code(call.options.epilogue)) refuse(layout.op, "it takes no epilogue");
  const Kernel& barrier = barrier_kernel(engine);
  // The size never changes, so one call outside a graph makes room for all.
  const std::size_t room = engine.settings.workspace_bytes / 4 / kKiB * kKiB;
  reserve_scratch(engine, layout.op, room, call.stream);
  const Division::Part own = layout.input[engine.rank()];
  for_each_piece({1, layout.input.bytes()}, room / kPackBytes, false, [&](const Piece& piece) {
    enqueue(engine, {ops::kAllReduce, at(call.input, piece.column), engine.scratch.data(),
                     piece.bytes / size_of(call.dtype), call.dtype, call.stream, call.options});
    const std::size_t first = std::max(own.start, piece.column);
    const std::size_t end = std::min(own.start + own.bytes, piece.column + piece.bytes);
    if (first >= end) return;
    engine.device->copy(at(call.output, first - own.start),
                        at(engine.scratch.data(), first - piece.column), end - first, call.stream);
  });
  engine.sequencer.poison_if_failed(barrier, one_output(engine, call, own.bytes)[0], call.stream,
                                    true);
}

u64 fingerprint_of(Counts counts) {
  u64 facts = 0;
  for (const std::size_t count : counts) facts = fingerprint({facts, count});
  return facts;
}

// The first number of each fingerprint tells these operations apart.
u64 all_gather_facts(const Call& call) {
  return fingerprint({1, fingerprint_of(std::get<Parts>(call.more).outputs)});
}
u64 reduce_scatter_facts(const Call& call) {
  return fingerprint({2, fingerprint_of(std::get<Parts>(call.more).inputs)});
}
u64 all_to_all_facts(const Call& /*call*/) { return fingerprint({3}); }
template <u64 Kind>
u64 root_facts(const Call& call) {
  return fingerprint({Kind, static_cast<u64>(std::get<Root>(call.more).rank), call.count()});
}

template <LayoutOf Which>
constexpr Implementation moving(u64 (*facts)(const Call&)) {
  return {Implementation::all_ranks, facts, outputs<Which>, exchange<Which>, exchange<Which>};
}
template <LayoutOf Which>
constexpr Implementation reducing(u64 (*facts)(const Call&)) {
  return {Implementation::all_ranks, facts, outputs<Which>, reduce_and_keep<Which>,
          reduce_and_keep<Which>};
}

}  // namespace

const Implementation ops::kAllGatherV = moving<all_gather_v>(all_gather_facts);
const Implementation ops::kAllToAllV = moving<all_to_all_v>(all_to_all_facts);
const Implementation ops::kGather = moving<gather>(root_facts<4>);
const Implementation ops::kScatter = moving<scatter>(root_facts<5>);
const Implementation ops::kReduce = reducing<reduce>(root_facts<6>);
const Implementation ops::kReduceScatterV = reducing<reduce_scatter_v>(reduce_scatter_facts);

}  // namespace jitccl
