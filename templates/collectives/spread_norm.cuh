#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// A norm whose rows lie in any blocks. Giving a row to one block would leave a few tokens to a few
/// multiprocessors. A thread calls `accumulate` for all its positions, and later `normalize`.
///
/// Groups publish their statistics in slots of the rank's own memory. A slot has many readers, so
/// none can clear it; it carries the number of the call instead.
template <class T, int World, class Input, bool IsUsual>
class SpreadNorm : public Norm<T, IsUsual> {
  using Arithmetic = Norm<T, IsUsual>;

 public:
  using Spot = Arithmetic::Spot;
  using Operands = Arithmetic::Operands;

  JITCCL_DEVICE SpreadNorm(Team<World>& team, const NormArgs& args)
      : Arithmetic(args), team_(team), args_(args), call_(team.count_statistics_call()) {}
  SpreadNorm(const SpreadNorm&) = delete;
  SpreadNorm& operator=(const SpreadNorm&) = delete;

  /// Restamps one slot that this call has no use for. In time all are, so no old number can come
  /// round to match again.
  JITCCL_DEVICE ~SpreadNorm() {
    if (block_index() != 0 || thread_index() + 1 != thread_count()) return;
    const u32 slot = call_ & (2 * args_.statistic_slots - 1);
    const bool is_used = (slot & (args_.statistic_slots - 1)) < args_.tokens * args_.row_groups &&
                         (slot < args_.statistic_slots || args_.token_scales != nullptr);
    if (!is_used) store_relaxed(args_.statistics + slot, u64{call_} << 32);
  }

  [[nodiscard]] JITCCL_DEVICE Pack input(Spot at) const {
    return Input::template at<T>(team_, args_, this->rows(args_.sum.input), at);
  }

  JITCCL_DEVICE Pack accumulate(Spot at, Pack sum, Pack residual) const {
    return Arithmetic::accumulate(at, sum, residual, [&](Statistic statistic, float value) {
      store_relaxed(slot(statistic, at.row, at.column / kNormGroup),
                    u64{call_} << 32 | bit_cast<u32>(value));
    });
  }

  /// Writes the outputs at this thread's share of the positions.
  JITCCL_DEVICE void normalize() const {
    const Timed timed(team_.args(), Activity::compute);
    team_.each_in_step(
        this->positions(),
        [&](u32 i) { return Operands{this->reload(this->spot(i)), this->weight(this->spot(i))}; },
        [&](u32 i, const Operands& operands) { finish(this->spot(i), operands); });
  }
  /// Awaits the row's statistics, and writes the outputs at one spot.
  JITCCL_DEVICE void finish(Spot at, const Operands& operands) const {
    const auto published = [&](Statistic statistic, u32 group) {
      return await(slot(statistic, at.row, group));
    };
    this->emit(at, operands,
               this->factors(at.row, this->exists(at.row), at.column == 0, published));
  }

 private:
  [[nodiscard]] JITCCL_DEVICE u64* slot(Statistic statistic, u32 row, u32 group) const {
    return args_.statistics +
           (static_cast<u32>(statistic) * args_.statistic_slots + row * args_.row_groups + group);
  }

  JITCCL_DEVICE float await(const u64* slot) const {
    const Timed timed(team_.args(), Activity::wait);
    u64 word = 0;
    team_.waiter().wait(Timeout::later, Failure::kSomePeer, [&] {
      word = load_relaxed(slot);
      return word >> 32 == call_;
    });
    return bit_cast<float>(static_cast<u32>(word));
  }

  Team<World>& team_;
  const NormArgs& args_;
  u32 call_;
};

}  // namespace jitccl
