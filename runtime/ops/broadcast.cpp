#include "runtime/ops/collectives.hpp"
#include "runtime/ops/transfer.hpp"
#include "runtime/ops/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kMethods{Method{push, 1, "broadcast_push", Work::message},
                              Method{two_stage, 2, "broadcast_two_stage", Work::slice}};
constexpr std::array kSharedRules{
    Rule{8, 16 * kKiB, push, 96, 512},      Rule{8, 128 * kKiB, push, 288, 512},
    Rule{4, 1 * kMiB, push, 384, 512},      Rule{8, 256 * kKiB, push, 384, 512},
    Rule{8, kAnySize, two_stage, 256, 512},
};

}  // namespace

const Operation kBroadcast{Op::broadcast,
                           "broadcast",
                           kAllDTypes,
                           {},
                           kMethods,
                           usual_rules<two_stage, 256 * kKiB, kSharedRules>,
                           {}};

void enqueue_broadcast(Engine& engine, const void* input, void* output, std::size_t count,
                       DType dtype, int root, const MoveOptions& options, Stream stream) {
  const Channel& channel = engine.workspace.all;
  check_rank(kBroadcast, "root", root, channel.world);
  Transfer transfer(engine, kBroadcast, input != nullptr ? input : output, output, dtype,
                    {1, byte_count(kBroadcast, count, dtype)});
  transfer.pass_input_through_output();  // The other ranks may have given no input.
  std::size_t capacity = channel.mailbox_rows();
  if (transfer.choose(options.algorithm) == two_stage) {
    transfer.share_input();
    transfer.share_output();
    const bool direct = transfer.shares_input() && transfer.shares_output();
    capacity =
        direct ? kUnlimited : std::size_t{channel.sinks.bank_packs} / channel.world * channel.world;
  }
  transfer.launch(capacity, stream, root);
}

}  // namespace jitccl
