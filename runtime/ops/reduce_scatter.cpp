#include "runtime/ops/collectives.hpp"
#include "runtime/ops/transfer.hpp"
#include "runtime/ops/usual_rules.hpp"

namespace jitccl {
namespace {

using enum Algorithm;

constexpr std::array kMethods{Method{one_stage, 1, "reduce_scatter_one_stage", Work::slice},
                              Method{push, 1, "reduce_scatter_push", Work::message}};
constexpr std::array kSharedRules{
    Rule{8, 64 * kKiB, push, 288, 512},     Rule{2, 1 * kMiB, push, 512, 512},
    Rule{4, 512 * kKiB, push, 512, 512},    Rule{8, 256 * kKiB, push, 512, 512},
    Rule{8, kAnySize, one_stage, 512, 512},
};

}  // namespace

const Operation kReduceScatter{Op::reduce_scatter, "reduce_scatter",
                               kReducibleDTypes,   kReductions,
                               kMethods,           usual_rules<one_stage, 1 * kMiB, kSharedRules>,
                               kReducing};

void enqueue_reduce_scatter(Engine& engine, const void* input, void* output, const Shape& shape,
                            DType dtype, const ReduceOptions& options, Stream stream) {
  const Channel& channel = engine.workspace.all;
  const Rows part = part_of(kReduceScatter, shape, options.dim, channel.world, dtype);
  Transfer transfer(engine, kReduceScatter, input, output, dtype, part, {.input = true});
  std::size_t capacity = channel.mailbox_rows();
  if (transfer.choose(options) == one_stage) {
    transfer.share_input();
    capacity = (transfer.shares_input() ? kUnlimited : channel.sources.bank_packs) / channel.world;
  }
  transfer.launch(capacity, stream);
}

}  // namespace jitccl
