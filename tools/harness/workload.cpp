#include "tools/harness/workload.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/operation.hpp"
#include "templates/abi.cuh"

namespace jitccl::harness {
namespace {

/// One rank's view of a call.
struct Scene {
  Call call;
  int rank;
  int world;

  [[nodiscard]] bool reduces() const { return operation(call.op).signature.has_dtype; }
  [[nodiscard]] std::size_t bytes() const { return call.count * size_of(call.dtype); }
  [[nodiscard]] std::size_t row_bytes() const { return bytes() / call.rows; }
  [[nodiscard]] Shape shape() const { return {call.rows, call.count / call.rows}; }

  /// Data that is only moved is made of words, which reach the protocol's own patterns.
  [[nodiscard]] Content input(int of, std::uint64_t seed) const {
    const DType dtype = reduces() ? call.dtype : DType::i32;
    return periodic(bytes() / size_of(dtype) + 1, dtype,
                    [&](std::size_t i) { return element(seed, of, i, dtype, call.data); });
  }

  [[nodiscard]] Content reduction(std::uint64_t seed) const {
    return periodic(call.count, call.dtype, [&](std::size_t i) {
      std::array<Bits, kMaxRanks> column{};
      for (int of = 0; of < world; ++of) column[of] = element(seed, of, i, call.dtype, call.data);
      return reduce(std::span(column).first(world), call.dtype, call.reduce);
    });
  }

  [[nodiscard]] Content exchanged(std::uint64_t seed) const {
    const int parts = call.op == Op::all_to_all ? world : 1;
    std::vector<Content> shares(world);
    for (int of = 0; of < world; ++of)
      shares[of] = part_of(input(of, seed), rank % parts, parts, row_bytes() / parts);
    return interleaved(shares, row_bytes() / parts);
  }

  [[nodiscard]] Content output(std::uint64_t seed) const {
    switch (call.op) {
      case Op::all_reduce:
        return reduction(seed);
      case Op::reduce_scatter:
        return part_of(reduction(seed), rank, world, row_bytes() / world);
      case Op::broadcast:
        return input(call.peer % world, seed);
      case Op::send_recv:
        return input(sender(), seed);
      default:
        return exchanged(seed);
    }
  }

  [[nodiscard]] int sender() const { return (rank + world - call.peer % world) % world; }

  /// Returns false if the operation has no such form.
  bool enqueue_with_counts(Communicator& comm, void* in, void* out, Stream stream,
                           const ReduceOptions& reducing) const {
    const std::vector counts(world, call.count / (splits_input(call.op) ? world : 1));
    switch (call.op) {
      case Op::all_gather:
        comm.all_gather_v(in, out, counts, call.dtype, stream);
        return true;
      case Op::reduce_scatter:
        comm.reduce_scatter_v(in, out, counts, call.dtype, stream,
                              {.reduce = reducing.reduce, .factor = reducing.factor});
        return true;
      case Op::all_to_all:
        comm.all_to_all_v(in, counts, out, counts, call.dtype, stream);
        return true;
      case Op::send_recv:
        comm.send_recv_batch(
            std::array{Send{in, call.count, call.dtype, (rank + call.peer) % world}},
            std::array{Receive{out, call.count, call.dtype, sender()}}, stream);
        return true;
      default:
        return false;
    }
  }

  void enqueue(Communicator& comm, void* in, void* out, Stream stream) const {
    const ReduceOptions reducing{.reduce = call.reduce,
                                 .algorithm = call.algorithm,
                                 .dim = 1,
                                 .factor = call.reduce == ReduceOp::premul_sum ? kFactor : 1};
    const MoveOptions moving{.dim = 1, .algorithm = call.algorithm};
    if (call.has_counts && enqueue_with_counts(comm, in, out, stream, reducing)) return;
    switch (call.op) {
      case Op::all_reduce:
        comm.all_reduce(in, out, call.count, call.dtype, stream, reducing);
        break;
      case Op::all_gather:
        comm.all_gather(in, out, shape(), call.dtype, stream, moving);
        break;
      case Op::reduce_scatter:
        comm.reduce_scatter(in, out, shape(), call.dtype, stream, reducing);
        break;
      case Op::all_to_all:
        comm.all_to_all(in, out, shape(), call.dtype, stream, moving);
        break;
      case Op::broadcast:
        comm.broadcast(in, out, call.count, call.dtype, call.peer % world, stream, moving);
        break;
      case Op::send_recv:
        comm.send_recv(in, (rank + call.peer) % world, out, sender(), call.count, call.dtype,
                       stream, moving);
        break;
      default:
        comm.barrier(stream);
    }
  }
};

Workload collective_workload(const Call& call, int rank, const Topology& topology) {
  const Scene scene{call, rank, topology.world};
  const std::size_t bytes = call.op == Op::barrier ? 0 : scene.bytes();
  std::size_t output_bytes = bytes;
  if (call.op == Op::all_gather) output_bytes *= scene.world;
  if (call.op == Op::reduce_scatter) output_bytes /= scene.world;

  const DType unit = scene.reduces() ? call.dtype : DType::u8;
  Operand input{bytes, unit, [=](auto seed) { return scene.input(rank, seed); }};
  Operand output{output_bytes, unit, [=](auto seed) { return scene.output(seed); }};
  input.alignment = output.alignment = size_of(call.dtype);
  if (scene.reduces()) output.tolerates = any_nan(call.dtype);
  // The smaller buffer is this rank's part of the larger. Calls that cannot be in place are not.
  if (call.in_place && call.op != Op::send_recv && (bytes == output_bytes || call.rows == 1)) {
    const auto part = static_cast<std::ptrdiff_t>(
        bytes == output_bytes ? 0 : rank * std::min(bytes, output_bytes));
    output.overlays = {0, bytes < output_bytes ? -part : part};
  }
  const std::size_t read = call.op == Op::broadcast ? bytes / scene.world : bytes;
  return {{input},
          {output},
          [=](Communicator& comm, auto inputs, auto outputs, Stream stream) {
            scene.enqueue(comm, inputs[0], outputs[0], stream);
          },
          static_cast<double>(read + output_bytes)};
}

Workload timed_collective(const Call& call, int rank, const Topology& topology) {
  // A graph has enough calls to hide its own launch, and few enough to be captured quickly.
  constexpr std::size_t kGraphBytes = 32 * kMiB;
  const std::size_t bytes = std::max<std::size_t>(call.count * size_of(call.dtype), 1);
  auto* make = is_norm(call.op) ? norm_workload : collective_workload;
  if (call.op == Op::moe_dispatch) make = dispatch_workload;
  if (call.op == Op::moe_combine) make = combine_workload;
  Workload work = make(call, rank, topology);
  work.quick_repeats = static_cast<int>(std::clamp<std::size_t>(kGraphBytes / bytes, 2, 48));
  return work;
}

constexpr std::array kBuffers{"plain", "registered", "registered input", "registered output",
                              "plain VMM"};

std::string describe_routing(const MoeCall& moe) {
  return fmt::format("top {} of {}{}{}{}", moe.top_k, moe.experts, moe.is_skewed ? ", skewed" : "",
                     moe.is_ragged ? ", ragged" : "", moe.is_grouped ? ", grouped" : "");
}

std::string describe_collective(const Call& call) {
  return fmt::format("{} x {} {}, {}, {}, {}{}{}{}", call.rows,
                     call.count / std::max<std::size_t>(call.rows, 1), name(call.dtype),
                     is_moe(call.op) ? describe_routing(call.moe) : name(call.reduce),
                     name(call.algorithm), kBuffers[static_cast<int>(call.buffers)],
                     call.in_place ? ", in place" : "", call.offset != 0 ? ", unaligned" : "",
                     call.data == Data::awkward ? ", special values" : "");
}

std::string describe_gemm(const Call& call) {
  const GemmCall& gemm = call.gemm;
  return fmt::format("{} {}, {}, {}, {}, tile {}x{}{}{}{}", describe(gemm.shape), name(call.dtype),
                     name(gemm.layout), name(call.algorithm),
                     kBuffers[static_cast<int>(call.buffers)], gemm.tiling.m, gemm.tiling.n,
                     gemm.has_bias ? ", bias" : "", gemm.keeps_input ? ", input kept" : "",
                     call.in_place ? ", in place" : "");
}

struct Meaning {
  Workload (*workload)(const Call& call, int rank, const Topology& topology);
  std::string (*describe)(const Call& call);
};
constexpr ByKind<Meaning> kMeanings{Meaning{timed_collective, describe_collective},
                                    Meaning{gemm_workload, describe_gemm}};

}  // namespace

std::function<bool(Bits, Bits)> any_nan(DType dtype) {
  return [=](Bits got, Bits expected) { return is_nan(got, dtype) && is_nan(expected, dtype); };
}

std::string describe(GemmShape shape) { return fmt::format("{}x{}x{}", shape.m, shape.n, shape.k); }

std::string describe(const Call& call) {
  const Operation& op = operation(call.op);
  return fmt::format("{} of {}", op.name, kMeanings[op.kind()].describe(call));
}

Workload workload(const Call& call, int rank, const Topology& topology) {
  return kMeanings[operation(call.op).kind()].workload(call, rank, topology);
}

}  // namespace jitccl::harness
