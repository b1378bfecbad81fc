#pragma once

#include "collectives/elements.cuh"
#include "collectives/pieces.cuh"
#include "norm_abi.cuh"

namespace jitccl {

/// Two values are reduced over a row, in an order that depends on the row's length alone: a
/// butterfly in each group of kNormGroup packs, then one over the groups.
enum class Statistic { squares, largest };

/// A value that was waited for, and the residual that was loaded meanwhile.
template <class Value>
struct WithResidual {
  Pack residual;
  Value value;
};

/// The arithmetic of residual and RMSNorm. Packs are named by position, in rows padded to whole
/// waves. Positions that are padding or past the end do nothing.
template <class T>
class Norm {
 public:
  /// A pack's row and column, and its index in the buffers, which is past their end if it has none.
  struct Spot {
    u32 row;
    u32 column;
    u32 index;
  };
  struct Operands {
    Pack values;
    Pack weight;
  };
  /// What a row is multiplied by, for the output and from there for the fp8 output.
  struct Factors {
    float output;
    float fp8;
  };

  JITCCL_DEVICE explicit Norm(const NormArgs& args) : args_(args) {}

  [[nodiscard]] JITCCL_DEVICE u32 width() const { return args_.row_groups * kNormGroup; }
  [[nodiscard]] JITCCL_DEVICE u32 positions() const { return args_.tokens * width(); }
  [[nodiscard]] JITCCL_DEVICE bool exists(u32 row) const { return row < args_.tokens; }

  [[nodiscard]] JITCCL_DEVICE Spot spot(u32 position) const {
    const auto row = static_cast<u32>(u64{position / kNormGroup * 2} * args_.row_reciprocal >> 32);
    const u32 column = position - row * width();
    return {row, column, column < args_.row_packs ? row * args_.row_packs + column : positions()};
  }
  [[nodiscard]] JITCCL_DEVICE Pack input(u32 index) const {
    return rows(args_.sum.input).get(index);
  }
  [[nodiscard]] JITCCL_DEVICE Pack residual(Spot at) const {
    return args_.residual != nullptr ? rows(args_.residual).get(at.index) : Pack{};
  }
  [[nodiscard]] JITCCL_DEVICE Pack weight(Spot at) const {
    return at.column < args_.row_packs ? rows(args_.weight).get(at.column) : Pack{};
  }

  // Every lane of a wave calls these two.

  /// Adds the residual to a pack of the sum, and stores and returns that. One lane of its group
  /// calls `publish(statistic, value)`.
  template <class Publish>
  JITCCL_DEVICE Pack accumulate(Spot at, Pack sum, Pack residual, Publish publish) const {
    if (args_.residual != nullptr) {
      auto values = Elements<T>::of(sum);
#pragma unroll
      for (int k = 0; k < kCount; ++k) values.at[k] += Elements<T>::of(residual).at[k];
      sum = values.rounded();
    }
    const bool speaks = exists(at.row) && at.column % kNormGroup == 0;
    float squares = 0;
#pragma unroll
    for (const float value : Elements<T>::of(sum).at) squares += value * value;
    squares = butterfly<Sum>(squares);
    if (speaks) publish(Statistic::squares, squares);
    rows(args_.residual_out).put(at.index, sum);
    if (args_.token_scales == nullptr) return sum;
    const float largest = butterfly<Max>(largest_of(args_, sum, weight(at)));
    if (speaks) publish(Statistic::largest, largest);
    return sum;
  }

  /// Takes `published(statistic, group)` of the row's groups. One lane a row `keeps_scale`.
  template <class Published>
  JITCCL_DEVICE Factors factors(u32 row, bool is_real, bool keeps_scale,
                                Published published) const {
    const float squares = total<Sum>(Statistic::squares, is_real, published);
    const float factor = 1 / square_root(squares * args_.inverse_hidden + args_.epsilon);
    if (args_.fp8_output == nullptr) return {factor, 0};
    if (args_.token_scales == nullptr) return {factor, 1 / load(args_.static_scale)};
    // Scaling and rounding keep the order, so this is the row's largest result.
    const float largest = total<Max>(Statistic::largest, is_real, published) * factor;
    const float rounded = Elements<T>::of(Elements<T>{{largest}}.rounded()).at[0];
    const float scale = Max::combine(rounded / kFp8Max, kLeastScale);
    if (is_real && keeps_scale) store(args_.token_scales + row, scale);
    return {factor, 1 / scale};
  }

  /// Only for the thread that accumulated the pack.
  [[nodiscard]] JITCCL_DEVICE Pack reload(Spot at) const {
    return rows(args_.residual_out).get(at.index);
  }

  JITCCL_DEVICE void emit(Spot at, const Operands& operands, Factors factors) const {
    auto values = weighted(args_, operands.values, operands.weight);
#pragma unroll
    for (float& value : values.at) value *= factors.output;
    const Pack result = values.rounded();
    if (args_.sum.output != nullptr) rows(args_.sum.output).put(at.index, result);
    if (args_.fp8_output == nullptr || at.index >= args_.sum.bytes / kPackBytes) return;
    store_fp8(static_cast<u8*>(args_.fp8_output) + at.index * kCount, result, factors.fp8);
  }

 private:
  static constexpr int kCount = Elements<T>::kCount;
  static constexpr float kFp8Max = kFp8IsFnuz ? 240 : 448;
  /// Keeps a row of zeros from dividing by zero.
  static constexpr float kLeastScale = 1 / (kFp8Max * 512);

  [[nodiscard]] JITCCL_DEVICE SpanOf<T> rows(const void* data) const {
    return {data, args_.sum.bytes, args_.aligned_packs};
  }

  template <class Op>
  static JITCCL_DEVICE float butterfly(float value) {
#pragma unroll
    for (int distance = kNormGroup / 2; distance > 0; distance /= 2) {
      value = Op::combine(value, shuffle_xor(value, distance));
    }
    return value;
  }

  template <class Op, class Published>
  JITCCL_DEVICE float total(Statistic statistic, bool is_real, Published published) const {
    float value = 0;
#pragma unroll 1
    for (u32 group = thread_index() % kNormGroup; is_real && group < args_.row_groups;
         group += kNormGroup) {
      value = Op::combine(value, published(statistic, group));
    }
    return butterfly<Op>(value);
  }

  static JITCCL_DEVICE Elements<T> weighted(const NormArgs& args, Pack pack, Pack weights) {
    auto values = Elements<T>::of(pack);
    // Adding -0 changes nothing, not even a zero's sign.
    const float offset = args.one_plus_weight ? 1.0F : -0.0F;
#pragma unroll
    for (int k = 0; k < kCount; ++k) values.at[k] *= offset + Elements<T>::of(weights).at[k];
    return values;
  }

  static JITCCL_COLD float largest_of(const NormArgs& args, Pack pack, Pack weights) {
    // Magnitudes order as their bits do, with a NaN above all.
    u32 largest = 0;
#pragma unroll
    for (const float value : weighted(args, pack, weights).at) {
      const u32 bits = bit_cast<u32>(value) & 0x7FFFFFFF;
      largest = bits > largest ? bits : largest;
    }
    return bit_cast<float>(largest);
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

  const NormArgs& args_;
};

}  // namespace jitccl
