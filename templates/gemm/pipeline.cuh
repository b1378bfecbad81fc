#pragma once

#include "gemm/compose.cuh"

namespace jitccl::gemm {

JITCCL_DEVICE u32 lane() { return thread_index() % kWaveSize; }

/// A wave has 64 rows and a quarter of the columns of a tile.
template <class Shape>
struct Quarters {
  static constexpr u32 kThreads = Shape::kM / 64 * 4 * kWaveSize;
  static JITCCL_DEVICE u32 top() { return thread_index() / kWaveSize / 4 * 64; }
  static JITCCL_DEVICE u32 left() { return thread_index() / kWaveSize % 4 * (Shape::kN / 4); }
};

/// A block's copies of successive windows of a matrix to shared memory, each `Rows` x `RowBytes`.
/// What lies outside the matrix becomes zeros.
template <u32 Rows, u32 RowBytes, u32 Threads, bool MovesDown>
class Windows {
 public:
  static constexpr u32 kCopies = Rows * RowBytes / kPackBytes / Threads;  ///< A thread's.

  /// The first window starts at `corner`, from where the matrix has `rows` rows of `bytes`.
  JITCCL_DEVICE Windows(const u8* corner, u32 pitch, u32 rows, u32 bytes)
      : own_(corner + (u64{row()} * pitch + pack() * kPackBytes)),
        pitch_(pitch),
        rows_left_(static_cast<int>(rows - row())),
        bytes_left_(static_cast<int>(bytes - pack() * kPackBytes)) {}

  /// Starts this thread's share of the next one, as the stage's copies from `index` on.
  template <class Copies>
  JITCCL_DEVICE void copy_to(SharedAddress to, Copies& copies, u32 index) {
    to += swizzled<RowBytes>(row(), pack());
#pragma unroll
    for (int down = 0; down < int{Rows}; down += kRowsAtOnce) {
#pragma unroll
      for (int across = 0; across < int{RowBytes}; across += kPacksAtOnce * kPackBytes) {
        copies.start(index++, to + down * RowBytes + across, own_ + (u64{pitch_} * down + across),
                     down < rows_left_ && across < bytes_left_);
      }
    }
    own_ += MovesDown ? u64{Rows} * pitch_ : RowBytes;
    (MovesDown ? rows_left_ : bytes_left_) -= MovesDown ? Rows : RowBytes;
  }

 private:
  // The block's copies cover whole periods of the swizzle, so a thread's differ by constants.
  static constexpr u32 kFewestPacks = RowBytes < 128 ? RowBytes / kPackBytes : 8;
  static constexpr int kRowsAtOnce = Threads / kFewestPacks < Rows ? Threads / kFewestPacks : Rows;
  static constexpr int kPacksAtOnce = Threads / kRowsAtOnce;
  static_assert(Rows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0 &&
                RowBytes / kPackBytes % kPacksAtOnce == 0);

  static JITCCL_DEVICE u32 row() { return thread_index() / kPacksAtOnce; }
  static JITCCL_DEVICE u32 pack() { return thread_index() % kPacksAtOnce; }

  const u8* own_;
  u32 pitch_;
  int rows_left_;
  int bytes_left_;
};

/// A main loop in which all threads copy, multiply and then serve as the epilogue warps. `Math` is
/// a wave's part of a tile, with the family's matrix instructions.
template <class In, class Out, Layout Weights, class Tiles, class Math>
class Pipeline {
 public:
  using Input = In;
  using Output = Out;
  using Shape = Tiles;
  static constexpr u32 kStrip = Shape::kN;
  static constexpr u32 kStagedRowBytes = kStrip * sizeof(Out);

  struct EpilogueWarps : WholeBlock {
    static constexpr u32 kThreads = Math::kThreads;
    static constexpr u32 kMostLoads = kWaveSize == 64 ? 4 : 16;
  };

  template <class Order>
  static JITCCL_DEVICE void prepare(const GemmArgs& /*args*/, const Order& /*order*/) {}

  template <class Work>
  static JITCCL_DEVICE void run(const GemmArgs& args, Work& work) {
    constexpr u32 kTileBytes = Shape::kM * Shape::kN * sizeof(Out);
    constexpr u32 kRingBytes = kStages * kStageBytes;
    const SharedAddress base = shared_memory<(kRingBytes > kTileBytes ? kRingBytes : kTileBytes)>();
    work.serve(
        base,
        [&](const Tile& tile) {
          multiply(args, tile, work.source(tile, EpilogueWarps::kThreads), base);
        },
        [] {});
  }

 private:
  static constexpr u32 kStages = Shape::kStages;
  static constexpr u32 kRowBytes = Shape::kK * sizeof(In);
  static constexpr u32 kInputBytes = Shape::kM * kRowBytes;
  static constexpr u32 kStageBytes = kInputBytes + Shape::kN * kRowBytes;

  using Totals = FloatPair[kSame<In, f8> ? Shape::kM * Shape::kN / Math::kThreads / 2 : 1];

  /// Whether the sums of each kScaleBlock of the depth are added to totals of their own.
  static JITCCL_DEVICE bool promotes(const GemmArgs& args) {
    static_assert(!kSame<In, f8> || kScaleBlock % Shape::kK == 0);
    return kSame<In, f8> && (Math::kAddsFp8Coarsely || has_block_scales(args));
  }

  static JITCCL_DEVICE void promote(const GemmArgs& args, const Tile& tile, u32 block, Math& math,
                                    Totals& totals) {
    if constexpr (kSame<In, f8>) {
      // The host keeps a wave's columns within one block of the weight.
      const float of_columns = column_blocks(args, tile, Math::left())[block];
      // An address for each row would take more registers than the loop has.
      const BlockScales top = row_blocks(args, tile, 0);
      const u32 rows = top.exists ? tile.rows : 0;
      u32 index = 0;
      math.each_pair([&](u32 row, u32 /*column*/, FloatPair pair) {
        const float of_row = row < rows ? load(top.first + (row * depth_blocks(args) + block)) : 1;
        const float factor = of_row * of_columns;
        FloatPair& total = totals[index++];
        total = {multiply_add(pair.low, factor, total.low),
                 multiply_add(pair.high, factor, total.high)};
      });
      math = {};
    }
  }

  static JITCCL_DEVICE auto weight_windows(const GemmArgs& args, const Tile& tile) {
    if constexpr (Weights == Layout::nk) {
      const u32 pitch = args.k * sizeof(In);
      return Windows<Shape::kN, kRowBytes, EpilogueWarps::kThreads, false>(
          args.weight + u64{tile.weight_column} * pitch, pitch, tile.columns, pitch);
    } else {
      return Windows<Shape::kK, Shape::kN * sizeof(In), EpilogueWarps::kThreads, true>(
          args.weight + tile.weight_column * sizeof(In), args.weight_columns * sizeof(In), args.k,
          tile.columns * sizeof(In));
    }
  }

  static JITCCL_DEVICE void multiply(const GemmArgs& args, const Tile& tile, const Source& source,
                                     SharedAddress base) {
    const u32 pitch = args.k * sizeof(In);
    Windows<Shape::kM, kRowBytes, EpilogueWarps::kThreads, false> inputs(
        source.data + u64{source.row} * pitch, pitch, tile.rows, pitch);
    auto weights = weight_windows(args, tile);
    typename Math::template Copies<decltype(inputs)::kCopies + decltype(weights)::kCopies> copies;
    const auto fill = [&](u32 offset) {
      inputs.copy_to(base + offset, copies, 0);
      weights.copy_to(base + offset + kInputBytes, copies, decltype(inputs)::kCopies);
      copies.commit();
    };
    const auto await_next_stage = [&] {
      copies.await_copies(Pending<kStages - 2>{});
      shared_sync();  // Every thread's share has landed, and all have read the stage before.
    };

    // The input must be there, and the tile before, whose place the stages take, delivered.
    block_sync();
    const Timed timed(args.team, Activity::compute);
#pragma unroll 1
    for (u32 stage = 0; stage + 1 < kStages; ++stage) fill(stage * kStageBytes);
    await_next_stage();
    u32 reading = 0;
    u32 spare = (kStages - 1) * kStageBytes;
    Math math;
    Totals totals = {};
    auto operands = math.read(base, base + kInputBytes, 0);
#pragma unroll 1
    for (u32 done = 0; done < args.k; done += Shape::kK) {
      if constexpr (Math::kSteps == 1) fill(spare);
#pragma unroll
      for (u32 step = 0; step < Math::kSteps; ++step) {
        if (step + 1 == Math::kSteps) {
          await_next_stage();
          spare = reading;
          reading = reading + kStageBytes == kStages * kStageBytes ? 0 : reading + kStageBytes;
        }
        const auto read_next = [&] {
          return math.read(base + reading, base + reading + kInputBytes, (step + 1) % Math::kSteps);
        };
        const auto ahead = Math::kReadsAhead ? read_next() : operands;
        if (Math::kSteps > 1 && step == 0) fill(spare);
        math.add_product(operands);
        operands = Math::kReadsAhead ? ahead : read_next();
      }
      const u32 next = done + Shape::kK;
      if (promotes(args) && (next % kScaleBlock == 0 || next >= args.k)) {
        promote(args, tile, done / kScaleBlock, math, totals);
      }
    }
    // Zeros from beyond the matrices are still on their way to where the result will lie.
    copies.await_copies(Pending<0>{});
    shared_sync();
    stage_result(args, tile, math, totals, base);
  }

  static JITCCL_DEVICE void stage_result(const GemmArgs& args, const Tile& tile, const Math& math,
                                         const Totals& totals, SharedAddress base) {
    u32 index = 0;
    math.each_pair([&](u32 row, u32 column, FloatPair pair) {
      if constexpr (kSame<In, f8>) {
        if (promotes(args)) pair = totals[index];
        ++index;
        const float scale = row_scale(args, tile, row);
        pair = {pair.low * scale * column_scale(args, tile, column),
                pair.high * scale * column_scale(args, tile, column + 1)};
      }
      store_shared(base + swizzled<kStagedRowBytes>(row, column / 8) + column % 8 * 2,
                   narrow(Out{}, pair));
    });
    shared_sync();
  }
};

}  // namespace jitccl::gemm
