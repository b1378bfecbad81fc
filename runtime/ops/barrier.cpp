#include "runtime/ops/collectives.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

constexpr std::array kMethods{Method{Algorithm::push, 1, "barrier", Work::message}};
constexpr std::array kRules{Rule{8, kAnySize, Algorithm::push, 64, 1}};

RuleTable rules(jit::Family /*family*/, Placement /*placement*/) {
  return {kRules, "a barrier having one form"};
}

}  // namespace

const Operation kBarrier{Op::barrier, "barrier", {}, {}, kMethods, rules, {}};

void enqueue_barrier(Engine& engine, Stream stream) {
  Transfer transfer(engine, kBarrier, nullptr, nullptr, DType::u8, {1, 0});
  transfer.choose(Algorithm::automatic);
  transfer.launch(kUnlimited, stream);
}

}  // namespace jitccl
