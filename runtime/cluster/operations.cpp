// The operations across nodes. Each starts with a step within the node, so that a late rank is
// named by its own node. Lambdas go by reference, which spares their allocation.

#include <fmt/core.h>

#include "runtime/cluster/cluster.hpp"
#include "runtime/ops/collectives.hpp"
#include "runtime/overlap/fork.hpp"

namespace jitccl::cluster {
namespace {

/// Where a piece starts in a buffer that is one part.
std::byte* piece_of(const void* buffer, Rows part, const Piece& piece) {
  return static_cast<std::byte*>(const_cast<void*>(buffer)) + piece.row * part.bytes + piece.column;
}

}  // namespace

bool Cluster::needs_own_reduction(DType dtype, ReduceOp reduce) {
  return dtype != DType::i32 && (reduce == ReduceOp::max || reduce == ReduceOp::min);
}

void Cluster::reduce_scatter_exactly(const std::byte* input, std::byte* inbox, std::byte* output,
                                     std::size_t count, DType dtype, ReduceOp reduce,
                                     Stream stream) {
  const std::size_t bytes = count * size_of(dtype);
  if (bytes == 0) return;
  all_to_all_on_rail(input, inbox, bytes, stream);
  // By DType.
  constexpr std::array kTypes{ExtremumArgs::of_f32, ExtremumArgs::of_f16, ExtremumArgs::of_bf16};
  const ExtremumArgs args{reinterpret_cast<Pack*>(inbox),       reinterpret_cast<Pack*>(output),
                          static_cast<u32>(bytes / kPackBytes), static_cast<u32>(layout_.nodes()),
                          kTypes.at(static_cast<int>(dtype)),   reduce == ReduceOp::min};
  engine_.device->launch({.function = barrier_kernel(engine_).extremum.get(),
                          .blocks = std::min(static_cast<int>(args.packs / kMaxThreads) + 1,
                                             engine_.topology.max_blocks),
                          .threads = kMaxThreads,
                          .args = std::as_bytes(std::span(&args, 1)),
                          .stream = stream,
                          .may_start_early = false});
}

void Cluster::all_to_all_on_rail(const std::byte* input, std::byte* output, std::size_t bytes,
                                 Stream stream) {
  sends_.clear();
  receives_.clear();
  for (int node = 0; node < layout_.nodes() && bytes != 0; ++node) {
    sends_.push_back({node, const_cast<std::byte*>(input) + node * bytes, bytes});
    receives_.push_back({node, output + node * bytes, bytes});
  }
  parts_.rail->trade(sends_, receives_, stream);
}

void Cluster::sum_to_all(const void* input, void* output, std::size_t bytes, DType dtype,
                         ReduceOp reduce, u64 mark, Stream stream) {
  const std::size_t size = layout_.node_size();
  const bool is_exact = needs_own_reduction(dtype, reduce);
  // Then the nodes share a slice out among themselves, in whole packs.
  const std::size_t shares = is_exact ? layout_.nodes() : 1;
  const std::size_t unit = size * shares * kPackBytes;
  const Rows whole{1, bytes};
  for_each_piece(whole, staging_[0].size() / unit * size * shares, false, [&](const Piece& piece) {
    // Each element is summed on one rail and handed to the others, so all ranks get the same bits.
    const std::size_t slice = (piece.bytes + unit - 1) / unit * shares * kPackBytes;
    const std::size_t count = slice / size_of(dtype);
    const bool is_ragged = slice * size != piece.bytes;
    std::byte* const from = piece_of(input, whole, piece);
    std::byte* const to = piece_of(output, whole, piece);
    const auto sum = [&] {
      if (!is_exact) {
        parts_.rail->all_reduce(stage(1), count, dtype, reduce, stream);
        return;
      }
      std::byte* const own = stage(1) + node_ * slice / shares;
      reduce_scatter_exactly(stage(1), stage(0), own, count / shares, dtype, reduce, stream);
      parts_.rail->all_gather(own, stage(1), slice / shares, stream);
    };
    if (is_ragged) copy(stage(0), from, piece.bytes, stream);
    Route::reduce_scatter(is_ragged ? stage(0) : from, stage(1), count * size, dtype,
                          {.reduce = reduce}, stream);
    along_rail(mark, stream, std::cref(sum));
    Route::exchange(kAllGather, stage(1), is_ragged ? stage(0) : to, count, dtype, {}, stream);
    if (is_ragged) copy(to, stage(0), piece.bytes, stream);
  });
}

void Cluster::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                         const ReduceOptions& options, Stream stream) {
  const Rows whole{1, byte_count(kAllReduce, count, dtype)};
  check_buffers(kAllReduce, input, output, dtype, whole, {}, rank(), world());
  begin(kAllReduce, dtype, options, stream);
  const auto sum = [&](void* total, u64 mark) {
    sum_to_all(input, total, whole.bytes, dtype, options.reduce, mark, stream);
  };
  finish(kAllReduce, whole, output, dtype, options, stream, std::cref(sum));
}

void Cluster::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                 std::size_t hidden, DType dtype, const RmsNorm& norm,
                                 Stream stream) {
  const Operation& op = kAllReduceRmsNorm;
  check_norm_tensors(input, output, tokens, hidden, dtype, norm);
  const Rows whole = part_of(op, {tokens, hidden}, 0, 1, dtype);
  begin(op, dtype, {.algorithm = norm.algorithm}, stream);
  void* const sum = room_for_sum(op, whole.bytes, stream);
  sum_to_all(input, sum, whole.bytes, dtype, ReduceOp::sum, mark_of(op, dtype, whole, hidden),
             stream);
  parts_.lone->route->all_reduce_rmsnorm(sum, output, tokens, hidden, dtype, norm, stream);
  sentry_.seal(stream);
}

void Cluster::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                             const ReduceOptions& options, Stream stream) {
  const Operation& op = kReduceScatter;
  const Rows part = part_of(op, shape, options.dim, world(), dtype);
  check_buffers(op, input, output, dtype, part, {.input = true}, rank(), world());
  begin(op, dtype, options, stream);
  const auto sum = [&](void* total, u64 mark) {
    const auto move = [&](const Piece& piece, std::size_t step) {
      const std::size_t count = step / size_of(dtype);
      const Shape by_node{static_cast<std::size_t>(layout_.nodes()), layout_.node_size() * count};
      const auto cross = [&] {
        needs_own_reduction(dtype, options.reduce)
            ? reduce_scatter_exactly(stage(1), stage(0), stage(0), count, dtype, options.reduce,
                                     stream)
            : parts_.rail->reduce_scatter(stage(1), stage(0), count, dtype, options.reduce, stream);
      };
      rearrange(stage(0), input, part, piece, step, false, stream);
      Route::reduce_scatter(stage(0), stage(1), by_node, dtype,
                            {.reduce = options.reduce, .dim = 1}, stream);
      along_rail(mark, stream, std::cref(cross));
      copy(piece_of(total, part, piece), stage(0), piece.bytes, stream);
    };
    in_pieces(part, std::cref(move));
  };
  finish(op, part, output, dtype, options, stream, std::cref(sum));
}

void Cluster::exchange(const Operation& op, const void* input, void* output, const Shape& shape,
                       DType dtype, const MoveOptions& options, Stream stream) {
  const bool gathers = op.id == Op::all_gather;
  const Rows part = part_of(op, shape, options.dim, gathers ? 1 : world(), dtype);
  check_buffers(op, input, output, dtype, part, {.input = !gathers, .output = true}, rank(),
                world());
  begin(op, dtype, {.algorithm = options.algorithm}, stream);
  const u64 mark = mark_of(op, dtype, part, 0);
  const std::size_t nodes = layout_.nodes();

  const auto gather = [&](const Piece& piece, std::size_t step) {
    std::byte* const own = stage(1) + node_ * step;
    const auto cross = [&] { parts_.rail->all_gather(own, stage(1), step, stream); };
    copy(own, piece_of(input, part, piece), piece.bytes, stream);
    Route::barrier(stream);
    along_rail(mark, stream, std::cref(cross));
    Route::exchange(op, stage(1), stage(0), {nodes, step}, DType::u8, {.dim = 1}, stream);
  };
  // Each rank collects what its node sends to its rail, so a pair of nodes needs one message a
  // rail.
  const auto transpose = [&](const Piece& piece, std::size_t step) {
    const std::size_t bytes = layout_.node_size() * step;
    const auto cross = [&] { all_to_all_on_rail(stage(1), stage(0), bytes, stream); };
    rearrange(stage(0), input, part, piece, step, false, stream);
    Route::exchange(op, stage(0), stage(1), {nodes, bytes}, DType::u8, {.dim = 1}, stream);
    along_rail(mark, stream, std::cref(cross));
  };
  const auto move = [&](const Piece& piece, std::size_t step) {
    gathers ? gather(piece, step) : transpose(piece, step);
    rearrange(stage(0), output, part, piece, step, true, stream);
  };
  in_pieces(part, std::cref(move));
  sentry_.seal(stream, poison(output, part.total() * world(), dtype));
}

void Cluster::broadcast(const void* input, void* output, std::size_t count, DType dtype, int root,
                        const MoveOptions& options, Stream stream) {
  const Rows whole{1, byte_count(kBroadcast, count, dtype)};
  check_rank(kBroadcast, "root", root, world());
  if (input == nullptr) input = output;
  check_buffers(kBroadcast, input, output, dtype, whole, {}, rank(), world());
  begin(kBroadcast, dtype, {.algorithm = options.algorithm}, stream);
  const auto cross = [&] {
    if (place_ != layout_.place_of(root)) return;
    parts_.rail->broadcast(input, output, whole.bytes, layout_.node_of(root), stream);
  };
  Route::barrier(stream);
  along_rail(mark_of(kBroadcast, dtype, whole, root), stream, std::cref(cross));
  Route::broadcast(nullptr, output, count, dtype, layout_.place_of(root), {}, stream);
}

void Cluster::barrier(Stream stream) {
  sentry_.follow(stream);
  Route::barrier(stream);
  along_rail(mark_of(kBarrier, DType::u8, {}, 0), stream, {});
  sentry_.seal(stream);
}

void Cluster::send_recv(const void* input, int to, void* output, int from, std::size_t count,
                        DType dtype, const MoveOptions& options, Stream stream) {
  check_peers(kSendRecv, to, from, rank(), world());
  const auto is_far = [&](int peer) { return peer != kNoRank && layout_.node_of(peer) != node_; };
  const auto near = [&](int peer) {
    return peer == kNoRank || is_far(peer) ? kNoRank : layout_.place_of(peer);
  };
  const auto within_node = [&](Stream on) {
    Route::send_recv(input, near(to), output, near(from), count, dtype, options, on);
  };
  if (!is_far(to) && !is_far(from)) {
    within_node(stream);
    return;
  }

  if (is_far(to)) ++sent_[to];  // As for a collective, a refused call counts.
  if (is_far(from)) ++received_[from];
  std::size_t bytes = 0;
  try {
    bytes = byte_count(kSendRecv, count, dtype);
    check_link_buffers(input, to, output, from, bytes, dtype);
    for (const int peer : {to, from}) {
      if (!is_far(peer) || parts_.everyone || layout_.place_of(peer) == place_) continue;
      throw Error(
          ErrorCode::unsupported,
          fmt::format("send_recv: rank {} cannot reach rank {}, since NCCL refuses to join ranks "
                      "that share a GPU. Give each an NCCL_HOSTID of its own",
                      rank(), peer));
    }
    sentry_.follow(stream);
  } catch (const Error&) {
    count_on_links(engine_, near(to), near(from));
    throw;
  }
  // The two sides must run at once, or a circle of ranks would wait on itself.
  std::optional<Fork> fork;
  if (near(to) != kNoRank || near(from) != kNoRank)
    within_node(fork.emplace(engine_, stream).side());
  trade_with(input, is_far(to) ? to : kNoRank, output, is_far(from) ? from : kNoRank, bytes, dtype,
             stream);
  if (fork) fork->join();
  sentry_.seal(stream, poison(output, from != kNoRank ? bytes : 0, dtype));
}

void Cluster::trade_with(const void* input, int to, void* output, int from, std::size_t bytes,
                         DType dtype, Stream stream) {
  // A mark goes ahead of the data. One that went back could not keep its place among the sends.
  const auto add = [&](std::vector<Network::Leg>& legs, int peer, Mark* mark, const void* data) {
    legs.clear();
    if (peer == kNoRank) return;
    const int member = parts_.everyone ? peer : layout_.node_of(peer);
    legs.push_back({member, mark, sizeof(Mark)});
    if (bytes != 0) legs.push_back({member, const_cast<void*>(data), bytes});
  };
  add(sends_, to, sentry_.said(), input);
  add(receives_, from, sentry_.heard(0), output);
  Roll roll{.own = kNobody, .partner = static_cast<u32>(to != kNoRank ? to : from)};
  if (to != kNoRank) roll.said = fingerprint({sent_[to], bytes, static_cast<u64>(dtype)});
  if (from != kNoRank) {
    roll.expected = fingerprint({received_[from], bytes, static_cast<u64>(dtype)});
    roll.first_node = static_cast<u16>(layout_.node_of(from));
    roll.nodes = 1;
    roll.place = static_cast<u16>(layout_.place_of(from));
  }
  const auto trade = [&] {
    (parts_.everyone ? parts_.everyone : parts_.rail)->trade(sends_, receives_, stream);
  };
  sentry_.guard(roll, stream, std::cref(trade));
}

}  // namespace jitccl::cluster
