#pragma once

#include "collectives/expert_sum.cuh"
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
/// waves. Positions that are padding or past the end do nothing. `IsUsual` is NormArgs::is_usual.
template <class T, bool IsUsual>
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

  [[nodiscard]] JITCCL_DEVICE auto rows(const void* data) const {
    if constexpr (IsUsual) {
      return PackSpan(data, args_.aligned_packs);
    } else {
      return SpanOf<T>(data, args_.sum.bytes, args_.aligned_packs);
    }
  }
  [[nodiscard]] JITCCL_DEVICE Spot spot(u32 position) const {
    const auto row = static_cast<u32>(u64{position / kNormGroup * 2} * args_.row_reciprocal >> 32);
    const u32 column = position - row * width();
    return {row, column, column < args_.row_packs ? row * args_.row_packs + column : positions()};
  }
  // These two serve the usual dtype. What is in fp32 is loaded only where it is needed.
  [[nodiscard]] JITCCL_DEVICE Pack residual(Spot at) const {
    const bool is_loaded = args_.residual != nullptr && !has_wide_residual(args_);
    return is_loaded ? rows(args_.residual).get(at.index) : Pack{};
  }
  [[nodiscard]] JITCCL_DEVICE Pack weight(Spot at) const {
    const bool is_loaded = at.column < args_.row_packs && !has_wide_weight(args_);
    return is_loaded ? rows(args_.weight).get(at.column) : Pack{};
  }

  // Every lane of a wave calls these two.

  /// Adds the residual to a pack of the sum, and stores and returns that. One lane of its group
  /// calls `publish(statistic, value)`.
  template <class Publish>
  JITCCL_DEVICE Pack accumulate(Spot at, Pack sum, Pack residual, Publish publish) const {
    float squares = 0;
    if (has_wide_residual(args_)) {
      squares = add_wide_residual(args_, at.index, sum);
    } else {
      if (args_.residual != nullptr)
        sum = added(Elements<T>::of(sum), Elements<T>::of(residual)).rounded();
      squares = plus_squares(0, Elements<T>::of(sum));
      rows(args_.residual_out).put(at.index, sum);
    }
    const bool speaks = exists(at.row) && at.column % kNormGroup == 0;
    squares = butterfly<Sum>(squares);
    if (speaks) publish(Statistic::squares, squares);
    if (args_.token_scales == nullptr) return sum;
    const float largest = butterfly<Max>(largest_of(at, {sum, weight(at)}));
    if (speaks) publish(Statistic::largest, largest);
    return sum;
  }

  /// Takes `published(statistic, group)` of the row's groups. One lane a row `keeps_scale`.
  template <class Published>
  JITCCL_DEVICE Factors factors(u32 row, bool is_real, bool keeps_scale,
                                Published published) const {
    const float squares = total<Sum>(Statistic::squares, is_real, published);
    const float factor = 1 / square_root(squares * args_.inverse_hidden + args_.epsilon);
    if (args_.fp8_output == nullptr || args_.block_scales != nullptr) return {factor, 0};
    if (args_.token_scales == nullptr) return {factor, 1 / load(args_.static_scale)};
    // Scaling and rounding keep the order, so this is the row's largest result.
    const float largest = total<Max>(Statistic::largest, is_real, published) * factor;
    const float rounded = Elements<T>::of(Elements<T>{{largest}}.rounded()).at[0];
    const float scale = scale_for(rounded);
    if (is_real && keeps_scale) store(args_.token_scales + row, scale);
    return {factor, 1 / scale};
  }

  /// Only for the thread that accumulated the pack.
  [[nodiscard]] JITCCL_DEVICE Pack reload(Spot at) const {
    return has_wide_residual(args_) ? Pack{} : rows(args_.residual_out).get(at.index);
  }

  /// Every lane of a wave calls it.
  JITCCL_DEVICE void emit(Spot at, const Operands& operands, Factors factors) const {
    const Pack result = normalized(at, operands, factors.output);
    if (args_.sum.output != nullptr) rows(args_.sum.output).put(at.index, result);
    if (args_.fp8_output != nullptr) store_fp8(args_, at.index, result, factors.fp8);
  }

 private:
  static constexpr bool kMayBeWide = !IsUsual && !kSame<T, f32>;
  static constexpr int kCount = Elements<T>::kCount;
  static constexpr float kFp8Max = kFp8IsFnuz ? 240 : 448;
  /// Keeps a row of zeros from dividing by zero.
  static constexpr float kLeastScale = 1 / (kFp8Max * 512);

  template <class Op, int Lanes = kNormGroup>
  static JITCCL_DEVICE float butterfly(float value) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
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

  static JITCCL_DEVICE bool has_wide_weight(const NormArgs& args) {
    return kMayBeWide && args.has_wide_weight;
  }
  static JITCCL_DEVICE bool has_wide_residual(const NormArgs& args) {
    return kMayBeWide && args.has_wide_residual;
  }
  static JITCCL_DEVICE bool is_wide(const NormArgs& args) {
    return has_wide_weight(args) || has_wide_residual(args);
  }

  template <class E>
  static JITCCL_DEVICE Elements<E> added(Elements<E> values, const Elements<E>& residual) {
#pragma unroll
    for (int k = 0; k < Elements<E>::kCount; ++k) values.at[k] += residual.at[k];
    return values;
  }
  template <class E>
  static JITCCL_DEVICE float plus_squares(float squares, const Elements<E>& values) {
#pragma unroll
    for (const float value : values.at) squares += value * value;
    return squares;
  }
  template <class E>
  static JITCCL_DEVICE Elements<E> weighted(const NormArgs& args, Elements<E> values,
                                            const Elements<E>& weights) {
    // Adding -0 changes nothing, not even a zero's sign.
    const float offset = args.one_plus_weight ? 1.0F : -0.0F;
#pragma unroll
    for (int k = 0; k < Elements<E>::kCount; ++k) values.at[k] *= offset + weights.at[k];
    return values;
  }
  /// Magnitudes order as their bits do, with a NaN above all.
  template <class E>
  static JITCCL_DEVICE u32 largest_bits(u32 largest, const Elements<E>& values) {
#pragma unroll
    for (const float value : values.at) {
      const u32 bits = bit_cast<u32>(value) & 0x7FFFFFFF;
      largest = bits > largest ? bits : largest;
    }
    return largest;
  }

  // A pack of the dtype goes with two in fp32. Taking one half at a time spares registers.

  static JITCCL_DEVICE SpanOf<f32> wide_rows(const NormArgs& args, const void* data) {
    return {data, 2 * args.sum.bytes, 2 * args.aligned_packs};
  }
  static JITCCL_DEVICE Elements<f32> half_of(Pack pack, u32 half) {
    const Pack first = {
        {half == 0 ? pack.word[0] : pack.word[2], half == 0 ? pack.word[1] : pack.word[3]}};
    const auto values = Elements<T>::of(first);
    return {{values.at[0], values.at[1], values.at[2], values.at[3]}};
  }
  static JITCCL_DEVICE Elements<f32> load_half(const NormArgs& args, const void* data, u32 index,
                                               u32 half) {
    return Elements<f32>::of(wide_rows(args, data).get(2 * index + half));
  }

  /// Returns the squares of the new residual.
  static JITCCL_DEVICE float add_wide_residual(const NormArgs& args, u32 index, Pack sum) {
    float squares = 0;
#pragma unroll 1
    for (u32 half = 0; half < 2; ++half) {
      auto values = half_of(sum, half);
      if (args.residual != nullptr)
        values = added(values, load_half(args, args.residual, index, half));
      squares = plus_squares(squares, values);
      wide_rows(args, args.residual_out).put(2 * index + half, values.rounded());
    }
    return squares;
  }

  /// Calls `use(values)` with each half of the weighted pack.
  template <class Use>
  static JITCCL_DEVICE void each_weighted_half(const NormArgs& args, Spot at, Operands operands,
                                               Use use) {
    const bool loads_weight = has_wide_weight(args) && at.column < args.row_packs;
#pragma unroll 1
    for (u32 half = 0; half < 2; ++half) {
      use(weighted(args,
                   has_wide_residual(args) ? load_half(args, args.residual_out, at.index, half)
                                           : half_of(operands.values, half),
                   loads_weight ? load_half(args, args.weight, at.column, half)
                                : half_of(operands.weight, half)));
    }
  }

  [[nodiscard]] JITCCL_DEVICE Pack normalized(Spot at, const Operands& operands,
                                              float factor) const {
    if constexpr (kMayBeWide) {
      Pack result = {};
      if (is_wide(args_)) {
        each_weighted_half(args_, at, operands, [&](const Elements<f32>& x) {
          result = {{result.word[2], result.word[3],
                     narrow(T{}, {x.at[0] * factor, x.at[1] * factor}),
                     narrow(T{}, {x.at[2] * factor, x.at[3] * factor})}};
        });
        return result;
      }
    }
    auto values =
        weighted(args_, Elements<T>::of(operands.values), Elements<T>::of(operands.weight));
#pragma unroll
    for (float& value : values.at) value *= factor;
    return values.rounded();
  }

  [[nodiscard]] JITCCL_DEVICE float largest_of(Spot at, const Operands& operands) const {
    if (!is_wide(args_)) return largest_of_usual(args_, operands.values, operands.weight);
    u32 largest = 0;
    each_weighted_half(args_, at, operands,
                       [&](const Elements<f32>& x) { largest = largest_bits(largest, x); });
    return bit_cast<float>(largest);
  }
  static JITCCL_COLD float largest_of_usual(const NormArgs& args, Pack pack, Pack weights) {
    return bit_cast<float>(
        largest_bits(0, weighted(args, Elements<T>::of(pack), Elements<T>::of(weights))));
  }

  static JITCCL_DEVICE float scale_for(float largest) {
    return Max::combine(largest / kFp8Max, kLeastScale);
  }

  static JITCCL_COLD void store_fp8(const NormArgs& args, u32 index, Pack pack, float factor) {
    const bool exists = index < args.sum.bytes / kPackBytes;
    if (args.block_scales != nullptr) {
      // Rows are whole blocks, so neighbouring lanes have one.
      constexpr u32 kLanes = kScaleBlock / kCount;
      const float scale = scale_for(
          butterfly<Max, kLanes>(bit_cast<float>(largest_bits(0, Elements<T>::of(pack)))));
      if (exists && index % kLanes == 0) store(args.block_scales + index / kLanes, scale);
      factor = 1 / scale;
    }
    if (!exists) return;
    u8* const to = static_cast<u8*>(args.fp8_output) + index * kCount;
    const auto saturated = [&](int k) {
      const float value = Elements<T>::of(pack).at[k] * factor;
      if (value > kFp8Max) return kFp8Max;
      return value < -kFp8Max ? -kFp8Max : value;
    };
    u64 bytes = 0;
#pragma unroll
    for (int k = 0; k < kCount; k += 2)
      bytes |= u64{narrow(f8{}, {saturated(k), saturated(k + 1)})} << 8 * k;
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
