#include "runtime/ops/all_reduce.hpp"

#include <algorithm>

#include "runtime/engine.hpp"
#include "runtime/ops/arguments.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kDTypes{DType::f32, DType::f16, DType::bf16, DType::i32};
constexpr std::array kReductions{ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min};
constexpr std::array kMethods{
    Method{one_stage, 1, "all_reduce_one_stage", Work::message},
    Method{two_stage, 2, "all_reduce_two_stage", Work::slice},
    Method{Algorithm::write, 2, "all_reduce_write", Work::slice},
    Method{push, 1, "all_reduce_push", Work::message},
    Method{push_two_stage, 2, "all_reduce_push_two_stage", Work::message},
};

// Rule{up to this many ranks, up to this size, algorithm, threads, most blocks, buffers needed}
constexpr std::array kNvidiaRules{
    Rule{2, 1 * kMiB, push, 512, 36},
    Rule{2, kAnySize, one_stage, 512, 36, Reach::registered},
    Rule{2, kAnySize, two_stage, 512, 36, Reach::registered_in_place},
    Rule{2, kAnySize, one_stage, 512, 36},
    Rule{4, 512 * kKiB, push, 512, 36},
    Rule{8, 256 * kKiB, push, 512, 36},
    Rule{8, 1 * kMiB, push_two_stage, 512, 36},
    Rule{8, kAnySize, two_stage, 512, 36},
};
// 96, 160 and 288 threads leave a wave without data when a power of two fills the grid.
constexpr std::array kSharedNvidiaRules{
    Rule{2, 8 * kKiB, push, 512, 512},
    Rule{2, 128 * kKiB, push, 160, 512},
    Rule{2, 256 * kKiB, push, 288, 512},
    Rule{2, 512 * kKiB, push, 512, 512},
    Rule{2, 2 * kMiB, one_stage, 256, 512, Reach::registered},
    Rule{2, 8 * kMiB, one_stage, 512, 512, Reach::registered},
    Rule{2, 1 * kMiB, push, 512, 512},
    Rule{2, kAnySize, two_stage, 256, 512, Reach::registered_in_place},
    Rule{8, 16 * kKiB, push, 96, 512},
    Rule{4, 64 * kKiB, push, 160, 512},
    Rule{8, 32 * kKiB, push, 160, 512},
    Rule{8, 64 * kKiB, push_two_stage, 256, 512},
    Rule{8, 256 * kKiB, push_two_stage, 512, 512},
    Rule{4, 1 * kMiB, one_stage, 256, 512, Reach::registered},
    Rule{4, 512 * kKiB, push_two_stage, 512, 512},
    Rule{4, kAnySize, two_stage, 512, 512, Reach::registered_in_place},
    Rule{8, 1 * kMiB, two_stage, 256, 512, Reach::registered_in_place},
    Rule{8, kAnySize, two_stage, 384, 512, Reach::registered_in_place},
    Rule{8, 512 * kKiB, push_two_stage, 512, 512},
    Rule{8, kAnySize, one_stage, 512, 512},
};
constexpr std::array kGfx942Rules{
    Rule{4, 160 * kKiB - 1, one_stage, 512, 80},
    Rule{8, 80 * kKiB - 1, one_stage, 512, 80},
    Rule{2, kAnySize, one_stage, 512, 80, Reach::registered},
    Rule{2, kAnySize, two_stage, 512, 80, Reach::registered_in_place},
    Rule{2, kAnySize, one_stage, 512, 80},
    Rule{7, kAnySize, two_stage, 512, 80},
    Rule{8, 4 * kMiB, two_stage, 512, 80},
    Rule{8, kAnySize, Algorithm::write, 512, 80},
};
constexpr std::array kGfx1250Rules{
    Rule{8, 64 * kKiB - 1, push, 512, 512},
    Rule{4, 4 * kMiB, push, 256, 512},
    Rule{2, kAnySize, one_stage, 256, 512, Reach::registered},
    Rule{2, kAnySize, two_stage, 256, 512, Reach::registered_in_place},
    Rule{2, kAnySize, one_stage, 256, 512},
    Rule{8, 1 * kMiB, push_two_stage, 256, 512},
    Rule{8, kAnySize, two_stage, 256, 512},
};

RuleTable rules(jit::Family family, Placement placement) {
  if (family == jit::Family::gfx942) return {kGfx942Rules, "AITER's published thresholds"};
  if (family == jit::Family::gfx1250) {
    return {kGfx1250Rules, "AITER's and MSCCL++'s published thresholds"};
  }
  if (placement == Placement::shared) return {kSharedNvidiaRules, "timings on a shared H100"};
  return {kNvidiaRules, "vLLM's, FlashInfer's and MSCCL++'s published thresholds"};
}

bool uses_mailbox(Algorithm algorithm) { return algorithm == push || algorithm == push_two_stage; }

/// The most that one launch can take through the workspace.
std::size_t staged_capacity(Algorithm algorithm, const Workspace& workspace, std::size_t world) {
  std::size_t packs = workspace.sources.bank_packs / world * world;
  const std::size_t groups =
      workspace.mailbox.bank_packs / kRowGroup / std::max<std::size_t>(world - 1, 1);
  if (algorithm == push) packs = groups * kRowGroup;
  if (algorithm == push_two_stage) packs = groups / 2 * kRowGroup * world;
  return std::min<std::size_t>(packs * kPackBytes, kMaxLaunchBytes);
}

}  // namespace

const Operation kAllReduce{Op::all_reduce, "all_reduce", kDTypes, kReductions, kMethods, rules};

void enqueue_all_reduce(Engine& engine, const void* input, void* output, std::size_t count,
                        DType dtype, const ReduceOptions& options, Stream stream) {
  const std::size_t bytes = byte_count(kAllReduce, count, dtype);
  check_buffer(kAllReduce, "input", input, bytes, dtype);
  check_buffer(kAllReduce, "output", output, bytes, dtype);
  if (input != output) check_disjoint(kAllReduce, input, bytes, output, bytes);

  Place source = engine.buffers.find(input, bytes);
  Place sink = engine.buffers.find(output, bytes);
  const int world = engine.topology.world;
  Reach reach = input == output ? Reach::registered_in_place : Reach::registered;
  if (!source || !sink) reach = Reach::plain;
  const Plan chosen = plan(kAllReduce, engine.topology, {bytes, reach, options.algorithm});
  const Algorithm algorithm = chosen.method->algorithm;
  const Kernel& kernel =
      engine.kernels.get({Op::all_reduce, algorithm, dtype, options.reduce, world});

  // In place, one stage would overwrite an input that peers are still reading.
  const bool reads_inputs = algorithm == two_stage || (algorithm == one_stage && input != output);
  const bool writes_outputs = algorithm == two_stage || algorithm == Algorithm::write;
  if (!reads_inputs) source = {};
  if (!writes_outputs) sink = {};
  const bool needs_workspace = !source || (writes_outputs && !sink);
  const Workspace& workspace = engine.workspace;
  const std::size_t capacity =
      needs_workspace ? staged_capacity(algorithm, workspace, world) : kMaxLaunchBytes;
  const u64 mark =
      fingerprint({bytes, source.buffer_id, source.offset, sink.buffer_id, sink.offset});

  // An empty message is launched too, so that a rank that passes another count is noticed.
  std::size_t done = 0;
  do {
    std::size_t piece = std::min(bytes - done, capacity);
    // Peers are reached in whole packs, so a ragged end goes through the workspace on its own.
    if (piece < kPackBytes) source = sink = {};
    if (source || sink) piece -= piece % kPackBytes;
    const Window& staging = uses_mailbox(algorithm) ? workspace.mailbox : workspace.sources;
    CollectiveArgs args{
        .input = static_cast<const std::byte*>(input) + done,
        .output = static_cast<std::byte*>(output) + done,
        .bytes = static_cast<u32>(piece),
        .sources = source ? source.region->window(source.offset + done) : staging,
        .sinks = sink ? sink.region->window(sink.offset + done) : workspace.sinks,
    };
    const std::array buffers{Extent{args.input, piece}, Extent{args.output, piece}};
    engine.sequencer.launch(kernel, chosen, mark, args, stream, buffers);
    done += piece;
  } while (done < bytes);
}

}  // namespace jitccl
