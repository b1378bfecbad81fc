#pragma once

#include "gemm/compose.cuh"

namespace jitccl::gemm {

/// The main loop of sm90. The first three warps run the prologue and the epilogue, the fourth
/// issues the TMA loads, and each further warpgroup multiplies 64 rows of a tile. So a tile is
/// stored, sent or reduced while the next one is computed.
///
/// A stage holds only the rows and columns that the launch's tiles have. The tensor cores read on
/// into whatever follows, which gives sums that nobody uses.
template <class In, class Out, Layout Weights, class Tiles>
class Sm90 {
 public:
  using Input = In;
  using Output = Out;
  using Shape = Tiles;
  /// The stages may leave room for only half of a wide tile.
  static constexpr bool kHalves =
      Shape::kN > 192 &&
      (Shape::kM + Shape::kN) * 128 * Shape::kStages + Shape::kM * 512 > kSm90RoomBytes;
  static constexpr u32 kStrip = kHalves ? Shape::kN / 2 : Shape::kN;
  static constexpr u32 kStagedRowBytes = (kStrip * sizeof(Out) + 127) / 128 * 128;

  struct EpilogueWarps {
    static constexpr u32 kThreads = 96;
    static constexpr u32 kMostLoads =
        kHasOldAssembler ? 8 : 16;  ///< A thread has this many in flight.
    static JITCCL_DEVICE bool all(bool mine) { return first_threads_all<kThreads>(mine); }
  };

  /// This much overlaps the previous kernel.
  template <class Order>
  static JITCCL_DEVICE void prepare(const GemmArgs& args, const Order& order) {
    const Sm90 loop(args, shared_memory<0>());
    const u32 wave = uniform(thread_index() / kWaveSize);
    if (wave == 0 && elect_one()) loop.set_up_barriers();
    if (wave == kFetchingWave && order.count() != 0 && elect_one()) loop.prefetch(order.at(0));
    cluster_sync<kCluster>();
  }

  template <class Work>
  static JITCCL_DEVICE void run(const GemmArgs& args, Work& work) {
    const Sm90 loop(args, shared_memory<0>());
    const u32 wave = uniform(thread_index() / kWaveSize);
    if (wave > kFetchingWave) {
      if constexpr (kRegisters != 0) take_registers<kRegisters>();
      loop.multiply(work, wave - 4);
    } else {
      if constexpr (kRegisters != 0) yield_registers<3 * 168 - 2 * kRegisters>();
      // Without the shuffle, the assembler reads a special register for the address in every turn
      // of the loop, which slows small products by a tenth.
      wave == kFetchingWave ? Sm90(args, uniform(loop.base_)).fetch(work) : loop.serve(work);
    }
    // The other block of a cluster may still signal this one.
    if constexpr (kCluster > 1) cluster_meet();
  }

 private:
  static constexpr u32 kM = Shape::kM;
  static constexpr u32 kN = Shape::kN;
  static constexpr u32 kStages = Shape::kStages;
  static constexpr u32 kCluster = Shape::kCluster;
  static constexpr u32 kRowBytes = 128;
  /// A stage is this many slabs deep, each with rows of kRowBytes.
  static constexpr u32 kSlabs = Shape::kK * sizeof(In) / kRowBytes;
  static constexpr u32 kFetchingWave = 3;
  static constexpr u32 kMultiplyingWaves = kM / 16;
  /// Weights stored [K, N] lie in panels of 64 columns.
  static constexpr u32 kPanelBytes = Shape::kK * kRowBytes;
  static constexpr bool kIsFp8 = kSame<In, f8>;
  /// The second half waits in registers while the next tile begins, unless the sums need them all.
  static constexpr bool kHolds = kHalves && !kIsFp8;
  /// The old assembler needs more registers for the warps that communicate.
  static constexpr u32 kHoldingRegisters = kHasOldAssembler ? 184 : 192;
  /// Those of a thread that multiplies, where an even share is too few.
  static constexpr u32 kRegisters = kIsFp8 && kN > 128 ? 224 : kHolds ? kHoldingRegisters : 0;
  static_assert(Weights == Layout::nk || (!kIsFp8 && kSlabs == 1 && kN % 64 == 0));

  /// A place in the ring of stages.
  struct Cursor {
    JITCCL_DEVICE void advance(const GemmArgs& args) {
      offset += args.stage_bytes;
      if (++stage != kStages) return;
      stage = offset = 0;
      parity ^= 1;
    }
    u32 stage = 0;
    u32 offset = 0;
    u32 parity = 0;
  };

  JITCCL_DEVICE Sm90(const GemmArgs& args, SharedAddress base) : args_(args), base_(base) {}

  // These two are of the first stage.
  [[nodiscard]] JITCCL_DEVICE SharedAddress inputs(u32 slab = 0) const {
    return base_ + slab * args_.tile_rows * kRowBytes;
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress weights(u32 slab = 0) const {
    return inputs(kSlabs) + slab * args_.tile_columns * kRowBytes;
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress staged() const {
    return base_ + kStages * kSlabs * (kM + kN) * kRowBytes;
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress full(u32 stage) const {
    return staged() + kM * kStagedRowBytes + stage * sizeof(u64);
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress empty(u32 stage) const { return full(kStages + stage); }
  [[nodiscard]] JITCCL_DEVICE SharedAddress strip_ready() const { return empty(kStages); }
  [[nodiscard]] JITCCL_DEVICE SharedAddress strip_taken() const {
    return strip_ready() + sizeof(u64);
  }

  JITCCL_DEVICE void set_up_barriers() const {
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      make_barrier(full(stage), 1);
      make_barrier(empty(stage), kMultiplyingWaves * kCluster);
    }
    make_barrier(strip_ready(), kMultiplyingWaves * kWaveSize);
    make_barrier(strip_taken(), EpilogueWarps::kThreads);
    publish_barriers();
  }

  /// These waits end because those for peers do, and a block's tile waits for few of them. Only a
  /// defect outlasts 16 deadlines, as the host counts them: the job may have been suspended.
  JITCCL_DEVICE void await(SharedAddress barrier, u32 parity, u32 nap = 0) const {
    await_phase(barrier, parity, &args_.team.host->clock, u64{16} * args_.team.timeout + 64, nap);
  }

  template <class Work>
  JITCCL_DEVICE void serve(Work& work) const {
    // In nanoseconds, about a fiftieth of the time that a tile takes. The low bit keeps it from 0.
    const u32 nap = lesser(args_.k / 64 * (kM * kN / 1024) / 4, 1000U) | 1;
    u32 parity = 0;
    work.serve(
        staged(), [&](const Tile&) { await(strip_ready(), parity, nap); },
        [&] {
          arrive(strip_taken());
          parity ^= 1;
        });
  }

  template <class Work>
  JITCCL_DEVICE void fetch(Work& work) const {
    Cursor at;
#pragma unroll 1
    for (u32 step = 0; step < work.tiles(); ++step) {
      const Tile tile = work.tile(step);
      const Source source = work.source(tile, kWaveSize);
      fence_async_proxy();
      if (elect_one()) fetch_tile(tile, source, at);
    }
  }

  JITCCL_DEVICE void fetch_tile(const Tile& tile, const Source& source, Cursor& at) const {
#pragma unroll 1
    for (u32 done = 0; done < args_.depth; ++done, at.advance(args_)) {
      await(empty(at.stage), at.parity ^ 1);
      const SharedAddress barrier = full(at.stage);
      expect_bytes(barrier, args_.stage_bytes);
      if (has_deep_boxes()) {
        copy_deep_box(weights() + at.offset, &args_.weight_map, done * kSlabs, tile.weight_column,
                      barrier);
        copy_deep_box(inputs() + at.offset, source.map, done * kSlabs, source.row, barrier);
        continue;
      }
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        const u32 number = done * kSlabs + slab;
        each_weight_box(tile, number, [&](u32 offset, u32 byte, u32 row) {
          copy_box<kCluster>(weights(slab) + at.offset + offset, &args_.weight_map, byte, row,
                             barrier);
        });
        copy_box<1>(inputs(slab) + at.offset, source.map, number * kRowBytes, source.row, barrier);
      }
    }
  }

  /// The weights may be the previous kernel's result, so they can only be brought as far as L2.
  JITCCL_DEVICE void prefetch(const Tile& tile) const {
    prefetch_map(&args_.weight_map);
    prefetch_map(&args_.input_map);
#pragma unroll 1
    for (u32 slab = 0; slab < args_.prefetched_stages * kSlabs;
         slab += has_deep_boxes() ? kSlabs : 1) {
      if (has_deep_boxes()) {
        prefetch_deep_box(&args_.weight_map, slab, tile.weight_column);
        continue;
      }
      each_weight_box(tile, slab, [&](u32 /*offset*/, u32 byte, u32 row) {
        prefetch_box(&args_.weight_map, byte, row);
      });
    }
  }

  [[nodiscard]] JITCCL_DEVICE bool has_deep_boxes() const {
    return kSlabs > 1 && args_.has_deep_boxes;
  }

  /// Calls `take(offset in the stage, byte, row)` for each box of a slab of weights. The blocks of
  /// a cluster need the same weights, so each fetches a share for all.
  template <class Take>
  JITCCL_DEVICE void each_weight_box(const Tile& tile, u32 slab, Take take) const {
    const u32 row = block_index() % kCluster *
                    ((Weights == Layout::nk ? args_.tile_columns : Shape::kK) / kCluster);
    if constexpr (Weights == Layout::nk) {
      take(row * kRowBytes, slab * kRowBytes, tile.weight_column + row);
    } else {
#pragma unroll
      for (u32 panel = 0; panel < kN * sizeof(In) / kRowBytes; ++panel) {
        take(row * kRowBytes + panel * kPanelBytes,
             tile.weight_column * sizeof(In) + panel * kRowBytes, slab * Shape::kK + row);
      }
    }
  }

  /// A warpgroup's operands in each slab of the first stage.
  struct Operands {
    u32 inputs[kSlabs];
    u32 weights[kSlabs];
  };
  [[nodiscard]] JITCCL_DEVICE Operands operands_of(u32 group) const {
    Operands operands;
#pragma unroll
    for (u32 slab = 0; slab < kSlabs; ++slab) {
      operands.inputs[slab] = describe_operand(inputs(slab) + group * 64 * kRowBytes, 0);
      operands.weights[slab] =
          describe_operand(weights(slab), Weights == Layout::kn ? kPanelBytes : 0);
    }
    return operands;
  }

  /// Starts the product of a slab, for as many columns from `column` on as there are sums.
  template <u32 Count>
  static JITCCL_DEVICE void start_product(float (&sums)[Count], const Operands& operands,
                                          const Cursor& at, u32 slab, u32 column, bool adds) {
    constexpr bool kTransposed = Weights == Layout::kn;
    constexpr u32 kStepBytes = 32;
    const u32 rows = operands.inputs[slab] + at.offset / 16;
    const u32 columns = operands.weights[slab] + at.offset / 16 + column * kRowBytes / 16;
#pragma unroll
    for (u32 step = 0; step < kRowBytes / kStepBytes; ++step) {
      warpgroup_mma<In, kTransposed>(
          sums, whole_descriptor(rows + step * kStepBytes / 16),
          whole_descriptor(columns + step * (kTransposed ? 16 * kRowBytes : kStepBytes) / 16),
          adds || step != 0);
    }
  }

  JITCCL_DEVICE void release(u32 stage) const {
    const u32 lane = thread_index() % kWaveSize;
    if (lane < kCluster) kCluster == 1 ? arrive(empty(stage)) : arrive_in_block(empty(stage), lane);
  }

  /// It calls `meanwhile()` while the tensor cores are busy.
  template <class Meanwhile>
  JITCCL_DEVICE void accumulate(float (&sums)[kN / 2], const Operands& operands, Cursor& at,
                                Meanwhile meanwhile) const {
    if constexpr (kHasOldAssembler) {
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    u32 before = 0;
#pragma unroll 1
    for (u32 done = 0; done < args_.depth; ++done, at.advance(args_)) {
      await(full(at.stage), at.parity);
      begin_warpgroup_mma();
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        start_product(sums, operands, at, slab, 0, done != 0 || slab != 0);
      }
      commit_warpgroup_mma();
      await_warpgroup_mma<1>();
      if (done != 0) release(before);
      before = at.stage;
      meanwhile();
    }
    await_warpgroup_mma<0>();
    release(before);
    take_up(sums);
  }

  // Sum k is in row lane / 4 + 8 * (k / 2 % 2), and column 8 * (k / 4) + lane % 4 * 2 + k % 2.

  /// The tensor cores keep fewer bits when they add fp8 products, so each slab's sums are added to
  /// the totals in fp32, with their block scales. The widest tile takes a half at a time.
  template <bool HasBlockScales>
  JITCCL_DEVICE void accumulate_fp8(float (&sums)[kN / 2], const Operands& operands,
                                    const Tile& tile, u32 wave, Cursor& at) const {
    constexpr u32 kWidth = kN == 256 ? 128 : kN;
    // This many neighbouring columns always lie in one block of the weight.
    constexpr u32 kRun = kN == 192 ? 64 : kWidth;
    constexpr u32 kScales = 2 + kN / kRun;  // Those of this thread's two rows come first.
    const u32 row = wave * 16 + thread_index() % kWaveSize / 4;
    BlockScales scales[kScales];
#pragma unroll
    for (u32 n = 0; n < kScales; ++n) {
      scales[n] =
          n < 2 ? row_blocks(args_, tile, row + 8 * n) : column_blocks(args_, tile, (n - 2) * kRun);
    }
    // They are loaded a stage ahead, as some miss the cache.
    float loaded[kSlabs][kScales];
    load_ahead<HasBlockScales>(loaded, scales, 0);
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (u32 done = 0; done < args_.depth; ++done, at.advance(args_)) {
      float factors[kSlabs][kN / kRun][2];
      await(full(at.stage), at.parity);
#pragma unroll
      for (u32 column = 0; column < kN; column += kWidth) {
        float parts[kSlabs][kWidth / 2];
        begin_warpgroup_mma();
#pragma unroll
        for (u32 slab = 0; slab < kSlabs; ++slab) {
          start_product(parts[slab], operands, at, slab, column, false);
        }
        commit_warpgroup_mma();
#pragma unroll
        for (u32 n = 0; HasBlockScales && column == 0 && n < kSlabs * 2 * kN / kRun; ++n) {
          const u32 slab = n / (2 * kN / kRun);
          const u32 run = n / 2 % (kN / kRun);
          factors[slab][run][n % 2] = loaded[slab][n % 2] * loaded[slab][2 + run];
        }
        if (column == 0) load_ahead<HasBlockScales>(loaded, scales, done + 1);
        await_warpgroup_mma<0>();
        if (column + kWidth == kN) release(at.stage);
#pragma unroll
        for (u32 slab = 0; slab < kSlabs; ++slab) {
          take_up(parts[slab]);
          add_part<HasBlockScales>(sums, column, parts[slab], factors[slab]);
        }
      }
    }
  }

  /// Loads the block scales of a stage, and moves `scales` on to the next.
  template <bool HasBlockScales, u32 Count>
  JITCCL_DEVICE void load_ahead(float (&loaded)[kSlabs][Count], BlockScales (&scales)[Count],
                                u32 stage) const {
#pragma unroll
    for (u32 n = 0; HasBlockScales && n < Count; ++n) {
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        loaded[slab][n] = (stage * kSlabs + slab) * kScaleBlock < args_.k ? scales[n][slab] : 1;
      }
      // Otherwise the assembler works each address out afresh, in between the products.
      scales[n].first = settled(scales[n].first + kSlabs);
    }
  }

  /// Adds the products of some columns from `column` on. Each run of columns has two rows' factors.
  template <bool HasBlockScales, u32 Count, u32 Runs>
  static JITCCL_DEVICE void add_part(float (&sums)[kN / 2], u32 column, const float (&part)[Count],
                                     const float (&factors)[Runs][2]) {
#pragma unroll
    for (u32 k = 0; k < Count; ++k) {
      float& sum = sums[column / 2 + k];
      if constexpr (HasBlockScales) {
        sum = multiply_add(part[k], factors[(column + 2 * k) / (kN / Runs)][k / 2 % 2], sum);
      } else {
        sum += part[k];
      }
    }
  }

  JITCCL_DEVICE void scale(float (&sums)[kN / 2], const Tile& tile, u32 wave) const {
    if (args_.input_scale.data == nullptr && args_.weight_scale.data == nullptr) return;
    const u32 lane = thread_index() % kWaveSize;
    const float rows[2] = {row_scale(args_, tile, wave * 16 + lane / 4),
                           row_scale(args_, tile, wave * 16 + lane / 4 + 8)};
    if (args_.weight_scale.step == 0) {
      const float of_all = column_scale(args_, tile, 0);
#pragma unroll
      for (u32 k = 0; k < kN / 2; ++k) sums[k] = sums[k] * rows[k / 2 % 2] * of_all;
      return;
    }
#pragma unroll
    for (u32 k = 0; k < kN / 2; ++k) {
      sums[k] =
          sums[k] * rows[k / 2 % 2] * column_scale(args_, tile, k / 4 * 8 + lane % 4 * 2 + k % 2);
    }
  }

  static JITCCL_DEVICE Pack rounded(const float* sums) {
    Pack pack;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) pack.word[i] = narrow(Out{}, {sums[2 * i], sums[2 * i + 1]});
    return pack;
  }

  /// `pack(i)` is this thread's part of 16 columns.
  template <class GetPack>
  JITCCL_DEVICE void hand_over(u32 wave, u32& parity, GetPack pack) const {
    const u32 lane = thread_index() % kWaveSize;
    await(strip_taken(), parity);
    parity ^= 1;
#pragma unroll
    for (u32 i = 0; i < kStrip / 16; ++i) {
      // The swizzle repeats every 128 bytes; saying so spares a register for each address.
      const u32 offset = swizzled<kStagedRowBytes>(wave * 16 + lane % 16, 2 * i % 8 + lane / 16);
      store_matrices(staged() + offset + i / 4 * 128, pack(i));
    }
    arrive(strip_ready());
  }

  template <class Work>
  JITCCL_DEVICE void multiply(const Work& work, u32 wave) const {
    Cursor at;
    const Operands operands = operands_of(wave / 4);
    u32 parity = 1;
    Pack held[kStrip / 16] = {};
    bool holds = false;
    const auto let_go = [&] {
      hand_over(wave, parity, [&](u32 i) { return held[i]; });
      holds = false;
    };
#pragma unroll 1
    for (u32 step = 0; step < work.tiles(); ++step) {
      float sums[kN / 2];
#ifdef JITCCL_TRACE
      await(full(at.stage), at.parity);  // Until its input has come, a tile is not being computed.
#endif
      if constexpr (kIsFp8) {
        const Timed timed(args_.team, Activity::compute, thread_index() == 4 * kWaveSize);
        const Tile tile = work.tile(step);
        has_block_scales(args_) ? accumulate_fp8<true>(sums, operands, tile, wave, at)
                                : accumulate_fp8<false>(sums, operands, tile, wave, at);
        scale(sums, tile, wave);
      } else {
        const Timed timed(args_.team, Activity::compute, thread_index() == 4 * kWaveSize);
        accumulate(sums, operands, at, [&] {
          if (holds && wave_all(phase_has_ended<false>(strip_taken(), parity))) let_go();
        });
      }
      if (holds) let_go();
      hand_over(wave, parity, [&](u32 i) { return rounded(sums + 8 * i); });
      if constexpr (kHalves) {
#pragma unroll
        for (u32 i = 0; i < kStrip / 16; ++i) held[i] = rounded(sums + kStrip / 2 + 8 * i);
        holds = true;
        if constexpr (!kHolds) let_go();
      }
    }
    if (holds) let_go();
  }

  const GemmArgs& args_;
  SharedAddress base_;
};

}  // namespace jitccl::gemm
