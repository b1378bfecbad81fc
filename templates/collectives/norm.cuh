#pragma once

#include "collectives/elements.cuh"
#include "collectives/pieces.cuh"
#include "collectives/row_statistics.cuh"

namespace jitccl {

/// Residual and RMSNorm, for an all-reduce to run on its results. Packs are named by position, in
/// rows padded to whole waves. A thread calls `accumulate` for all its positions, and later
/// `normalize` for the same ones. Positions that are padding or past the end do nothing.
template <class T, int World>
class Norm {
 public:
  /// A pack's row and column, and its index in the buffers, which is past their end if it has none.
  struct Spot {
    u32 row;
    u32 column;
    u32 index;
  };

  JITCCL_DEVICE Norm(Team<World>& team, const NormArgs& args)
      : team_(team),
        args_(args),
        width_(ceil_div(args.row_packs, kWaveSize) * kWaveSize),
        statistics_(team, args, width_ / RowStatistics::kGroup) {}
  Norm(const Norm&) = delete;
  Norm& operator=(const Norm&) = delete;
  JITCCL_DEVICE ~Norm() { statistics_.refresh(positions() / RowStatistics::kGroup); }

  [[nodiscard]] JITCCL_DEVICE u32 width() const { return width_; }
  [[nodiscard]] JITCCL_DEVICE u32 positions() const { return args_.tokens * width_; }

  [[nodiscard]] JITCCL_DEVICE Spot spot(u32 position) const {
    const u32 row = position / width_;
    const u32 column = position - row * width_;
    return {row, column, column < args_.row_packs ? row * args_.row_packs + column : positions()};
  }
  [[nodiscard]] JITCCL_DEVICE Pack input(Spot at) const {
    return rows(args_.sum.input).get(at.index);
  }

  [[nodiscard]] JITCCL_DEVICE Pack residual(Spot at) const {
    return args_.residual != nullptr ? rows(args_.residual).get(at.index) : Pack{};
  }

  /// Adds the residual to a pack of the sum, stores that, and publishes its statistics.
  JITCCL_DEVICE void accumulate(Spot at, Pack sum, Pack residual) {
    if (args_.residual != nullptr) {
      auto values = Elements<T>::of(sum);
#pragma unroll
      for (int k = 0; k < kCount; ++k) values.at[k] += Elements<T>::of(residual).at[k];
      sum = values.rounded();
    }
    const auto values = Elements<T>::of(sum);
    float squares = 0;
#pragma unroll
    for (const float value : values.at) squares += value * value;
    const u32 group = (at.row * width_ + at.column) / RowStatistics::kGroup;
    statistics_.template publish<Sum, 0>(group, exists(at), squares);
    rows(args_.residual_out).put(at.index, sum);
    if (args_.token_scales == nullptr) return;
    float largest = 0;
#pragma unroll
    for (const float value : weighted(sum, weight(at)).at) {
      largest = Max::combine(largest, bit_cast<float>(bit_cast<u32>(value) & 0x7FFFFFFF));
    }
    statistics_.template publish<Max, 1>(group, exists(at), largest);
  }

  /// Writes the outputs at `position(n)`, for this thread's share of the n below `count`.
  template <int Batch = 1, class Position>
  JITCCL_DEVICE void normalize(u32 count, Position position) {
    struct Loaded {
      Pack values;
      Pack weight;
      u64 squares;
    };
    team_.template each_in_step<Batch>(
        count,
        [&](u32 n) {
          const Spot at = spot(position(n));
          return Loaded{rows(args_.residual_out).get(at.index), weight(at),
                        statistics_.peek(at.row, exists(at))};
        },
        [&](u32 n, const Loaded& loaded) {
          const Spot at = spot(position(n));
          const float squares =
              statistics_.template collect<Sum, 0>(at.row, exists(at), loaded.squares);
          const float factor = 1 / square_root(squares * args_.inverse_hidden + args_.epsilon);
          auto values = weighted(loaded.values, loaded.weight);
#pragma unroll
          for (float& value : values.at) value *= factor;
          const Pack result = values.rounded();
          if (args_.sum.output != nullptr) rows(args_.sum.output).put(at.index, result);
          if (args_.fp8_output != nullptr) quantize(at, result, factor);
        });
  }

 private:
  static constexpr int kCount = Elements<T>::kCount;
  static constexpr float kFp8Max = kFp8IsFnuz ? 240 : 448;
  /// Keeps a row of zeros from dividing by zero.
  static constexpr float kLeastScale = 1 / (kFp8Max * 512);

  [[nodiscard]] JITCCL_DEVICE bool exists(Spot at) const { return at.row < args_.tokens; }
  [[nodiscard]] JITCCL_DEVICE SpanOf<T> rows(const void* data) const {
    return {data, args_.sum.bytes};
  }
  [[nodiscard]] JITCCL_DEVICE Pack weight(Spot at) const {
    return SpanOf<T>(args_.weight, args_.sum.bytes == 0 ? 0 : args_.row_packs * kPackBytes)
        .get(at.column);
  }

  [[nodiscard]] JITCCL_DEVICE Elements<T> weighted(Pack pack, Pack weights) const {
    auto values = Elements<T>::of(pack);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const float weight = Elements<T>::of(weights).at[k];
      values.at[k] *= args_.one_plus_weight ? 1 + weight : weight;
    }
    return values;
  }

  JITCCL_DEVICE void quantize(Spot at, Pack result, float factor) {
    float scale = 0;
    if (args_.token_scales != nullptr) {
      // Scaling and rounding keep the order, so this is the row's largest result.
      const float largest =
          statistics_.template collect<Max, 1>(at.row, exists(at), statistics_.unseen());
      const float rounded = Elements<T>::of(Elements<T>{{largest * factor}}.rounded()).at[0];
      scale = Max::combine(rounded / kFp8Max, kLeastScale);
      if (exists(at) && at.column == 0) store(args_.token_scales + at.row, scale);
    } else {
      scale = load(args_.static_scale);
    }
    if (at.index >= args_.sum.bytes / kPackBytes) return;
    store_fp8(static_cast<u8*>(args_.fp8_output) + at.index * kCount, result, 1 / scale);
  }

  static JITCCL_COLD void store_fp8(u8* to, Pack pack, float factor) {
    const auto scaled = [&](int k) {
      const float value = Elements<T>::of(pack).at[k] * factor;
      if (value > kFp8Max) return kFp8Max;
      return value < -kFp8Max ? -kFp8Max : value;
    };
    u64 bytes = 0;
#pragma unroll
    for (int k = 0; k < kCount; k += 2)
      bytes |= u64{narrow(f8{}, {scaled(k), scaled(k + 1)})} << 8 * k;
    if (reinterpret_cast<u64>(to) % kCount != 0) {
#pragma unroll 1
      for (int k = 0; k < kCount; ++k) store(to + k, static_cast<u8>(bytes >> 8 * k));
    } else if constexpr (kCount == 8) {
      store(reinterpret_cast<u64*>(to), bytes);
    } else {
      store(reinterpret_cast<u32*>(to), static_cast<u32>(bytes));
    }
  }

  Team<World>& team_;
  const NormArgs& args_;
  u32 width_;
  RowStatistics statistics_;
};

/// A value that was waited for, and the residual that was loaded meanwhile.
template <class Value>
struct WithResidual {
  Pack residual;
  Value value;
};

}  // namespace jitccl
