// All-gather and all-to-all, which differ only in what each peer is sent.

#include "runtime/ops/collectives.hpp"
#include "runtime/ops/transfer.hpp"
#include "runtime/ops/usual_rules.hpp"

namespace jitccl {
namespace {

constexpr Algorithm kPush = Algorithm::push;
constexpr Algorithm kWrite = Algorithm::write;

constexpr std::array kGatherMethods{Method{kWrite, 1, "exchange_write", Work::message},
                                    Method{kPush, 1, "exchange_push", Work::copy_per_rank}};
constexpr std::array kSharedGatherRules{
    Rule{2, 128 * kKiB, kPush, 288, 512}, Rule{2, 512 * kKiB, kPush, 512, 512},
    Rule{4, 32 * kKiB, kPush, 288, 512},  Rule{4, 256 * kKiB, kPush, 512, 512},
    Rule{8, 8 * kKiB, kPush, 288, 512},   Rule{8, 64 * kKiB, kPush, 512, 512},
    Rule{8, kAnySize, kWrite, 384, 512},
};

constexpr std::array kAllToAllMethods{Method{kWrite, 1, "exchange_write", Work::slice},
                                      Method{kPush, 1, "exchange_push", Work::message}};
constexpr std::array kSharedAllToAllRules{
    Rule{8, 8 * kKiB, kPush, 160, 512},   Rule{2, 128 * kKiB, kPush, 160, 512},
    Rule{2, 256 * kKiB, kPush, 288, 512}, Rule{8, 64 * kKiB, kPush, 288, 512},
    Rule{4, 1 * kMiB, kPush, 512, 512},   Rule{8, 512 * kKiB, kPush, 512, 512},
    Rule{2, kAnySize, kWrite, 384, 512},  Rule{8, kAnySize, kWrite, 288, 512},
};

}  // namespace

const Operation kAllGather{Op::all_gather,
                           "all_gather",
                           kAllDTypes,
                           {},
                           kGatherMethods,
                           usual_rules<kWrite, 256 * kKiB, kSharedGatherRules>,
                           {.pattern = "AllGather"}};
const Operation kAllToAll{Op::all_to_all,
                          "all_to_all",
                          kAllDTypes,
                          {},
                          kAllToAllMethods,
                          usual_rules<kWrite, 1 * kMiB, kSharedAllToAllRules>,
                          {.pattern = "AllToAll"}};

void enqueue_exchange(Engine& engine, const Operation& op, const void* input, void* output,
                      const Shape& shape, DType dtype, const MoveOptions& options, Stream stream) {
  const Channel& channel = engine.workspace.all;
  const bool gathers = op.id == Op::all_gather;
  const Rows part = part_of(op, shape, options.dim, gathers ? 1 : channel.world, dtype);
  Transfer transfer(engine, op, input, output, dtype, part, {.input = !gathers, .output = true});
  std::size_t capacity = channel.mailbox_rows();
  if (transfer.choose(options.algorithm) == kWrite) {
    // In place, an all-to-all would write over parts that have not been sent.
    if (gathers || input != output) transfer.share_output();
    capacity = transfer.shares_output() ? kUnlimited / channel.world
                                        : channel.sinks.bank_packs / channel.world;
  }
  transfer.launch(capacity, stream);
}

}  // namespace jitccl
